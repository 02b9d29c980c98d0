//! MIG slices, and GPUs by their memory.

use std::collections::BTreeSet;

use crate::support::{Lab, assert_contains, wait_until};

/// Prints its slice, and the nodes that it can open. With no driver, those fail in another way.
const OPENS: &str = r#"printf %s "$CUDA_VISIBLE_DEVICES"
for node in /dev/nvidia[0-9] /dev/nvidia-caps/*; do
    true 2>"$TMPDIR/said" <"$node" || read -r said <"$TMPDIR/said"
    case $said in *"not permitted"*) ;; *) printf " %s" "${node##*/}" ;; esac
done
echo"#;

#[test]
fn in_a_thousand_launches_each_task_opens_only_its_slice_with_either_kind_of_rules() {
    let layout = "1g.10gb+1g.10gb+2g.20gb+3g.40gb,-+3g.40gb";
    let Some(lab) = Lab::up(&format!("--bare --agents n1,n2 --gpus 2 --mig {layout}")) else {
        return;
    };
    let _running = [
        lab.start("head", "nats", &[]),
        lab.start("head", "server", &[]),
        lab.start("n1", "agent", &["--device-control", "v1"]),
        lab.start("n2", "agent", &["--device-control", "v2"]),
    ];
    wait_until("every slice", || {
        lab.list("gpus").iter().filter(|it| it["healthy"] == true).count() == 10
    });
    std::fs::write(lab.home("admin").join("opens"), OPENS).unwrap();
    for host in ["n1", "n2"] {
        let options = "--array 1-1000 --gpu-mem 4G --cpus 0.3 --mem 32M";
        let said = lab.run(
            "admin@head",
            &format!("tender run --constraint hostname=={host} {options} -- sh opens"),
        );
        let said = said.success();
        assert_eq!(said.lines().count(), 1000);
        // The stand-in's minors are in reverse, and a GPU has 135 capabilities after the first 3.
        let expected = [(0, 0), (0, 1), (0, 2), (0, 3), (1, 1)].map(|(gpu, slice)| {
            let (minor, first) = (1 - gpu, 3 + (1 - gpu) * 135 + (slice + 1) * 9);
            format!(
                "MIG-GPU-{host}-{gpu}.{slice} nvidia{minor} nvidia-cap{first} nvidia-cap{}",
                first + 1
            )
        });
        let lines = said.lines().map(|line| &line[line.find("MIG-").unwrap()..]);
        assert_eq!(
            BTreeSet::from_iter(lines),
            BTreeSet::from_iter(expected.iter().map(String::as_str))
        );
    }
}

#[test]
fn a_job_gets_a_slice_by_profile_or_by_memory_and_is_charged_its_part() {
    let Some(lab) = Lab::up("--agents n1 --gpus 2 --mig ,1g.10gb+3g.40gb") else { return };
    let run = |options: &str| {
        let say = "echo $CUDA_VISIBLE_DEVICES $TENDER_GPU_MEM_MIB";
        lab.run("ann@head", &format!("tender run --mem 16M {options} -- sh -c '{say}'"))
    };
    assert_eq!(run("--mig 3g.40gb").success(), "MIG-GPU-n1-1.1\n");
    assert_eq!(run("--gpu-mem 9G").success(), "MIG-GPU-n1-1.0\n");
    assert_eq!(run("--gpu-mem 50G").success(), "0 51219\n");
    assert_eq!(run("--gpus 1 --gpu-mem 9G").success(), "0\n");
    assert_contains(&run("--gpus 2").stderr, "n1 has 1");
    assert_contains(
        &run("--gpu-mem 80G").stderr,
        "GPUs with 81559 MiB and MIG slices 1g.10gb with 9728 MiB",
    );
    assert_contains(&run("--mig 1g.10gb --gpus 1").stderr, "in place of GPUs");

    let step = "srun --jobid $TENDER_JOB_ID --gpus 1 printenv TENDER_GPU_MEM_MIB";
    let step = format!("tender run --mem 256M --gpu-mem 50G -- sh -c '{step}'");
    assert_eq!(lab.run("ann@head", &step).success(), "51219\n");
    assert_contains(&run("--gang 2 --cpus 0.1 --near rak").stderr, "no agent has the attribute");
    assert_eq!(run("--exclusive --gpu-mem 9G").success(), "0\n");
    // The slice of a member that has ended is free at once, since the other cannot open it.
    let gang = "--gang 2 --gpu-mem 4G --cpus 0.1 --mem 16M -- sh -c 'sleep $((NODE_RANK * 600))'";
    let gang = lab.run("ann@head", &format!("tender submit {gang}")).success();
    wait_until("one member to have ended", || {
        lab.list("jobs").iter().any(|it| it["gang"] == true && it["tasks"]["finished"] == 1)
    });
    assert!(lab.list("gpus").iter().all(|it| it["healthy"] == true));
    lab.run("ann@head", &format!("tender cancel {gang}")).success();

    lab.run("bob@head", "tender run --mem 16M --mig 3g.40gb -- sleep 1").success();
    let usage = lab.list("usage").into_iter().find(|it| it["user"] == "bob").unwrap();
    let [gpu, run_secs] = ["gpu_secs", "run_secs"].map(|it| usage["usage"][it].as_f64().unwrap());
    assert!((gpu / run_secs - 0.428).abs() < 0.002, "{usage}");

    lab.run("root@n1", "echo ,1g.10gb+2g.20gb >/dev/nvml-stand-in/SLICES").success();
    wait_until("the slice that was replaced to leave service", || {
        lab.list("gpus").iter().map(|it| it["healthy"] == true).eq([true, true, false])
    });
}

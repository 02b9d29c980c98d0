//! Reaching a job on another host: its ports, SSH, and a spread gang.

use crate::support::{Lab, assert_contains, cannot_run, repository, wait_for};

#[test]
fn ssh_and_scp_reach_a_job_on_another_host_and_see_only_its_gpus() {
    let sshd = repository().join("target/test-tools/ssh/usr/sbin/sshd");
    if !sshd.exists() {
        return cannot_run("it needs the sshd that tests/run fetches");
    }
    let Some(lab) = Lab::up("--agents n1 --gpus 2") else { return };
    let submit = "tender submit --gpus 1 --cpus 0.5 --mem 256M -- sleep 600";
    let job = lab.run("ann@head", submit).success();
    let job = job.trim();
    lab.run("ann@head", &format!("tender ssh-config {job} >config")).success();
    let look = "hostname; id -un; echo $TENDER_JOB_ID $CUDA_VISIBLE_DEVICES; \
                for it in /dev/nvidia[0-9]; do (: <$it) 2>&1 | grep -c \"not permitted\"; done | sort; \
                cat /proc/self/cgroup";
    // As an editor starts it, with none of the shell's variables.
    let seen =
        lab.run("ann@head", &format!("env -i ssh -F config tender-{job} '{look}'")).success();
    assert!(seen.starts_with(&format!("n1.lab.test\nann\n{job} 0\n0\n1\n")), "{seen}");
    assert_contains(&seen, lab.list("tasks")[0]["launch"].as_str().unwrap());
    let copy = format!(
        "head -c 3M /dev/urandom >there; scp -F config there tender-{job}:/dev/shm/it && \
         scp -F config tender-{job}:/dev/shm/it back && cmp there back && \
         ssh -tt -F config tender-{job} tty"
    );
    assert_contains(&lab.run("ann@head", &copy).success(), "/dev/pts/");
    assert_contains(
        &lab.run("bob@head", &format!("tender ssh-config {job}")).stderr,
        "not permitted",
    );
}

#[test]
fn a_port_that_listens_only_on_another_hosts_loopback_is_forwarded() {
    let Some(lab) = Lab::up("--agents n1") else { return };
    lab.run("ann@head", "head -c 3M /dev/urandom >big").success();
    let serve =
        "tender submit --cpus 0.5 --mem 256M -- python3 -m http.server --bind 127.0.0.1 8888";
    let job = lab.run("ann@head", serve).success();
    let job = job.trim();
    let mut forward = lab.spawn("ann@head", &format!("exec tender forward {job} 9000:8888"));
    forward.await_saying("127.0.0.1:9000 leads to port 8888");
    let fetch = |name: &str| format!("curl -sSf --noproxy '*' -o {name} http://127.0.0.1:9000/big");
    wait_for("it to listen", || (lab.run("ann@head", &fetch("one")).code == 0).then_some(()));
    let many = format!(
        "for n in $(seq 40); do {} & done; wait; md5sum big one copy* | cut -c-32 | uniq -c",
        fetch("copy$n")
    );
    assert!(lab.run("ann@head", &many).success().trim_start().starts_with("42 "));
    assert_contains(
        &lab.run("bob@head", &format!("tender forward {job} 8888")).stderr,
        "belongs to ann",
    );
    lab.run("ann@head", &format!("tender cancel {job}")).success();
    assert_contains(&forward.wait().stderr, "has ended");
}

#[test]
fn a_spread_gang_has_a_host_for_each_member() {
    let Some(lab) = Lab::up("") else { return };
    let run =
        |members| format!("tender run --spread --gang {members} --cpus 0.1 --mem 16M -- hostname");
    let hosts = lab.run("ann@head", &format!("{} | sort", run(3))).success();
    assert_eq!(hosts, "n1.lab.test\nn2.lab.test\nn3.lab.test\n");
    assert_contains(
        &lab.run("ann@head", &run(4)).stderr,
        "can never fit a gang of 4, each on an agent of its own",
    );
}

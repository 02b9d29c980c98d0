//! What a job's options become in its wants and tasks.

use bus_schema::v1::Warning;

use super::*;

#[test]
fn a_task_gets_its_own_output_file_and_the_settings_of_its_job() {
    let (mut bench, mut spec) = (Bench::new(), array("7-8"));
    spec.workdir = Some("/100%a".into());
    spec.output = Some("logs/%j-%A_%a%%".into());
    spec.warning = Some(Warning::new("USR1".parse().unwrap(), Seconds::new(5)));
    spec.umask = Some(0o027);
    spec.resources.cpus = Milli(2500);
    bench.submit(spec.clone());
    let task = &bench.offer(&[2])[1];
    assert_eq!(task.output.as_deref(), Some("/100%a/logs/1-1_8%"));
    assert_eq!((task.umask, &task.warning), (spec.umask, &spec.warning));
    assert_eq!(task.env["OMP_NUM_THREADS"], "2");

    spec.env.insert("OMP_NUM_THREADS".into(), "9".into());
    bench.submit(spec.clone());
    assert_eq!(bench.offer(&[1])[0].env["OMP_NUM_THREADS"], "9");
    spec.time_limit_secs = Some(Seconds::new(5));
    let problem = bench.try_submit("ann", Submit::new(spec)).unwrap_err();
    assert!(problem.message.contains("5s before a time limit of 5s"), "{problem}");
}

#[test]
fn each_priority_has_a_want_of_its_own() {
    let mut bench = Bench::new();
    for priority in [0, 5, 0] {
        bench.submit(spec_with(|spec| spec.priority = priority));
    }
    let priorities: Vec<_> = bench.wants.iter().map(|want| want.priority).collect();
    assert_eq!((priorities, bench.counts()), (vec![0, 5], vec![2, 1]));
}

#[test]
fn a_task_s_cpus_are_shared_out_among_its_workers() {
    for (gpus, command, threads) in [
        (0, "python train.py", "64"),
        (8, "torchrun --nproc-per-node gpu train.py", "8"),
        (8, "deepspeed train.py", "8"),
        (8, "torchrun --nproc-per-node 2 train.py", "32"),
        (0, "torchrun --nproc_per_node=16 train.py", "4"),
        (0, "torchrun --nproc-per-node=auto train.py", "1"),
        (0, "torchrun --nproc-per-node=0", "64"),
    ] {
        let in_a_shell = vec!["sh".into(), "-c".into(), command.into()];
        for words in [command.split(' ').map(String::from).collect(), in_a_shell] {
            let resources = Resources::new(Milli::whole(64), 64).with_gpus(Milli::whole(gpus));
            let mut bench = Bench::new();
            bench.submit(JobSpec::new(words, resources));
            assert_eq!(bench.offer(&[1])[0].env["OMP_NUM_THREADS"], threads, "{command}");
        }
    }
}

//! The options of `sbatch`, `srun` and `salloc`, and what becomes of those that Tender lacks.

use anyhow::{Result, bail};
use tender_cli::terminal::say;

use crate::getopt::{Given, name_of};

#[rustfmt::skip]
const COMMON: &[&str] = &[
    "A account=", "b begin=", "D chdir=", "M clusters cluster=", "comment=", "C constraint=", "cpus-per-gpu=",
    "c cpus-per-task=", "d dependency=", "m distribution=", "x exclude=", "exclusive?", "gpu-bind=", "G gpus=",
    "gpus-per-node=", "gpus-per-task=", "gres=", "H hold", "J job-name=", "mem=", "mem-per-cpu=", "mem-per-gpu=",
    "mincpus=", "nice?", "F nodefile=", "w nodelist=", "N nodes=", "n ntasks=", "ntasks-per-gpu=",
    "ntasks-per-node tasks-per-node=", "O overcommit", "p partition=", "q qos=", "Q quiet", "signal=", "t time=",
    "tmp=", "wckey=",
    // These ask for what Tender does anyway, or only allow something.
    "gres-flags=", "s oversubscribe", "time-min=", "use-min-nodes", "v verbose", "wait-all-nodes=", "h help",
];
/// Pyxis' among them.
#[rustfmt::skip]
const WITH_TASKS: &[&str] = &[
    "e error=", "export=", "i input=", "open-mode=", "o output=", "propagate?",
    "container-env=", "container-image=", "container-mount-home", "container-mounts=", "container-workdir=",
    "no-container-mount-home", "no-container-entrypoint", "no-container-remap-root", "container-writable",
];
#[rustfmt::skip]
const SBATCH: &[&str] = &[
    "a array=", "get-user-env?", "ignore-pbs", "kill-on-invalid-dep=", "no-requeue", "parsable", "requeue",
    "test-only", "W wait", "wrap=",
];
#[rustfmt::skip]
const SRUN: &[&str] = &[
    "cpu-bind cpu_bind=", "X disable-status", "exact", "external-launcher", "I immediate?", "jobid=", "K kill-on-bad-exit?",
    "l label", "mpi=", "overlap", "E preserve-env", "pty?", "quit-on-interrupt", "r relative=", "T threads=",
    "u unbuffered", "W wait=", "whole",
];
const SALLOC: &[&str] = &["bell", "I immediate?", "no-bell", "no-shell"];

const NO_PINNING: &str =
    "Tender gives a job its share of CPU time, and binds no task to cores or memory";
const ANY_NODES: &str =
    "Tender picks the nodes that fit best; --nodelist and --constraint narrow them";

/// They do not change what runs, so the job goes ahead.
#[rustfmt::skip]
const WITHOUT_EFFECT: &[(&[&str], &str)] = &[
    (&["mail-type=", "mail-user="], "Tender sends no mail; a job with --dependency=afterany can"),
    (&[
        "cores-per-socket=", "B extra-node-info=", "hint=", "mem-bind=", "ntasks-per-core=", "sockets-per-node=",
        "threads-per-core=", "accel-bind=", "tres-bind=",
    ], NO_PINNING),
    (&["contiguous", "spread-job", "switches=", "prefer=", "segment="], ANY_NODES),
    (&["acctg-freq=", "profile=", "slurmd-debug="], "`tender top` and `tender show` tell what a job uses"),
    (&["cpu-freq=", "gpu-freq=", "power="], "Tender leaves clocks as they are"),
    (&["container-name=", "container-readonly"], "each step gets a fresh container, whose writes end with it"),
    (&["extra=", "delay-boot=", "mcs-label=", "network="], "Tender has nothing like it"),
];

/// They would change what runs, so the job is refused.
#[rustfmt::skip]
const REFUSED: &[(&[&str], &str)] = &[
    (&["het-group=", "multi-prog"], "submit a job, or start a step, for each part"),
    (&["reservation="], "an operator can keep agents for a role, which --account then names"),
    (&["L licenses="], "limit how many run at once with --array=…%N or --dependency=singleton"),
    (&["deadline="], "give --time, and cancel the job if it starts too late"),
    (&["priority="], "give --nice, or a --qos"),
    (&["gpus-per-socket=", "ntasks-per-socket="], "give the number for each node"),
    (&["tres-per-task="], "give --cpus-per-task and --gpus-per-task"),
    (&["S core-spec=", "thread-spec="], "an agent's --resources can keep CPUs for the system"),
    (&["bb=", "bbf=", "bcast?"], "copy the files in the script"),
    (&["prolog=", "epilog=", "task-prolog=", "task-epilog="], "run those commands in the script"),
    (&["uid=", "gid="], "submit the job as that user"),
    (&["k no-kill?"], "a job that loses a node is queued again whole"),
    (&["reboot", "Z no-allocate"], "ask the operator"),
    (&["x11?"], "reach the job with `tender ssh-config` or `tender forward`"),
    (&["export-file="], "give --export"),
    (&["resv-ports?"], "have the program pick a free port"),
    (&["batch=", "cluster-constraint="], "give --constraint"),
    (&["container=", "container-id="], "give --container-image"),
    (&["container-remap-root"], "a task in an image always runs as you"),
    (&["container-entrypoint"], "name the entrypoint in the command"),
    (&["container-save="], "build the image beforehand"),
];

pub fn of(command: &str) -> Vec<&'static str> {
    let own = match command {
        "sbatch" => [SBATCH, WITH_TASKS],
        "srun" => [SRUN, WITH_TASKS],
        _ => [SALLOC, &[]],
    };
    let lacking = WITHOUT_EFFECT.iter().chain(REFUSED).map(|(options, _)| *options);
    [COMMON].into_iter().chain(own).chain(lacking).flatten().copied().collect()
}

fn lacking(table: &[(&[&'static str], &'static str)], name: &str) -> Option<&'static str> {
    let has = |options: &[&'static str]| options.iter().any(|option| name_of(option) == name);
    table.iter().find(|(options, _)| has(options)).map(|(_, words)| *words)
}

/// Refuses, or remarks on, what Tender cannot follow.
pub async fn screen(given: &Given) -> Result<()> {
    let mut remarks = Vec::new();
    for (name, value) in &given.options {
        if let Some(instead) = lacking(REFUSED, name) {
            bail!("Tender does not support --{name}: {instead}");
        }
        let is_among =
            |words: &[&str]| value.to_lowercase().split(',').all(|it| words.contains(&it));
        let why = match *name {
            "cpu-bind" if !is_among(&["none", "no", "q", "quiet", "v", "verbose"]) => {
                Some(NO_PINNING)
            }
            "mail-type" if is_among(&["none"]) => None,
            "kill-on-invalid-dep" if !is_among(&["yes"]) => Some("such a job is always cancelled"),
            "propagate" if !is_among(&["", "all"]) => {
                Some("limits that you have raised always hold in a job")
            }
            _ => lacking(WITHOUT_EFFECT, name),
        };
        remarks.extend(why.map(|why| format!("--{name} has no effect: {why}")));
    }
    for remark in remarks {
        say(remark).await;
    }
    Ok(())
}

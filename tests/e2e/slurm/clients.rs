//! Other people's programs, unmodified, as an ordinary user on the quick lab.

use std::process::Command;

use crate::libraries::complete;
use crate::support::{Lab, assert_contains, cannot_run, repository};

/// Runs a line in ann's home, with the files of `clients`, and returns its stdout. `tool` must be installed.
#[track_caller]
fn run(tool: &str, lab_options: &str, line: &str) -> Option<String> {
    let tools = repository().join("target/test-tools/slurm-clients");
    let packages = tools.join("python/lib/python3.12/site-packages");
    if !tools.join(tool).exists() && !packages.join(tool).exists() {
        cannot_run(&format!("it needs {tool}, which tests/tools/slurm-clients installs"));
        return None;
    }
    let lab = Lab::up(lab_options)?;
    let files = repository().join("tests/e2e/slurm/clients/.");
    complete(Command::new("cp").args(["-r", "--no-preserve=mode"]).arg(files).arg(lab.home("ann")));
    // The others send nothing unless they are asked to, and the lab has no route out.
    let quiet = "RAY_USAGE_STATS_ENABLED=0";
    let with_logs =
        "trap '[ $? = 0 ] || find . -name \"*.out\" -o -name \"*.err\" | xargs -r tail -n 30' EXIT";
    let line = format!("set -e; {with_logs}; {line}");
    Some(complete(
        &mut lab.program("ann@head", &["env", quiet, "timeout", "300", "bash", "-c", &line]),
    ))
}

#[test]
fn submitit_runs_an_array_reports_an_exception_and_requeues_after_a_checkpoint() {
    run("submitit", "", "python with_submitit.py");
}

#[test]
fn dask_jobqueue_scales_up_and_cancels_its_workers() {
    let line =
        "python with_dask.py; while squeue -h | grep -q .; do sleep 0.1; done; sacct -XnPo state";
    let Some(states) = run("dask_jobqueue", "", line) else { return };
    assert_eq!(states.lines().count(), 2, "{states}");
}

/// The exit code and the output of each launch, on two hosts.
fn mpi(name: &str, launches: &str) -> Option<String> {
    let line = format!(
        r#"PATH=/opt/clients/{name}/bin:$PATH
        MPICH_CC=cc OMPI_CC=cc mpicc world.c -o world -Wl,-rpath,/opt/clients/{name}/lib
        for launch in {launches}; do
            sbatch -QW -N2 -n4 -o mpi.out --wrap "$launch" && echo "$launch: $(<mpi.out)" || echo "$launch fails with $?"
        done; cat mpi.out"#
    );
    run(name, "", &line)
}

#[test]
fn mpich_makes_one_world_under_mpiexec_and_under_srun() {
    let launches =
        "'mpiexec ./world' 'srun ./world' 'srun --mpi=pmi2 ./world' 'srun ./world abort'";
    let Some(seen) = mpi("mpich", launches) else { return };
    for launch in ["mpiexec", "srun", "srun --mpi=pmi2"] {
        assert_contains(&seen, &format!("{launch} ./world: 4 ranks on 2 hosts\n"));
    }
    assert_contains(&seen, "abort fails with 3\n");
}

#[test]
#[ignore = "tests/run-slurm runs it"]
fn open_mpi_makes_one_world_under_mpirun_and_points_there_under_srun() {
    let Some(seen) = mpi("openmpi", "'mpirun ./world' 'srun ./world'") else { return };
    assert_contains(&seen, "mpirun ./world: 4 ranks on 2 hosts\nsrun ./world fails");
    assert_contains(&seen, "with_mpirun");
    assert!(!seen.contains("1 ranks"), "{seen}");
}

#[test]
#[ignore = "tests/run-slurm runs it"]
fn hydra_sweeps() {
    let line =
        "python with_hydra.py -m hydra/launcher=submitit_slurm +rate=1,2 >&2; cut -c1 rate-*";
    let Some(nodes) = run("hydra", "", line) else { return };
    assert_eq!(nodes, "n\nn\n");
}

#[test]
#[ignore = "tests/run-slurm runs it"]
fn snakemake_runs_a_workflow_and_notices_a_failed_rule() {
    let line =
        "make='snakemake --executor slurm --jobs 3 --slurm-init-seconds-before-status-checks 1'
        $make >&2; cat all.txt; $make never.txt 2>&1 || echo refused";
    let Some(seen) = run("snakemake", "", line) else { return };
    assert!(seen.starts_with("1 0\n2 0\n") && seen.ends_with("refused\n"), "{seen}");
    assert_contains(&seen, "SLURM status is: 'FAILED'");
}

#[test]
#[ignore = "tests/run-slurm runs it"]
fn parsl_runs_a_block_of_two_nodes() {
    run("parsl", "", "python with_parsl.py");
}

#[test]
#[ignore = "tests/run-slurm runs it"]
fn simple_slurm_submits_lists_and_cancels() {
    run("simple_slurm", "", "python with_simple_slurm.py");
}

#[test]
#[ignore = "tests/run-slurm runs it"]
fn lightning_on_two_hosts_saves_and_requeues_itself() {
    let line = "sbatch -QW lightning.sh & until [ -e waiting0 -a -e waiting1 ]; do sleep 0.2; done
        scancel --signal USR1 1; wait $!; cut -d' ' -f2- rank0 rank1; head -qn1 rank? | sort -u | wc -l";
    let Some(seen) = run("lightning", "", line) else { return };
    assert_eq!(seen, "2 resumed=False\n2 resumed=True\n".repeat(2) + "2\n");
}

#[test]
#[ignore = "tests/run-slurm runs it"]
fn the_usual_script_for_torchrun_works() {
    let line = "sbatch -QW torchrun.sh; cat slurm-1.out";
    let Some(seen) = run("submitit", "--gpus 1", line) else { return };
    assert_contains(&seen, "4 ranks on 2 hosts\n");
}

#[test]
#[ignore = "tests/run-slurm runs it"]
fn the_usual_script_for_ray_works() {
    // The lab's hosts share their list of processes, so the head's `ray stop` confuses the worker for good.
    let line = "ray get-auth-token --generate >&2; sbatch -Q ray.sh
        until grep -qs 'actors on' slurm-1.out || [ -z \"$(squeue -h)\" ]; do sleep 0.5; done; cat slurm-1.out";
    let Some(seen) = run("ray", "", line) else { return };
    assert_contains(&seen, "actors on 2 hosts\n");
}

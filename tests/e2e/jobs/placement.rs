//! Where and when jobs run, and what `tender why` says meanwhile.

use bus_schema::v1::{JobSpec, Operation};
use bus_schema::{FrameworkId, Milli, Resources, subject};
use futures_util::{StreamExt, TryStreamExt};
use tender_client::Client;

use super::*;
use crate::support::{Dev, assert_contains};

#[test]
fn a_job_that_can_never_fit_is_refused_at_once_with_the_numbers() {
    let cluster = Dev::new().start();
    let refused = run(&cluster, "--cpus 96 --mem 1G", "true");
    assert_eq!((refused.code, &*refused.stdout), (125, ""));
    for part in ["never_fits", "96 CPUs", "has 4"] {
        assert_eq!(refused.stderr.matches(part).count(), 1, "{part}: {}", refused.stderr);
    }
    for options in ["--gpus 1", "--gang 5", "--constraint rack==z"] {
        let refused = cluster.run(&shell("submit", options, "true"));
        assert_eq!((refused.code, &*refused.stdout), (1, ""), "{options}");
        assert_contains(&refused.stderr, "never_fits");
    }
    assert!(cluster.list(&["jobs"]).is_empty());
}

#[test]
fn only_a_job_that_no_shard_vouches_for_costs_a_look_at_every_agent() {
    let cluster = Dev::new().start();
    let (listener, user) = (cluster.framework("listener"), FrameworkId::batch().user);
    let fit_checks = |options: &str, code| {
        listener.overhear(&subject::cluster_request(&user, &Operation::Fit), || {
            // The first question to a shard is JSON, and later ones are bincode.
            for _ in 0..3 {
                assert_eq!(cluster.run(&shell("submit", options, "true")).code, code);
            }
        })
    };
    assert_eq!(fit_checks("--cpus 96", 1), 3);
    assert_eq!(fit_checks("--cpus 1 --time 1h", 0), 3);
    // A shard that is slow to answer is passed over.
    wait_until("jobs are taken without one", || fit_checks("--cpus 1", 0) == 0);
}

#[test]
fn a_waiting_job_says_what_it_waits_for() {
    let cluster = Dev::new().start();
    await_state(&cluster, &submit(&cluster, "--cpus 3 --mem 1G", UNTIL_GO), "running");
    let first = submit(&cluster, "--cpus 2", "true");
    assert_contains(&await_why(&cluster, &first, "1 of 4"), "has waited");
    let mut second = cluster.spawn(&shell("run", "--cpus 2", "echo done"));
    wait_until("run to say why it waits", || second.stderr().contains("2 CPUs"));
    assert_contains(&second.stderr(), &format!("job {first}"));
    go(&cluster);
    assert_eq!(second.wait().success(), "done\n");
}

#[test]
fn constraints_and_gpu_models_choose_the_agent_and_the_device() {
    let models = "NVIDIA A10,NVIDIA H100 80GB HBM3";
    let cluster = Dev::new().gpus(2).env("NVML_STAND_IN_MODELS", models).start();
    let options = ["--resources", "cpus=2,mem=4G,gpus=0", "--attribute", "rack=b"];
    let _agent = cluster.agent("far", &options);
    assert_eq!(run(&cluster, "--constraint rack==a|b", "echo $TENDER_AGENT").success(), "far\n");
    assert_ne!(run(&cluster, "--constraint rack!=b", "echo $TENDER_AGENT").success(), "far\n");
    for (model, uuid) in [("h100", "GPU-stand-in-1\n"), ("a10", "GPU-stand-in-0\n")] {
        let options = format!("--gpus 1 --gpu-model {model}");
        assert_eq!(run(&cluster, &options, "echo $TENDER_GPU_UUIDS").success(), uuid);
    }
    assert_contains(&run(&cluster, "--gpus 1 --gpu-model a100", "true").stderr, "never_fits");
    assert_eq!(cluster.list(&["gpus"]).len(), 2);
    assert_contains(&cluster.run(&["gpus"]).success(), "NVIDIA A10");
}

#[test]
fn a_constraint_that_cannot_do_what_was_meant_is_refused_or_warned_of() {
    let cluster = Dev::new().start();
    let options = ["--resources", "cpus=2,mem=4G,gpus=0", "--attribute", "rack=r1"];
    let _agent = cluster.agent("far", &options);
    let with = |constraint: &str| run(&cluster, &format!("--constraint {constraint}"), "true");
    let refused = with("rack!=r1,r2");
    assert_contains(&refused.stderr, r#"write "rack!=r1|r2""#);
    assert!(refused.code == 125 && cluster.list(&["jobs"]).is_empty());
    assert_contains(&with("rakc!=r1").stderr, r#"excludes no agent: did you mean "rack""#);
    assert_contains(&with("hostname!=fra").stderr, r#"did you mean "far""#);
    assert!(!with("rack!=r1").stderr.contains("did you mean"));
}

#[test]
fn six_sixths_fit_one_gpu() {
    let cluster = Dev::new().gpus(1).start();
    let job = submit(&cluster, "--array 1-6 --gpus 0.1666667 --cpus 0.6666667 --mem 64M", UNTIL_GO);
    wait_until("all six to run", || row(&cluster, &job)["tasks"]["running"] == 6);
}

/// Rank 0 listens, and ends once every other member has told it its rank.
const MEET: &str = r#"
use IO::Socket::INET;
my $at = "$ENV{MASTER_ADDR}:$ENV{MASTER_PORT}";
if ($ENV{NODE_RANK} == 0) {
    my $server = IO::Socket::INET->new(LocalAddr => $at, Listen => 9, ReuseAddr => 1) or die "$at: $!";
    my @ranks = sort map { readline $server->accept } 2 .. $ENV{NNODES};
    "@ranks" eq "1 2" or die "met @ranks";
} else {
    my $master;
    select undef, undef, undef, 0.02 until $master = IO::Socket::INET->new($at);
    print $master $ENV{NODE_RANK};
}"#;

#[test]
fn a_gang_meets_across_agents_and_fails_as_one() {
    let cluster = Dev::new().option("--agents", 3).start();
    std::fs::write(cluster.path("meet.pl"), MEET).unwrap();
    let script =
        "perl meet.pl || exit; echo $NODE_RANK/$NNODES $MASTER_ADDR:$MASTER_PORT $TENDER_AGENT";
    let output = run(&cluster, "--gang 3 --cpus 3", script).success();
    let members: Vec<Vec<&str>> =
        sorted_lines(&output).iter().map(|it| it.split(' ').collect()).collect();
    assert_eq!(members.iter().map(|it| it[0]).collect::<Vec<_>>(), ["0/3", "1/3", "2/3"]);
    assert!(members.iter().all(|it| it[1] == members[0][1] && !it[1].ends_with(':')), "{output}");
    assert_ne!(members[0][2], members[1][2]);

    let job = submit(&cluster, "--gang 3 --cpus 3", "[ $NODE_RANK = 1 ] && exit 7; sleep 600");
    assert_eq!(cluster.run(&["wait", &job]).code, 7);
    assert_contains(&cluster.run(&["why", &job]).success(), "member 1 failed first");
    wait_until("every member to have ended", || cluster.list(&["tasks"]).is_empty());
}

#[test]
fn a_limit_holds_a_role_back_until_it_is_cleared() {
    let cluster = Dev::new().start();
    cluster.run(&["role", "set", "lab", "--weight", "2", "--limit", "cpus=1"]).success();
    let job = submit(&cluster, "--role lab/vision --array 1-2", UNTIL_GO);
    await_state(&cluster, &job, "running");
    await_why(&cluster, &job, "limit");
    assert_eq!(row(&cluster, &job)["tasks"]["running"], 1);

    let changed = cluster.run(&["role", "set", "lab", "--limit", "none"]).success();
    assert_contains(&changed, "weight 2, guarantee none, limit none");
    wait_until("both tasks to count for the role", || {
        cluster.list(&["roles"]).iter().any(|it| it["name"] == "lab" && it["used"]["cpus"] == 2)
    });
}

#[test]
fn a_thousand_blocked_shapes_hide_no_job_that_can_run() {
    let cluster = Dev::new().start();
    cluster.run(&["role", "set", "lab", "--limit", "cpus=3"]).success();
    await_state(&cluster, &submit(&cluster, "--role lab --cpus 3 --mem 64M", UNTIL_GO), "running");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async {
        let client = Client::connect(&cluster.connection()).await.unwrap();
        let blocked = |mem_mib| {
            let mut spec = JobSpec::new(vec!["true".into()], Resources::new(Milli::ONE, mem_mib));
            (spec.role, spec.gang) = ("lab".parse().ok(), Some(2));
            client.submit(spec)
        };
        let submits = futures_util::stream::iter(1..=1005).map(blocked).buffered(100);
        assert_eq!(submits.try_collect::<Vec<_>>().await.unwrap().len(), 1005);
    });
    run(&cluster, "--role other --mem 64M", "true").success();
}

#[test]
fn a_preemptible_job_gives_way_to_a_guarantee_and_runs_again() {
    let cluster = Dev::new().start();
    cluster.run(&["role", "set", "owner", "--guarantee", "cpus=4"]).success();
    let script = "echo $TENDER_ATTEMPT; [ $TENDER_ATTEMPT = 2 ] || sleep 600";
    let mut borrower = cluster.spawn(&shell("run", "--preemptible --cpus 4", script));
    wait_until("the borrower to start", || borrower.stdout() == "1\n");
    run(&cluster, "--role owner", "true").success();
    let output = borrower.wait();
    assert_contains(&output.stderr, "queued again");
    assert_eq!(output.success(), "1\n2\n");
}

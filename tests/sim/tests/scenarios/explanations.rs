//! Each cause of waiting is named, with quantities.

use bus_schema::Seconds;
use bus_schema::internal::{RoleTable, Shape, ShardAnswer, ShardQuery};
use bus_schema::v1::{Cause, Verb};
use serde_json::json;
use tender_sim::Manner;

use crate::support::{Cluster, Options, tasks};

fn mixed() -> Cluster {
    Cluster::new(3, 1).agents("cpu", 12, "cpus=16").agents("gpu", 1, "cpus=16,gpus=8")
}

#[test]
fn it_does_not_fit_now_and_is_next_in_line() {
    let mut cluster = mixed();
    cluster.declare(
        "old",
        tasks(1, "gpus=6").with(|want| want.time_limit_secs = Some(Seconds::new(1502))),
    );
    cluster.run_for(100);
    let big = cluster.declare("big", tasks(1, "gpus=4,cpus=8,mem=64G"));
    cluster.run_for(1000);
    assert_eq!(
        cluster.explain(&big).unwrap().wants[0].summary,
        "4 GPUs, 8 CPUs and 64 GiB of memory on one agent"
    );
    assert_eq!(cluster.cause(&big, Cause::NeverFits), "12 agents have no GPUs");
    assert_eq!(cluster.cause(&big, Cause::Busy), "1 agent has too few GPUs free: gpu-0 has 2 of 8");

    let small = cluster.declare("small", tasks(1, "gpus=1"));
    cluster.run_for(100);
    assert_eq!(
        cluster.cause(&big, Cause::NextInLine),
        "it is next in line; gpu-0 is being held for it, and time limits make room within 25m"
    );
    let held = cluster.cause(&small, Cause::Hold);
    assert!(
        held.contains("gpu-0 keeps 4 GPUs, 8 CPUs and 64 GiB of memory for want")
            && held.contains("ends within 25m"),
        "{held}"
    );
}

#[test]
fn it_can_never_fit() {
    let mut cluster = mixed();
    let huge = cluster.declare("huge", tasks(1, "gpus=16"));
    cluster.run_for(100);
    let standing = cluster.explain(&huge).unwrap().wants.remove(0);
    let messages: Vec<&str> =
        standing.causes.iter().map(|finding| finding.message.as_str()).collect();
    assert_eq!(
        messages,
        ["12 agents have no GPUs", "1 agent has too few GPUs in all: gpu-0 has 8"]
    );
    assert!(standing.never_fits);
}

#[test]
fn a_constraint() {
    let mut cluster = mixed();
    let picky = cluster.declare(
        "picky",
        tasks(1, "cpus=1").with(|want| want.constraints = vec!["rack==7".parse().unwrap()]),
    );
    cluster.run_for(100);
    assert_eq!(
        cluster.cause(&picky, Cause::Constraint),
        "13 agents do not meet the constraint rack==7"
    );
}

#[test]
fn a_limit() {
    let mut cluster = mixed();
    cluster.role("lab", "limit", "gpus=3");
    let lab = cluster.declare("lab/vision", tasks(2, "gpus=2"));
    cluster.run_for(1000);
    assert_eq!(
        cluster.cause(&lab, Cause::Limit),
        "role lab has a limit of 3 GPUs and holds 2, and it needs 2"
    );
}

#[test]
fn anothers_guarantee() {
    let mut cluster = mixed();
    cluster.role("prod", "guarantee", "gpus=7");
    let lab = cluster.declare("lab", tasks(1, "gpus=2"));
    cluster.run_for(1000);
    let expected = "role prod has 7 of its guaranteed 7 GPUs unused; that leaves 1 GPU for work that is not preemptible, and it needs 2";
    assert_eq!(cluster.cause(&lab, Cause::Guarantee), expected);
}

#[test]
fn headroom() {
    let mut cluster = mixed();
    let flood = cluster.declare("flood", tasks(999, "cpus=1"));
    cluster.run_for(1000);
    assert!(
        cluster
            .cause(&flood, Cause::Headroom)
            .ends_with("gpu-0 keeps 16 CPUs and 1 TiB of memory for 8 GPUs")
    );
}

#[test]
fn fair_share() {
    let mut cluster = Cluster::new(2, 1).agents("node", 2, "cpus=4");
    let rich = cluster.declare("rich", tasks(9, "cpus=1"));
    cluster.run_for(100);
    cluster.declare("poor", tasks(1, "cpus=1"));
    cluster.run_for(1000);
    let message = cluster.cause(&rich, Cause::FairShare);
    assert_eq!(
        message,
        "1 request is ahead of it by fair share: role poor has used nothing lately, and role rich has"
    );
}

#[test]
fn suppression() {
    let mut cluster = mixed();
    let quiet = cluster.join("quiet", Manner::Sits, Vec::new());
    cluster.call(&quiet, Verb::Suppress, &json!({})).unwrap();
    cluster.run_for(100);
    assert_eq!(
        cluster.cause(&quiet, Cause::Suppressed),
        "it has suppressed offers in role quiet: call `revive`"
    );
    assert!(cluster.cause(&quiet, Cause::Fits).starts_with("13 agents have room for it now"));
}

#[test]
fn its_own_filters() {
    let mut cluster = Cluster::new(2, 1).agents("node", 2, "cpus=4");
    let fussy = cluster.join("fussy", Manner::Declines(600), Vec::new());
    cluster.run_for(60_100);
    let message = cluster.cause(&fussy, Cause::Filtered);
    assert!(
        message.starts_with("2 agents are filtered") && message.contains("node-0 for 8m 59s more"),
        "{message}"
    );
}

#[test]
fn an_open_offer_and_a_shrunken_window() {
    let mut cluster = Cluster::new(1, 1).agents("node", 1, "cpus=4");
    let sitter = cluster.join("sitter", Manner::Sits, Vec::new());
    cluster.run_for(100);
    let worker = cluster.declare("worker", tasks(1, "cpus=1"));
    cluster.run_for(100);
    assert!(cluster.cause(&worker, Cause::OpenOffer).contains("sim.sitter has had 4 CPUs"));
    cluster.expect_running(&worker, 1, 2000);
    assert!(cluster.cause(&sitter, Cause::OfferWindow).contains("`revive` ends the wait"));
}

#[test]
fn offers_stop_while_a_framework_is_silent() {
    let mut cluster = mixed();
    let hung = cluster.join("hung", Manner::Hung, Vec::new());
    cluster.run_for(45_000);
    assert_eq!(cluster.agent_rows().iter().filter(|row| !row.offered.is_empty()).count(), 0);
    cluster.call(&hung, Verb::Heartbeat, &json!({})).unwrap();
    cluster.run_for(100);
    assert_eq!(cluster.agent_rows().iter().filter(|row| !row.offered.is_empty()).count(), 13);
}

#[test]
fn a_shard_vouches_only_for_what_its_own_agents_could_fit() {
    let mut cluster = Cluster::new(1, 1).agents("gpu", 2, "cpus=16,gpus=8");
    cluster.declare("busy", tasks(2, "gpus=8"));
    cluster.run_for(1000);
    for (spec, members, expected) in
        [("gpus=8", 1, true), ("gpus=9", 1, false), ("gpus=4", 4, true), ("gpus=4", 5, false)]
    {
        let want = tasks(members, spec).with(|want| want.gang = members > 1).want;
        let shape = Shape::of(&want, &"ada".parse().unwrap(), false, &RoleTable::default());
        let answers = cluster.ask_every_shard(&ShardQuery::CouldFit(Box::new(shape)));
        assert_eq!(answers, [ShardAnswer::CouldFit(expected)], "{members} of {spec}");
    }
}

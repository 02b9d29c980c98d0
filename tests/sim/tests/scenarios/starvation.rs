//! No framework can starve another by declining, holding or ignoring offers. The cluster is that of
//! a Mesos incident of March 2017, in which 346 of 788 CPUs stood idle while 400 tasks waited.

use bus_schema::v1::Verb;
use bus_schema::{FrameworkId, Seconds};
use serde_json::json;
use tender_sim::Manner;

use crate::support::{Cluster, Options, running, tasks};

const NEARLY_ALL: usize = 781;

fn incident(shards: u16, idle: u32, manner: Manner) -> (Cluster, Vec<FrameworkId>, FrameworkId) {
    let mut cluster =
        Cluster::new(shards, 1).agents("big", 24, "cpus=32").agents("small", 1, "cpus=20");
    let idle = (0..idle).map(|at| cluster.join(&format!("idle{at}"), manner, Vec::new())).collect();
    cluster.run_for(500);
    let busy =
        cluster.join("busy", Manner::Classic, vec![tasks(900, "cpus=1").lasting(10_000..=30_000)]);
    (cluster, idle, busy)
}

/// Fills the cluster in time, and keeps it full at every look while each task ends and is replaced.
fn fills_and_stays_full(cluster: &mut Cluster, busy: &FrameworkId, within_ms: u64) {
    assert!(
        cluster.run_until(within_ms, |world| running(world, busy) >= NEARLY_ALL),
        "only {} run",
        running(cluster, busy)
    );
    for _ in 0..320 {
        cluster.run_for(100);
        assert!(running(cluster, busy) >= NEARLY_ALL, "only {} run", running(cluster, busy));
    }
    assert!(cluster.client(busy).work[0].ended > 788);
}

#[test]
fn forty_frameworks_that_decline_everything_starve_nobody() {
    for shards in [1, 4] {
        let (mut cluster, _, busy) = incident(shards, 40, Manner::Declines(5));
        fills_and_stays_full(&mut cluster, &busy, 5000);
    }
}

#[test]
fn nor_do_a_thousand() {
    let (mut cluster, _, busy) = incident(4, 1000, Manner::Declines(5));
    fills_and_stays_full(&mut cluster, &busy, 5000);
}

#[test]
fn nor_do_filters_of_no_time() {
    for idle in [40, 1000] {
        let (mut cluster, _, busy) = incident(4, idle, Manner::Declines(0));
        fills_and_stays_full(&mut cluster, &busy, 5000);
    }
}

#[test]
fn frameworks_that_sit_on_offers_or_hang_cost_one_offer_lifetime() {
    for (idle, manner) in
        [(40, Manner::Sits), (40, Manner::Hung), (1000, Manner::Sits), (1000, Manner::Hung)]
    {
        let (mut cluster, _, busy) = incident(4, idle, manner);
        fills_and_stays_full(&mut cluster, &busy, 10_000);
    }
}

#[test]
fn an_idle_framework_settles_below_one_offer_a_second() {
    let mut cluster = Cluster::new(4, 2).agents("node", 25, "cpus=32");
    let idle = cluster.join("idle", Manner::Declines(0), Vec::new());
    cluster.run_for(10_000);
    let before = cluster.client(&idle).offers_seen;
    cluster.run_for(30_000);
    assert!((1..30).contains(&(cluster.client(&idle).offers_seen - before)));
}

#[test]
fn a_picky_framework_with_a_shrunken_window_still_finds_its_machine() {
    let mut cluster =
        Cluster::new(2, 3).agents("plain", 20, "cpus=8").agents("rare", 1, "cpus=8,custom.fpga=1");
    let picky = cluster.join("picky", Manner::Declines(0), Vec::new());
    cluster.run_for(20_000);
    cluster.change_work(&picky, |client| {
        (client.manner, client.work) = (Manner::Classic, vec![tasks(1, "custom.fpga=1")])
    });
    cluster.expect_running(&picky, 1, 70_000);
}

#[test]
fn revive_reopens_the_window() {
    let mut cluster = Cluster::new(2, 3).agents("node", 20, "cpus=8");
    let idle = cluster.join("idle", Manner::Declines(0), Vec::new());
    cluster.run_for(20_000);
    cluster.change_work(&idle, |client| client.manner = Manner::Sits);
    let before = cluster.client(&idle).offers_seen;
    cluster.call(&idle, Verb::Revive, &json!({})).unwrap();
    cluster.run_for(20);
    assert!(cluster.client(&idle).offers_seen - before >= 18);
}

#[test]
fn reviving_one_role_ends_the_filters_for_that_role_alone() {
    for (revived, other) in [("a", "b"), ("b", "a")] {
        let mut cluster = Cluster::new(2, 3).agents("node", 4, "cpus=8");
        let roles = json!({ "roles": ["a", "b"] });
        let id = cluster.add_framework("two", roles, Manner::Declines(600), Vec::new()).unwrap();
        cluster.run_for(3000);
        cluster.change_work(&id, |client| {
            (client.manner, client.work) = (Manner::Classic, vec![tasks(99, "cpus=8")])
        });
        cluster.call(&id, Verb::Revive, &json!({ "roles": [revived] })).unwrap();
        cluster.expect_running(&id, 4, 3000);
        assert!(cluster.running().all(|task| task.allocation.role.as_str() == revived));

        cluster.call(&id, Verb::Suppress, &json!({ "roles": [revived] })).unwrap();
        let launches: Vec<_> = cluster.running().map(|task| task.allocation.launch).collect();
        launches.into_iter().for_each(|launch| cluster.end_task(launch, 0).unwrap());
        cluster.run_for(3000);
        assert_eq!(running(&cluster, &id), 0);
        cluster.call(&id, Verb::Revive, &json!({ "roles": [other] })).unwrap();
        cluster.expect_running(&id, 4, 3000);
    }
}

#[test]
fn declared_demand_takes_back_an_unanswered_offer_long_before_it_expires() {
    let mut cluster = Cluster::new(2, 4).agents("node", 4, "cpus=8");
    cluster.join("sitter", Manner::Sits, Vec::new());
    cluster.run_for(100);
    let worker = cluster.declare("worker", tasks(32, "cpus=1"));
    cluster.expect_running(&worker, 32, 2000);
}

#[test]
fn a_framework_that_declares_demand_and_ignores_its_offers_starves_nobody() {
    let mut cluster = Cluster::new(2, 5).agents("node", 10, "cpus=20");
    let hoarder = cluster.join("hoarder", Manner::Sits, Vec::new());
    cluster
        .call(&hoarder, Verb::Demand, &json!({ "wants": [tasks(1000, "cpus=1").want] }))
        .unwrap();
    cluster.run_for(100);
    let busy =
        cluster.join("busy", Manner::Classic, vec![tasks(300, "cpus=1").lasting(5000..=9000)]);
    cluster.run_for(10_100);
    for _ in 0..30 {
        assert!(running(&cluster, &busy) >= 196, "only {} run", running(&cluster, &busy));
        cluster.run_for(1000);
    }
}

#[test]
fn a_newcomer_gets_its_share_from_a_busy_classic_framework() {
    let mut cluster = Cluster::new(2, 6).agents("node", 4, "cpus=16");
    let work = || vec![tasks(100, "cpus=8").lasting(1000..=3000)];
    cluster.join("first", Manner::Classic, work());
    cluster.run_for(5000);
    let second = cluster.join("second", Manner::Classic, work());
    cluster.expect_running(&second, 4, 10_000);
}

#[test]
fn classic_offers_are_cut_to_a_fair_share_while_others_wait() {
    let mut cluster = Cluster::new(1, 7);
    let frameworks =
        ["a", "b"].map(|role| cluster.join(role, Manner::Classic, vec![tasks(100, "cpus=1")]));
    let mut cluster = cluster.agents("node", 1, "cpus=12");
    frameworks.iter().for_each(|framework| cluster.expect_running(framework, 6, 100));
}

#[test]
fn sitters_do_not_keep_a_framework_that_wakes_up_from_an_idle_cluster() {
    let mut cluster = Cluster::new(2, 8).agents("node", 4, "cpus=8");
    cluster.declare("trickle", tasks(1, "cpus=1").lasting(2000..=2000));
    let sleeper = cluster.join("sleeper", Manner::Classic, Vec::new());
    (0..40).for_each(|at| drop(cluster.join(&format!("sitter{at}"), Manner::Sits, Vec::new())));
    cluster.run_for(60_000);
    cluster.change_work(&sleeper, |client| client.work = vec![tasks(24, "cpus=1")]);
    cluster.call(&sleeper, Verb::Revive, &json!({})).unwrap();
    cluster.expect_running(&sleeper, 24, 3000);
}

#[test]
fn a_framework_that_takes_seconds_to_answer_still_gets_its_share() {
    for manner in [Manner::Declared, Manner::Classic] {
        let mut cluster = Cluster::new(2, 9).agents("node", 2, "cpus=4");
        cluster.declare("hog", tasks(100, "cpus=1").lasting(1000..=3000));
        cluster.run_for(1000);
        let slow = cluster.join("slow", manner, vec![tasks(4, "cpus=1")]);
        cluster.change_work(&slow, |client| client.thinks_for = Seconds::new(3));
        cluster.expect_running(&slow, 4, 30_000);
    }
}

#[test]
fn a_want_for_endless_tiny_tasks_is_offered_one_accepts_worth() {
    let mut cluster = Cluster::new(1, 1).agents("node", 2, "cpus=400");
    let greedy = cluster.join("greedy", Manner::Sits, Vec::new());
    cluster
        .call(
            &greedy,
            Verb::Demand,
            &json!({ "wants": [tasks(u32::MAX, "cpus=0.001,mem=1M").want] }),
        )
        .unwrap();
    cluster.run_for(100);
    assert_eq!(cluster.agent_rows().iter().map(|row| row.offered.cpus.0).sum::<u64>(), 1024);
}

#[test]
fn a_big_task_gets_room_while_its_siblings_keep_their_parent_level_with_others() {
    for (shards, agents, small) in [(1, 8, "cpus=1"), (2, 24, "cpus=2"), (3, 90, "cpus=4")] {
        let mut cluster = Cluster::new(shards, 1).agents("node", agents, "cpus=16");
        for role in ["a/small", "b/small", "c/small"] {
            cluster.declare(role, tasks(50_000, small).lasting(1000..=3000));
        }
        cluster.run_for(5000);
        let big = cluster.declare("a/big", tasks(1, "cpus=16"));
        cluster.expect_running(&big, 1, 10_000);
    }
}

#[test]
fn a_hold_that_never_fills_does_not_keep_out_for_ever_a_request_that_is_barely_ahead() {
    let mut cluster = Cluster::new(1, 1).agents("node", 1, "cpus=32");
    // So that it stays barely ahead.
    cluster.set_half_life(Seconds::new(0));
    let [a, b] = [("a", "cpus=10"), ("b", "cpus=9")]
        .map(|(role, size)| cluster.declare(role, tasks(1, size)));
    cluster.run_for(500);
    cluster.change_work(&a, |client| client.work.push(tasks(1, "cpus=20")));
    cluster.run_for(1000);
    let overtaker = cluster.declare("c", tasks(1, "cpus=11"));
    cluster.expect_running(&overtaker, 1, 500);
    // Now that it is behind, this has the agent held for the big task.
    cluster.change_work(&overtaker, |client| client.work.push(tasks(1, "cpus=1")));
    cluster.run_for(1000);
    cluster.change_work(&b, |client| client.work.push(tasks(1, "cpus=1")));
    cluster.run_for(20_000);
    assert_eq!((running(&cluster, &overtaker), running(&cluster, &b)), (1, 1));
    cluster.expect_running(&b, 2, 15_000);
}

#[test]
fn a_big_task_gets_quota_while_its_siblings_keep_their_parent_level_with_others() {
    for (role, setting, value) in [("org", "limit", "cpus=96"), ("away", "guarantee", "cpus=160")] {
        for shards in [1, 2] {
            let mut cluster = Cluster::new(shards, 1).agents("node", 16, "cpus=16");
            cluster.role(role, setting, value);
            for role in ["org/a/small", "org/b/small", "org/c/small"] {
                cluster.declare(role, tasks(50_000, "cpus=1").lasting(1000..=3000));
            }
            cluster.run_for(5000);
            let big = cluster.declare("org/a/big", tasks(1, "cpus=16"));
            cluster.expect_running(&big, 1, 10_000);
        }
    }
}

//! Shards with so many agents, offers or waiting requests that the allocator stops looking at each.

use bus_schema::Seconds;
use bus_schema::v1::Cause;
use tender_sim::{Manner, World};

use crate::support::{Cluster, Options, host, running, tasks};

#[test]
fn the_only_agent_that_could_take_a_big_task_is_held_for_it() {
    let mut cluster = Cluster::new(1, 1).agents("node", 100, "cpus=4");
    let mut machine = host("special", "cpus=4");
    machine.attributes.insert("rack".into(), "1".into());
    cluster.add_agent(machine).unwrap();
    let small = cluster.declare("small", tasks(500, "cpus=1").lasting(1000..=3000));
    cluster.expect_running(&small, 404, 1000);
    let big = tasks(1, "cpus=4").with(|want| want.constraints.push("rack==1".parse().unwrap()));
    let big = cluster.declare("big", big);
    cluster.expect_running(&big, 1, 4500);
}

#[test]
fn a_big_task_waits_for_the_agent_whose_time_limits_end_first() {
    let mut cluster = Cluster::new(1, 1).agents("node", 100, "cpus=2");
    let lasting = cluster.declare("lasting", tasks(99, "cpus=2"));
    cluster.expect_running(&lasting, 99, 1000);
    let brief = tasks(9, "cpus=1").lasting(1000..=3000);
    let brief = cluster
        .declare("lasting/brief", brief.with(|it| it.time_limit_secs = Some(Seconds::new(4))));
    cluster.expect_running(&brief, 2, 1000);
    let big = cluster.declare("big", tasks(1, "cpus=2"));
    cluster.expect_running(&big, 1, 4500);
}

#[test]
fn among_many_that_wait_beside_a_guarantee_a_big_task_gets_its_turn() {
    let mut cluster = Cluster::new(2, 1).agents("node", 8, "cpus=16");
    cluster.role("absent", "guarantee", "cpus=48");
    let work = |at: u32| tasks(20, &format!("cpus={}", 1 + at % 3)).lasting(300..=900);
    let crowd: Vec<_> =
        (0..24).map(|at| cluster.declare(&format!("lab{}/team{at}", at % 3), work(at))).collect();
    cluster.run_for(2000);
    let big = cluster.declare("big", tasks(1, "cpus=8"));
    cluster.expect_running(&big, 1, 3000);
    cluster.run_for(3000);
    assert!(crowd.iter().all(|id| cluster.client(id).work[0].ended > 3));
    let owner = cluster.declare("absent", tasks(48, "cpus=1"));
    cluster.expect_running(&owner, 48, 1500);
}

#[test]
fn a_shard_makes_offers_no_faster_than_they_are_answered() {
    let mut cluster = Cluster::new(1, 1).agents("node", 1200, "cpus=1");
    let frameworks = ["a", "b"].map(|role| {
        let id = cluster.join(role, Manner::Declared, Vec::new());
        cluster.change_work(&id, |client| {
            client.thinks_for = Seconds::from_millis(400);
            client.work.push(tasks(600, "cpus=1"));
        });
        id
    });
    let offers =
        |world: &World| frameworks.iter().map(|id| world.client(id).offers_seen).sum::<u64>();
    cluster.run_for(300);
    assert_eq!(offers(&cluster), 1024);
    cluster.run_for(600);
    assert!(frameworks.iter().all(|id| running(&cluster, id) == 600));
}

#[test]
fn the_only_useful_offer_is_recalled_from_among_hundreds() {
    let mut cluster = Cluster::new(1, 1).agents("node", 200, "cpus=1");
    let sitter = cluster.join("sitter", Manner::Sits, Vec::new());
    cluster.run_for(50);
    cluster.add_agent(host("large", "cpus=2")).unwrap();
    cluster.run_for(200);
    assert_eq!(cluster.client(&sitter).offers_seen, 201);
    let big = cluster.declare("big", tasks(1, "cpus=2"));
    cluster.expect_running(&big, 1, 2500);
}

#[test]
fn wants_that_can_never_fit_keep_no_other_from_its_hold() {
    let mut cluster = Cluster::new(1, 1).agents("node", 2, "cpus=8");
    let small = cluster.declare("small", tasks(5000, "cpus=1").lasting(1000..=3000));
    cluster.expect_running(&small, 16, 500);
    for number in 0..20 {
        cluster.declare(&format!("hopeless-{number}"), tasks(1, "cpus=9"));
    }
    cluster.run_for(1000);
    let big = cluster.declare("big", tasks(1, "cpus=8"));
    cluster.expect_running(&big, 1, 5000);
}

#[test]
fn frameworks_that_sit_on_tiny_offers_cannot_use_up_the_pace() {
    let mut cluster = Cluster::new(1, 1).agents("node", 4, "cpus=64");
    let busy = cluster.declare("busy", tasks(1, "cpus=32"));
    cluster.expect_running(&busy, 1, 200);
    for role in ["a", "b", "c"] {
        let id = cluster.join(role, Manner::Declared, Vec::new());
        let tiny =
            |at: u32| tasks(1, "cpus=0.001").with(|it| it.id = at.to_string().parse().unwrap());
        cluster.change_work(&id, |client| {
            client.thinks_for = Seconds::new(9);
            client.work.extend((0..800).map(tiny));
        });
    }
    cluster.run_for(100);
    cluster.change_work(&busy, |client| client.work.push(tasks(2, "cpus=1")));
    cluster.expect_running(&busy, 3, 300);
}

#[test]
fn a_want_that_waits_for_the_pace_is_told_so() {
    let mut cluster = Cluster::new(1, 1).agents("node", 4, "cpus=64");
    let mut sit_on = |role, wants: u32| {
        let id = cluster.join(role, Manner::Declared, Vec::new());
        let tiny =
            |at: u32| tasks(1, "cpus=0.001").with(|it| it.id = at.to_string().parse().unwrap());
        cluster.change_work(&id, |client| {
            client.thinks_for = Seconds::new(9);
            client.work.extend((0..wants).map(tiny));
        });
        cluster.run_for(150);
        id
    };
    let [.., late] = [("a", 800), ("b", 800), ("c", 20)].map(|(role, wants)| sit_on(role, wants));
    let causes = cluster.explain(&late).unwrap().wants.into_iter().flat_map(|want| want.causes);
    let mut paced = causes.filter(|cause| cause.code == Cause::Pace);
    let cause = paced.next().unwrap().message;
    assert!(cause.starts_with("shard 0 has 1028 new offers open"), "{cause}");
}

//! Agents that are cut off.

use bus_schema::v1::{AgentState, Cause, Reason};

use crate::support::{Cluster, running, tasks};

#[test]
fn a_silent_agents_task_is_lost_after_ten_minutes_and_killed_when_it_returns() {
    // With this many shards the agent is alone in its own, where it is "most agents".
    let mut cluster = Cluster::new(16, 1).agents("node", 3, "cpus=1");
    let job = cluster.declare("job", tasks(1, "cpus=1"));
    cluster.expect_running(&job, 1, 200);
    let agent = cluster.client(&job).work[0].launches[0].1.agent.clone();
    cluster.cut_off.insert(agent.clone());

    cluster.run_for(590_000);
    assert!(cluster.client(&job).finals.is_empty());
    let rows = cluster.agent_rows();
    assert!(rows.iter().all(|row| (row.state == AgentState::Unreachable) == (row.name == agent)));
    cluster.expect_running(&job, 2, 15_000);
    assert_eq!(cluster.client(&job).finals[0].reason, Some(Reason::AgentLost));

    cluster.run_for(60_000);
    cluster.cut_off.clear();
    cluster.expect_running(&job, 1, 10_000);
    assert!(cluster.nodes[&agent].running.is_empty());
}

#[test]
fn nothing_is_given_up_while_most_agents_are_silent() {
    let mut cluster = Cluster::new(2, 1).agents("node", 3, "cpus=1");
    let job = cluster.declare("job", tasks(4, "cpus=1"));
    cluster.expect_running(&job, 3, 200);
    cluster.cut_off = cluster.nodes.keys().take(2).cloned().collect();
    cluster.run_for(700_000);
    assert!(cluster.cause(&job, Cause::Unreachable).starts_with("2 agents are unreachable"));

    // They come back one after the other, and the last is not lost for the time in which it was not alone.
    while cluster.cut_off.pop_first().is_some() {
        cluster.run_for(30_000);
    }
    assert_eq!((running(&cluster, &job), cluster.client(&job).finals.len()), (3, 0));
}

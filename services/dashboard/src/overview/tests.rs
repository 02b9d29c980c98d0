use std::sync::Arc;

use bus_schema::Milli;
use bus_schema::v1::{
    AgentRow, AgentState, Cause, Finding, GpuRow, JobId, JobRow, JobState, Standing, TaskState,
};

use super::*;
use crate::view::Census;

/// It has 8 CPUs. Each letter is a GPU: busy, partial, idle, free or out of service (`x`).
fn agent(name: &str, gpus: &str) -> AgentRow {
    let total = Resources::new(Milli::whole(8), 1024).with_gpus(Milli::whole(gpus.len() as u64));
    let mut agent =
        AgentRow::new(name.parse().unwrap(), AgentState::Active, 0, total, Resources::default());
    for (minor, letter) in (0..).zip(gpus.chars()) {
        let mut gpu = GpuRow::new(format!("{name}/{minor}"), minor, "H100".into(), letter != 'x');
        (gpu.used, gpu.idle_secs) = match letter {
            'b' => (Milli::ONE, None),
            'p' => (Milli(500), None),
            'i' => (Milli::ONE, Some(bus_schema::Seconds::new(120))),
            _ => (Milli::ZERO, None),
        };
        agent.used.gpus.0 += gpu.used.0;
        agent.gpus.push(gpu);
    }
    agent
}

fn with(mut agent: AgentRow, change: impl FnOnce(&mut AgentRow)) -> AgentRow {
    change(&mut agent);
    agent
}

/// Each job asks for one CPU and so many GPUs, and waits for these causes, chiefly the last.
fn snapshot(agents: Vec<AgentRow>, jobs: &[(u64, &[Cause])]) -> Snapshot {
    let mut snapshot = Snapshot::default();
    for (id, &(gpus, causes)) in (1..).zip(jobs) {
        let (user, role) = ("ann".parse().unwrap(), "ann".parse().unwrap());
        let mut job = JobRow::new(JobId(id), JobState::Queued, user, role);
        job.name = "train".into();
        job.tasks.queued = 1;
        let mut standing = Standing::new(String::new());
        standing.causes = causes.iter().map(|it| Finding::new(it.clone(), "…".into())).collect();
        standing.chief = standing.causes.last().cloned();
        let who = Waiter::Job { job: Box::new(job.clone()), waited_secs: None, start: None };
        let shape = Resources::new(Milli::ONE, 1).with_gpus(Milli::whole(gpus));
        snapshot.waits.push(Wait::new(who, shape, Some(standing), Vec::new(), &agents));
        snapshot.jobs.push(job);
    }
    Snapshot { census: Arc::new(Census::new(agents, Vec::new())), ..snapshot }
}

fn headline(agents: Vec<AgentRow>, jobs: &[(u64, &[Cause])]) -> String {
    let headline = Overview::new(&snapshot(agents, jobs), &[], &Filter::default()).headline;
    format!("{} {}", headline.answer, headline.because)
}

#[test]
fn the_headline_accounts_for_every_gpu() {
    assert_eq!(headline(vec![], &[]), "No agent has registered. Start one with `tender agent`.");
    assert_eq!(
        headline(vec![agent("a", "")], &[]),
        "0 of 8 CPUs are allocated. Nothing is waiting."
    );
    let full = headline(vec![agent("a", "bb")], &[(1, &[Cause::Busy])]);
    assert_eq!(full, "All 2 GPUs are busy. 1 job is waiting.");
    let agents = vec![
        agent("a", "bpiifx"),
        with(agent("b", "bf"), |it| it.state = AgentState::Draining),
        with(agent("c", "bf"), |it| it.state = AgentState::Unreachable),
    ];
    assert_eq!(
        headline(agents, &[(0, &[Cause::Busy])]),
        "3 of 10 GPUs are busy. 1 is free, and nothing waits for a GPU. 2 are allocated but idle, \
         1 is out of service, 1 is draining and 2 are unreachable."
    );
}

#[test]
fn the_headline_names_what_keeps_work_from_free_gpus() {
    let because = |agents, gpus, causes: &[Cause]| {
        let hold = (1, &[Cause::Hold][..]);
        let headline = headline(agents, &[(1, &[Cause::Dependency]), (gpus, causes), hold, hold]);
        headline.split_once(" while job 2 waits because ").unwrap().1.to_owned()
    };
    let halves = || vec![agent("a", "bbff"), agent("b", "bbff")];
    assert_eq!(
        because(halves(), 1, &[Cause::Fits, Cause::Limit]),
        "it would exceed its role's limit."
    );
    assert_eq!(because(halves(), 4, &[Cause::Busy]), "the free GPUs are scattered.");
    let stranded = with(agent("a", "ff"), |it| it.used.cpus = it.total.cpus);
    let short = "the agents with free GPUs are short of CPUs.";
    assert_eq!(because(vec![stranded], 1, &[Cause::Busy]), short);
}

#[test]
fn idle_gpus_are_traced_to_their_holders() {
    let snapshot = snapshot(vec![agent("a", "iibi")], &[(1, &[])]);
    let task = |framework: &str, gpus: &[&str]| {
        let (user, name) = ("ann".parse().unwrap(), framework.parse().unwrap());
        let (id, role, agent) =
            ("t".parse().unwrap(), "ann".parse().unwrap(), "a".parse().unwrap());
        let mut task = TaskRow::new(user, name, id, role, agent, TaskState::Running);
        task.gpus = gpus.iter().map(|&uuid| uuid.into()).collect();
        task.labels.insert("job".into(), "1".into());
        task
    };
    let notes =
        notes::of(&snapshot, &[task("spark", &["a/3"]), task("batch", &["a/0", "a/1", "a/2"])]);
    let notes: Vec<_> =
        notes.iter().map(|it| format!("{} {} {}", it.path, it.subject, it.text)).collect();
    let expected = [
        "/jobs/1 Job 1 (train) of ann holds 2 GPUs that have been idle for 2m.",
        "/frameworks/ann.spark Framework spark of ann holds 1 GPU that has been idle for 2m.",
    ];
    assert_eq!(notes, expected);
}

#[test]
fn tiles_are_bounded_and_a_filter_finds_the_rest() {
    let mut agents: Vec<_> = (0..3000).map(|at| agent(&format!("n{at:04}"), "bb")).collect();
    agents.push(with(agent("z", "bff"), |it| it.offered.gpus = Milli::ONE));
    let all = tiles::of(&agents, &Filter { find: "h100".into(), state: None });
    assert_eq!((all.agents.len(), all.matching), (2000, 3001));
    let found = tiles::of(&agents, &Filter { find: String::new(), state: Some(GpuState::Free) });
    assert_eq!((found.matching, found.agents[0].name.as_str()), (1, "z"));
    assert_eq!(found.agents[0].gpus, [GpuState::Busy, GpuState::Offered, GpuState::Free]);
}

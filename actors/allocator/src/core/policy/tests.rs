//! The policies, on a state that is put together by hand.

use bus_schema::internal::{
    DeviceKind, Devices, Epoch, Gpu, GpuUse, LaunchId, Machine, OfferId, Party, PastUse,
    ResourceSeconds, RoleTable, Shape, ShardId, ShardRun, Time,
};
use bus_schema::v1::RoleSettings;
use bus_schema::{FrameworkId, Milli, Resources, Seconds};

use super::fit::Barrier;
use super::{fit, order, preemption, view, waiters};
use crate::core::FAIR_QUEUE;
use crate::core::state::State;
use crate::core::state::agent::{Agent, AssignedResources, Hold, TrackedAllocation};
use crate::core::state::amounts::WakeCondition;
use crate::core::state::framework::{Framework, Topic};
use crate::core::state::keys::{AgentKey, RequestKey};
use crate::core::state::request::Request;

const AGENT: AgentKey = 0;

fn cpus(count: u64) -> Resources {
    Resources::new(Milli::whole(count), count)
}

fn framework() -> FrameworkId {
    "ann.f".parse().unwrap()
}

/// One agent with 20 CPUs and so many GPUs.
fn cluster(gpus: u32) -> State {
    let run = ShardRun { shard: ShardId::FIRST, epoch: Epoch(1), started: Time(0) };
    let mut state = State::new(run, 1, FAIR_QUEUE, 0);
    let gpu = |minor| Gpu {
        uuid: format!("GPU-{minor}"),
        minor,
        model: "H100".into(),
        mem_mib: None,
        slice: None,
        closeness: Vec::new(),
        fault: None,
    };
    let total = cpus(20).with_gpus(Milli::whole(gpus.into()));
    let machine = Machine { total, gpus: (0..gpus).map(gpu).collect(), ..Machine::default() };
    let models = (0..gpus).map(|_| state.fleet.model_id("H100")).collect();
    let mut agent = Agent::new("a".parse().unwrap(), machine, models);
    agent.hindrance = None;
    state.fleet.insert(agent);
    state.accounts.cluster = state.fleet.capacity.clone();
    state.accounts.adopt(RoleTable::default());
    state.frameworks.insert(Framework::new(framework(), 1, Time(0)));
    state
}

fn set_role(state: &mut State, role: &str, change: impl FnOnce(&mut RoleSettings)) {
    let mut table = state.accounts.table.clone();
    change(table.roles.entry(role.parse().unwrap()).or_default());
    state.accounts.adopt(table);
}

/// Each has waited a little less than the one before.
fn ask(state: &mut State, role: &str, resources: Resources) -> RequestKey {
    let shape = Shape { resources, ..Shape::classic(role.parse().unwrap(), false) };
    let key = state.requests.vacant_key();
    let topic = Topic::Want(key.to_string().parse().unwrap());
    let request =
        Request::new(&mut state.accounts, (0, &framework()), (key, topic), shape, Time(key as u64));
    let place = Some((request.lane, request.since, WakeCondition::NOTHING));
    state.accounts.shares.queue(request.node, 0, place);
    state.accounts.shares.rerank_changed();
    state.requests.insert(request)
}

/// Each is younger than the one before.
fn run(state: &mut State, role: &str, assigned: AssignedResources, preemptible: bool) -> LaunchId {
    let tenant =
        state.accounts.tenant(&Party(role.parse().unwrap(), framework(), framework().user));
    state.accounts.charge(tenant, &assigned.resources, preemptible);
    state.accounts.shares.rerank_changed();
    let seq = state.fleet[AGENT].launches.len() as u64;
    let launch =
        LaunchId { offer: OfferId { shard: ShardId::FIRST, started: Time(0), seq }, index: 0 };
    let tracked = TrackedAllocation {
        tenant,
        assigned,
        preemptible,
        urgent: false,
        gang: None,
        forecast: None,
        backfilled: false,
        started: Time(seq),
        ends_by: None,
        grace: Seconds::new(1),
        unconfirmed_until: None,
        evicted: None,
        was_idle: false,
    };
    state.fleet.change(AGENT, |agent| agent.add_launch(launch, tracked));
    state.fleet.lenders.extend(preemptible.then_some(AGENT));
    launch
}

fn allocation(resources: Resources) -> AssignedResources {
    AssignedResources { resources, ..AssignedResources::default() }
}

fn slots(state: &State, key: RequestKey) -> Result<u64, Barrier<'_>> {
    let view = view::of(state, key);
    fit::space_for(state, &view, AGENT).map(|space| space.slots(&view.shape.resources))
}

#[test]
fn a_request_fits_what_is_free_on_an_agent_that_suits_it() {
    let mut state = cluster(0);
    run(&mut state, "a", allocation(cpus(12)), false);
    let [small, large, picky] = [4, 9, 1].map(|count| ask(&mut state, "a", cpus(count)));
    state.requests[picky].shape.constraints.push("rack==b".parse().unwrap());
    assert_eq!(slots(&state, small), Ok(2));
    assert_eq!(slots(&state, large), Err(Barrier::Busy));
    assert!(matches!(slots(&state, picky), Err(Barrier::Constraint(_))));
}

#[test]
fn idle_gpus_keep_a_tenth_of_the_cluster_from_all_but_gpu_and_preemptible_work() {
    let mut state = cluster(2);
    let [most, all, borrower] = [18, 20, 20].map(|count| ask(&mut state, "a", cpus(count)));
    state.requests[borrower].shape.preemptible = true;
    let with_gpu = ask(&mut state, "a", cpus(20).with_gpus(Milli::ONE));
    assert_eq!(slots(&state, all), Err(Barrier::Headroom(cpus(2))));
    assert_eq!([most, borrower, with_gpu].map(|key| slots(&state, key)), [Ok(1), Ok(1), Ok(1)]);
}

#[test]
fn a_fraction_keeps_off_another_users_gpu_until_nothing_else_fits() {
    let mut state = cluster(1);
    let half = cpus(1).with_gpus(Milli(500));
    let mut devices = Devices::default();
    devices[DeviceKind::Gpu] = [(0, Milli(500))].into_iter().collect();
    let bobs =
        AssignedResources { devices, sharer: "bob".parse().ok(), ..allocation(half.clone()) };
    run(&mut state, "b", bobs, false);
    let key = ask(&mut state, "a", half);
    state.requests[key].shape.owner = "ann".parse().ok();
    assert_eq!(slots(&state, key), Err(Barrier::Busy));
    state.requests[key].orders.spilled = true;
    assert_eq!(slots(&state, key), Ok(1));
}

#[test]
fn the_lower_weighted_share_goes_first_and_of_equal_shares_the_older() {
    let mut state = cluster(0);
    let [older, newer] = ["a", "b"].map(|role| ask(&mut state, role, cpus(1)));
    assert!(order::compare(&state, older, newer).is_lt());
    run(&mut state, "a", allocation(cpus(4)), false);
    run(&mut state, "b", allocation(cpus(2)), false);
    assert!(order::compare(&state, newer, older).is_lt());
    set_role(&mut state, "a", |role| role.weight = Some(Milli::whole(3)));
    assert!(order::compare(&state, older, newer).is_lt());
}

#[test]
fn a_hold_binds_those_behind_it_unless_they_end_before_it_is_ready() {
    let mut state = cluster(0);
    run(&mut state, "a", allocation(cpus(10)), false);
    let [holder, behind, brief] = [20, 1, 1].map(|count| ask(&mut state, "a", cpus(count)));
    state.requests[brief].shape.time_limit = Some(Seconds::new(60));
    let hold = Hold {
        request: holder,
        slots: 1,
        ready_by: Some(Time(60_000)),
        freed_at: Time(0),
        reclaiming: false,
    };
    state.fleet.notes(AGENT).hold = Some(hold);
    assert_eq!([behind, brief].map(|key| slots(&state, key)), [Err(Barrier::Held), Ok(10)]);
}

#[test]
fn a_limit_and_others_guarantees_bound_what_a_role_may_take() {
    let mut state = cluster(0);
    set_role(&mut state, "lab", |role| role.limit = "cpus=8".parse().unwrap());
    set_role(&mut state, "ops", |role| role.guarantee = "cpus=6".parse().unwrap());
    run(&mut state, "lab/a", allocation(cpus(5)), false);
    let allowed = ["lab/b", "guest", "ops"].map(|role| {
        let key = ask(&mut state, role, cpus(1));
        waiters::within_quota(&state, &view::of(&state, key), &cpus(20)).cpus
    });
    assert_eq!(allowed, [3, 9, 15].map(Milli::whole));
}

#[test]
fn the_fewest_and_youngest_preemptible_tasks_make_way_for_ordinary_work_or_a_guarantee() {
    let mut state = cluster(0);
    set_role(&mut state, "ops", |role| role.guarantee = "cpus=8".parse().unwrap());
    let tasks =
        [true, true, true, false].map(|lent| run(&mut state, "guest", allocation(cpus(5)), lent));
    let mut victims = |role, preemptible| -> Vec<LaunchId> {
        let key = ask(&mut state, role, cpus(8));
        state.requests[key].shape.preemptible = preemptible;
        let plan = preemption::plan_evictions(&state, key, 1, std::iter::empty);
        plan.evictions.into_iter().flat_map(|it| it.victims).map(|(launch, _)| launch).collect()
    };
    assert_eq!(victims("ops", true), [tasks[2], tasks[1]]);
    assert_eq!(victims("other", false), [tasks[2], tasks[1]]);
    assert_eq!(victims("other", true), []);
}

#[test]
fn one_large_old_task_makes_way_rather_than_several_young_ones() {
    let mut state = cluster(0);
    let tasks = [8, 4, 4, 4].map(|count| run(&mut state, "guest", allocation(cpus(count)), true));
    let key = ask(&mut state, "a", cpus(8));
    let plan = preemption::plan_evictions(&state, key, 1, std::iter::empty);
    assert_eq!(plan.evictions[0].victims.iter().map(|it| it.0).collect::<Vec<_>>(), [tasks[0]]);
}

#[test]
fn past_use_counts_in_every_role_above_it() {
    let mut state = cluster(0);
    let [older, newer] = ["lab/a", "ops"].map(|role| ask(&mut state, role, cpus(1)));
    run(&mut state, "ops", allocation(cpus(4)), false);
    let mut order_with = |cpu_secs: u64| {
        let used = ResourceSeconds([cpu_secs * 1000, cpu_secs, 0, 0]);
        let rows = vec![("lab/b".parse().unwrap(), "bob".parse().unwrap(), used)];
        let past = PastUse { horizon: Seconds::new(10), rows, ..PastUse::default() };
        state.accounts.shares.set_past(past.into());
        state.accounts.shares.rerank_changed();
        order::compare(&state, older, newer)
    };
    assert!(order_with(39).is_lt() && order_with(41).is_gt());
}

#[test]
fn a_task_that_has_left_its_gpus_idle_for_its_roles_timeout_makes_way_only_if_that_helps() {
    let mut state = cluster(2);
    set_role(&mut state, "lab", |role| role.idle_gpu_timeout_secs = Some(Seconds::new(60)));
    let one_gpu = cpus(1).with_gpus(Milli::ONE);
    let tasks = [("lab/a", 0), ("other", 1)].map(|(role, gpu)| {
        let mut devices = Devices::default();
        devices[DeviceKind::Gpu] = [(gpu, Milli::ONE)].into_iter().collect();
        run(&mut state, role, AssignedResources { devices, ..allocation(one_gpu.clone()) }, false)
    });
    state.fleet.note_yielding(AGENT);
    let mut victims = |idle_secs, age: u64, gpus| -> Vec<LaunchId> {
        let agent = state.fleet.notes(AGENT);
        agent.gpu_readings = vec![GpuUse { idle_secs, ..GpuUse::default() }; 2];
        agent.heard = Time(age * 1000);
        let key = ask(&mut state, "b", cpus(1).with_gpus(Milli::whole(gpus)));
        let plan = preemption::plan_evictions(&state, key, 1, std::iter::empty);
        plan.evictions.into_iter().flat_map(|it| it.victims).map(|(launch, _)| launch).collect()
    };
    assert_eq!(victims(60, 60, 1), [tasks[0]]);
    assert_eq!([victims(59, 60, 1), victims(60, 59, 1), victims(60, 60, 2)], [[]; 3]);
}

//! Which tasks may be ended for a request, how much harm that does, and what they are told.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{LaunchId, Time};
use bus_schema::{Milli, Resources, RoleName, Seconds};

use crate::core::policy::view::RequestView;
use crate::core::policy::{headroom, quota};
use crate::core::state::State;
use crate::core::state::agent::{Agent, TrackedAllocation};
use crate::core::state::keys::AgentKey;

/// By role, what its tasks hold that are being evicted or are about to be.
pub type Leaving = BTreeMap<RoleName, Resources>;

#[derive(Clone, Copy)]
pub enum Loan<'a> {
    /// Its GPUs have been idle for so long, which is longer than its role allows.
    UnusedGpus(Seconds),
    Headroom,
    Guarantee(&'a RoleName),
    Hold,
    /// It is preemptible, and the request is not.
    Idle,
    /// The same, although it is within its own role's guarantee.
    IdleGuarantee,
    /// It is an ordinary job, and the request is urgent.
    Urgency,
    /// It is ending already.
    Returning,
}

impl Loan<'_> {
    /// Any number of victims of one degree are better than one of the next.
    pub fn degree(self) -> usize {
        match self {
            Self::Returning => 0,
            Self::UnusedGpus(_) | Self::Headroom | Self::Guarantee(_) | Self::Hold | Self::Idle => {
                1
            }
            Self::IdleGuarantee => 2,
            Self::Urgency => 3,
        }
    }
}

/// How many tasks end, with all members of their gangs, from the highest degree down. Then the start of
/// the oldest. Lower is better.
pub type Harm = ([u32; 3], Reverse<Time>);
pub type Victim<'a> = (LaunchId, &'a TrackedAllocation, Loan<'a>);

pub fn harm(victims: &[Victim<'_>]) -> Harm {
    let (mut counts, mut oldest) = ([0; 3], Time(u64::MAX));
    for (_, tracked, loan) in victims {
        if let Some(count) = counts.get_mut(3 - loan.degree()) {
            *count += tracked.gang.unwrap_or(1);
            oldest = oldest.min(tracked.started);
        }
    }
    (counts, Reverse(oldest))
}

pub fn note_leaving(state: &State, leaving: &mut Leaving, tracked: &TrackedAllocation) {
    let role = state.accounts[tracked.tenant].role.clone();
    *leaving.entry(role).or_default() += &tracked.assigned.resources;
}

/// For how long its GPUs have been idle, if that is longer than its role allows. A member of a gang is
/// spared, since the others may be working.
pub fn overstay(state: &State, agent: &Agent, tracked: &TrackedAllocation) -> Option<Seconds> {
    let idle_secs = |(gpu, _)| agent.gpu_readings.get::<usize>(gpu).map_or(0, |it| it.idle_secs);
    let idle = tracked.assigned.gpus().map(idle_secs).min().filter(|&secs| secs > 0)?;
    // The reading may be of an earlier holder.
    let idle = Seconds::new(idle.into()).min(agent.heard.since(tracked.started));
    let timeout = state.accounts.table.idle_gpu_timeout(&state.accounts[tracked.tenant].role)?;
    (idle >= timeout && tracked.gang.is_none_or(|members| members == 1)).then_some(idle)
}

pub fn has_idle_holder(state: &State, key: AgentKey) -> bool {
    let agent = &state.fleet[key];
    agent.gpu_readings.iter().any(|gpu| gpu.idle_secs > 0)
        && agent.launches.values().any(|tracked| overstay(state, agent, tracked).is_some())
}

/// What this task has borrowed that the request may ask back.
pub fn loan<'a>(
    state: &'a State,
    view: &RequestView<'_>,
    agent: &Agent,
    tracked: &TrackedAllocation,
    leaving: &[&Leaving],
) -> Option<Loan<'a>> {
    let shape = view.shape;
    let quotas = &state.accounts.quotas;
    let task = &tracked.assigned.resources;
    let tenant = &state.accounts[tracked.tenant];
    let is_covered = || quota::is_covered(quotas, tenant.account, task, &shape.role, leaving);
    if tracked.evicted.is_some()
        && (tracked.preemptible || tracked.was_idle || shape.preempts_after.is_some())
    {
        return Some(Loan::Returning);
    }
    if let Some(idle) = overstay(state, agent, tracked).filter(|_| tracked.evicted.is_none()) {
        return Some(Loan::UnusedGpus(idle));
    }
    if !tracked.preemptible {
        let has_had_its_time = state.now >= tracked.started + shape.preempts_after?;
        // Other frameworks need not expect that a task which is not preemptible ends so.
        let may_end = tenant.framework.is_batch() && !tracked.urgent && has_had_its_time;
        return (may_end && !shape.preemptible && !is_covered()).then_some(Loan::Urgency);
    }
    if !shape.preemptible {
        return Some(if is_covered() { Loan::IdleGuarantee } else { Loan::Idle });
    }
    if tracked.backfilled
        && agent.hold.as_ref().is_some_and(|hold| Some(hold.request) == view.request)
    {
        return Some(Loan::Hold);
    }
    if shape.resources.gpus > Milli::ZERO && task.gpus == Milli::ZERO {
        let kept = headroom::now(agent, agent.idle_gpu_count(), &state.accounts.cluster);
        if !kept.fits_in(&agent.machine.total.minus(&agent.used)) {
            return Some(Loan::Headroom);
        }
    }
    // It would be borrowing the headroom of the GPUs that it freed, and the two would evict each other for ever.
    if shape.resources.gpus == Milli::ZERO && task.gpus > Milli::ZERO {
        return None;
    }
    // A guarantee that cannot cover a whole gang is no ground for clearing room for a part of it.
    let needed =
        shape.gang.map_or(1, |size| if view.orders.take > 0 { view.orders.take } else { size });
    let (owner, _) = quota::guaranteed_slots(quotas, view.account, view.least_task)
        .filter(|&(_, slots)| slots >= needed.into())?;
    (!tenant.role.is_within(owner) && !is_covered()).then_some(Loan::Guarantee(owner))
}

/// What a victim is told, unless it has been.
pub fn told(
    state: &State,
    view: &RequestView<'_>,
    (id, _, loan): Victim<'_>,
) -> Option<(LaunchId, String)> {
    let why = match loan {
        Loan::UnusedGpus(idle) => {
            format!("its GPUs had been idle for {idle}, which is more than its role allows")
        }
        Loan::Headroom => "it had borrowed resources that are kept for GPU tasks".into(),
        Loan::Guarantee(role) => format!("it had borrowed part of the guarantee of role {role}"),
        Loan::Hold => "it had borrowed resources that were held for a bigger request".into(),
        Loan::Idle | Loan::IdleGuarantee => "preemptible work gives way to other work".into(),
        Loan::Urgency => "that is urgent".to_owned(),
        Loan::Returning => return None,
    };
    let tenant = &state.accounts[state.requests[view.request?].tenant];
    let whom = match tenant.framework.is_batch() {
        true => format!("a job of {}", tenant.user),
        false => format!("framework {}", tenant.framework),
    };
    let (role, needs) = (&tenant.role, view.shape.needs(1));
    let what = if matches!(loan, Loan::UnusedGpus(_)) { "ended" } else { "preempted" };
    Some((id, format!("{what} for {whom} in role {role}, which needs {needs}: {why}")))
}

/// Those that are ending anyway, then the preemptible, each from the youngest.
pub fn by_least_harm(&(id, tracked): &(LaunchId, &TrackedAllocation)) -> impl Ord + use<> {
    (tracked.evicted.is_none(), !tracked.preemptible, Reverse((tracked.started, id)))
}

/// The agents that may have a task which would make way for the request. Unless it `asks_loans_back`, only
/// the few with a task that would make way for anyone.
pub fn lenders<'a>(
    state: &'a State,
    view: &RequestView<'_>,
    asks_loans_back: bool,
) -> impl Iterator<Item = AgentKey> + use<'a> {
    let lenders: &BTreeSet<AgentKey> =
        if asks_loans_back { &state.fleet.lenders } else { &state.fleet.yielding };
    let others = view.shape.preempts_after.map(|_| state.fleet.iter().map(|(key, _)| key));
    lenders.iter().copied().chain(others.into_iter().flatten().filter(|key| !lenders.contains(key)))
}

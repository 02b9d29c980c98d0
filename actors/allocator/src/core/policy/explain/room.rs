//! Why one agent does or does not have room for a request.

use std::collections::BTreeSet;

use bus_schema::internal::{ImageSupport, Shape};
use bus_schema::v1::Cause;
use bus_schema::{Constraint, Kind};

use crate::core::policy::explain::line;
use crate::core::policy::fit::{Barrier, suits};
use crate::core::policy::space::Space;
use crate::core::policy::view::RequestView;
use crate::core::policy::{fit, holds};
use crate::core::state::State;
use crate::core::state::agent::Agent;
use crate::core::state::keys::AgentKey;

pub const HAS: (&str, &str) = ("has", "have");
const IS: (&str, &str) = ("is", "are");

/// What one agent adds to an explanation.
pub struct AgentFinding {
    pub cause: Cause,
    pub predicate: (String, String),
    pub example: Option<(u64, String)>,
}

impl AgentFinding {
    pub fn new(cause: Cause, (one, many): (&str, &str), rest: impl std::fmt::Display) -> Self {
        Self {
            cause,
            predicate: (format!("{one} {rest}"), format!("{many} {rest}")),
            example: None,
        }
    }

    fn such_as(self, closeness: u64, example: String) -> Self {
        Self { example: Some((closeness, example)), ..self }
    }
}

fn too_little(kind: Kind<'_>) -> String {
    format!("too {} {kind}", if matches!(kind, Kind::Mem | Kind::Disk) { "little" } else { "few" })
}

/// The verdict on an agent where this space would be enough but for GPUs that are out of service.
fn judge_faults(shape: &Shape, agent: &Agent, space: Space) -> Option<AgentFinding> {
    let mut faulty =
        agent.machine.gpus.iter().filter_map(|it| Some((&it.uuid, it.fault.as_ref()?)));
    let (uuid, fault) = faulty.next()?;
    let more = match faulty.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    let verdict = AgentFinding::new(Cause::GpuFault, HAS, "GPUs out of service");
    (space.mended(agent, shape).slots(&shape.resources) > 0)
        .then(|| verdict.such_as(0, format!("{} has {uuid} ({fault}){more}", agent.name)))
}

pub fn judge(state: &State, view: &RequestView<'_>, key: AgentKey) -> AgentFinding {
    let (agent, shape) = (&state.fleet[key], &view.shape.resources);
    let name = &agent.name;
    let whole = Space::whole(agent, view.shape);
    if suits(agent, view.shape).is_ok() && whole.slots(shape) == 0 {
        if let Some(verdict) = judge_faults(view.shape, agent, whole.clone()) {
            return verdict;
        }
        return match whole.mended(agent, view.shape).shortage(shape) {
            (Kind::Gpus, 0) if agent.has_gpus() => {
                AgentFinding::new(Cause::NeverFits, HAS, "no GPU of that size or kind")
                    .such_as(0, format!("{name} has {}", describe_gpus(agent)))
            }
            (kind, 0) => AgentFinding::new(Cause::NeverFits, HAS, format!("no {kind}")),
            (kind, has) => {
                AgentFinding::new(Cause::NeverFits, HAS, format!("{} in all", too_little(kind)))
                    .such_as(has, format!("{name} has {}", kind.number(has)))
            }
        };
    }
    match fit::space_for(state, view, key) {
        Ok(space) => AgentFinding::new(Cause::Fits, HAS, "room for it now")
            .such_as(space.slots(shape), format!("{name} has {} for it", space.resources)),
        Err(Barrier::Reserved) => {
            let role = agent.machine.reserved_for.as_ref().map_or("", |role| role.as_str());
            AgentFinding::new(Cause::Reservation, IS, format!("reserved for role {role}"))
                .such_as(0, name.to_string())
        }
        Err(Barrier::Unplaced(attribute)) => {
            AgentFinding::new(Cause::Constraint, HAS, format!("no attribute {attribute}"))
                .such_as(0, name.to_string())
        }
        Err(Barrier::Elsewhere) => {
            let (attribute, value) =
                (view.shape.within().unwrap_or_default(), view.places.join(", "));
            AgentFinding::new(
                Cause::Busy,
                IS,
                format!("outside {attribute} {value}, where it expects room first"),
            )
        }
        Err(Barrier::Quota) => {
            let rest = "room only on GPUs of which it would hold more than its role's quotas leave";
            AgentFinding::new(Cause::Limit, HAS, rest).such_as(0, name.to_string())
        }
        Err(Barrier::Constraint(rule)) if rule.key() == Constraint::AGENT => {
            AgentFinding::new(Cause::Avoided, IS, "in the want's `avoid`")
                .such_as(0, name.to_string())
        }
        Err(Barrier::Constraint(rule))
            if *rule == Constraint::agent_runs_images()
                && let ImageSupport::Unable(why) = &agent.machine.images =>
        {
            AgentFinding::new(Cause::NoImages, ("cannot", "cannot"), "run images")
                .such_as(0, format!("{name} ({why})"))
        }
        Err(Barrier::Constraint(rule)) => AgentFinding::new(
            Cause::Constraint,
            ("does", "do"),
            format!("not meet the constraint {rule}"),
        ),
        Err(barrier @ (Barrier::Unavailable | Barrier::Closing)) if agent.is_heard() => {
            let why = agent.reasons_to_drain().collect::<Vec<_>>().join("; ");
            let how = match barrier == Barrier::Closing {
                true => "kept for tasks whose time limit ends before a planned drain",
                false => "draining",
            };
            AgentFinding::new(Cause::Draining, IS, how).such_as(0, format!("{name} ({why})"))
        }
        Err(Barrier::Unavailable | Barrier::Closing) => {
            AgentFinding::new(Cause::Unreachable, IS, "unreachable")
                .such_as(0, format!("{name} has been silent for {}", state.now.since(agent.heard)))
        }
        Err(Barrier::Filtered) => {
            let filter =
                view.framework.and_then(|framework| state.frameworks[framework].filters.get(&key));
            let left = filter.map(|filter| filter.until.since(state.now)).unwrap_or_default();
            AgentFinding::new(
                Cause::Filtered,
                IS,
                "filtered by the framework's own declines, until it revives",
            )
            .such_as(0, format!("{name} for {left} more"))
        }
        Err(Barrier::Headroom(kept)) => AgentFinding::new(
            Cause::Headroom,
            HAS,
            "room only in the headroom kept for GPU tasks, which preemptible work may borrow",
        )
        .such_as(
            0,
            format!(
                "{name} keeps {kept} for {}",
                Kind::Gpus.describe(agent.idle_gpu_count() * 1000)
            ),
        ),
        Err(Barrier::Held) => {
            AgentFinding::new(Cause::Hold, IS, "held for a request that is ahead or level")
                .such_as(0, describe_hold(state, agent))
        }
        Err(Barrier::Busy) => judge_busy(state, view, agent),
    }
}

fn judge_busy(state: &State, view: &RequestView<'_>, agent: &Agent) -> AgentFinding {
    let name = &agent.name;
    let shape = &view.shape.resources;
    let mut space = Space::free(agent, view.shape);
    agent
        .offers
        .keys()
        .for_each(|&offer| space.add(agent, view.shape, &state.offers[offer].assigned));
    if let Some(&oldest) = agent.offers.keys().next().filter(|_| space.slots(shape) > 0) {
        let offer = &state.offers[oldest];
        let framework = &state.frameworks[offer.framework].id;
        let age = state.now.since(offer.made);
        return AgentFinding::new(
            Cause::OpenOffer,
            HAS,
            "room only in offers that are not yet answered",
        )
        .such_as(
            0,
            format!("{framework} has had {} on {name} for {age}", offer.assigned.resources),
        );
    }
    let (kind, free) = space.shortage(shape);
    if let Some(verdict) = judge_faults(view.shape, agent, space).filter(|_| kind == Kind::Gpus) {
        return verdict;
    }
    if kind == Kind::Gpus && view.shape.is_sized_by_gpu {
        return AgentFinding::new(
            Cause::Busy,
            HAS,
            "too little free on any GPU of that size or kind",
        )
        .such_as(free, name.to_string());
    }
    AgentFinding::new(Cause::Busy, HAS, format!("{} free", too_little(kind))).such_as(
        free,
        format!(
            "{name} has {} of {}",
            kind.number(free),
            kind.number(agent.machine.total.get(kind))
        ),
    )
}

/// Each kind once.
fn describe_gpus(agent: &Agent) -> String {
    let kinds = agent.machine.gpus.iter().map(|gpu| {
        let size = gpu.mem_mib.map_or("no memory of their own".into(), |mib| format!("{mib} MiB"));
        match gpu.profile() {
            Some(profile) => format!("MIG slices {profile} with {size}"),
            None => format!("GPUs with {size}"),
        }
    });
    Vec::from_iter(BTreeSet::from_iter(kinds)).join(" and ")
}

fn describe_hold(state: &State, agent: &Agent) -> String {
    let Some(hold) = &agent.hold else { return agent.name.to_string() };
    let held = state.requests[hold.request].shape.needs(hold.slots.into());
    let backfill = match holds::backfill_until(state, hold).filter(|&ready| ready > state.now) {
        _ if hold.reclaiming => String::new(),
        Some(ready) => format!(
            " (work that is preemptible or ends within {} may go first)",
            ready.since(state.now)
        ),
        None => " (preemptible work may go first)".to_owned(),
    };
    format!(
        "{} keeps {held} for {}{backfill}",
        agent.name,
        line::describe_request(state, hold.request)
    )
}

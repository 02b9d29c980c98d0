//! Watches what machines really run and what frameworks are really told, and keeps its own plain sums.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{Allocation, LaunchId, Machine, RoleTable};
use bus_schema::v1::{Event, Offer, Reason, Want};
use bus_schema::{AgentName, FrameworkId, Resources, TaskId};

/// Amounts by name. Each GPU and each port has a name of its own, so one check covers them all.
type Amounts = BTreeMap<String, i128>;

fn amounts(resources: &Resources) -> Amounts {
    let built_in = [
        ("cpus", resources.cpus.0),
        ("mem", resources.mem_mib),
        ("gpus", resources.gpus.0),
        ("disk", resources.disk_mib),
    ];
    let custom = resources.custom.iter().map(|(name, amount)| (format!("custom {name}"), amount.0));
    built_in
        .into_iter()
        .map(|(name, amount)| (name.to_owned(), amount))
        .chain(custom)
        .map(|(name, amount)| (name, amount.into()))
        .collect()
}

fn add(sum: &mut Amounts, part: &Amounts, sign: i128) {
    part.iter().for_each(|(name, amount)| *sum.entry(name.clone()).or_default() += sign * amount);
}

/// A task or an offer.
struct Claim {
    agent: AgentName,
    role: String,
    preemptible: bool,
    amounts: Amounts,
}

#[derive(Default)]
pub struct Checker {
    /// Every broken invariant so far.
    pub violations: Vec<String>,
    /// What each agent has that is in no task and no open offer.
    spare: BTreeMap<AgentName, Amounts>,
    total: Amounts,
    /// By role: all that it holds, and the part that cannot be preempted.
    held: BTreeMap<String, (Amounts, Amounts)>,
    roles: RoleTable,
    offers: BTreeMap<String, Claim>,
    tasks: BTreeMap<LaunchId, Claim>,
    started: BTreeSet<LaunchId>,
    preemptible_tasks: BTreeSet<(FrameworkId, TaskId)>,
    versions: BTreeMap<(FrameworkId, TaskId), u64>,
}

pub(crate) fn is_within(role: &str, ancestor: &str) -> bool {
    role == ancestor || role.starts_with(&format!("{ancestor}/"))
}

impl Checker {
    pub(crate) fn add_machine(&mut self, name: &AgentName, machine: &Machine) {
        let mut has = amounts(&machine.total);
        add(&mut self.total, &has, 1);
        has.extend(machine.gpus.iter().map(|gpu| (format!("gpu {}", gpu.uuid), 1000)));
        self.spare.insert(name.clone(), has);
    }

    pub(crate) fn set_roles(&mut self, roles: &RoleTable) {
        self.roles = roles.clone();
    }

    fn count(&mut self, claim: &Claim, sign: i128) {
        let (all, firm) = self.held.entry(claim.role.clone()).or_default();
        add(all, &claim.amounts, sign);
        add(firm, &claim.amounts, if claim.preemptible { 0 } else { sign });
        let spare = self.spare.entry(claim.agent.clone()).or_default();
        for (name, amount) in &claim.amounts {
            let left = spare.entry(name.clone()).or_insert(i128::from(name.starts_with("port ")));
            *left -= sign * amount;
            if *left < 0 && sign > 0 {
                self.violations
                    .push(format!("agent {} is over-committed: {name} by {}", claim.agent, -*left));
            }
        }
    }

    fn held_within(&self, ancestor: &str, name: &str, firm_only: bool) -> i128 {
        let within =
            self.held.iter().filter(|(role, _)| ancestor.is_empty() || is_within(role, ancestor));
        within
            .map(|(_, (all, firm))| if firm_only { firm } else { all }.get(name).unwrap_or(&0))
            .sum()
    }

    /// What a role's limit or guarantee names, and how much.
    fn named(spec: &bus_schema::ResourceSpec) -> Vec<(&'static str, i128)> {
        let kinds = [
            ("cpus", spec.cpus.map(|n| n.0)),
            ("mem", spec.mem_mib),
            ("gpus", spec.gpus.map(|n| n.0)),
            ("disk", spec.disk_mib),
        ];
        kinds.into_iter().filter_map(|(name, amount)| Some((name, amount?.into()))).collect()
    }

    /// Whether a limit above `role` would be passed if it held `more` besides what it does.
    pub fn passes_limit(&self, role: &str, more: &Resources, asked: &Resources) -> bool {
        let (more, asked) = (amounts(more), amounts(asked));
        let above =
            self.roles.roles.iter().filter(|(limited, _)| is_within(role, limited.as_str()));
        above.into_iter().any(|(limited, settings)| {
            let over = |(name, limit): (&str, i128)| {
                asked[name] > 0
                    && self.held_within(limited.as_str(), name, false) + more[name] > limit
            };
            Self::named(&settings.limit).into_iter().any(over)
        })
    }

    /// Whether work that cannot be preempted is in another's unused guarantee. It knows only
    /// guarantees of top-level roles, and says no for a role that has any of its own.
    pub fn invades_guarantee(&self, role: &str, more: &Resources, asked: &Resources) -> bool {
        let (more, asked) = (amounts(more), amounts(asked));
        let mut owed = Amounts::new();
        for (owner, settings) in
            self.roles.roles.iter().filter(|(_, settings)| !settings.guarantee.is_empty())
        {
            if is_within(role, owner.as_str()) {
                return false;
            }
            for (name, promised) in Self::named(&settings.guarantee)
                .into_iter()
                .filter(|_| !owner.as_str().contains('/'))
            {
                *owed.entry(name.to_owned()).or_default() +=
                    (promised - self.held_within(owner.as_str(), name, true)).max(0);
            }
        }
        owed.iter().any(|(name, &owed)| {
            asked[name] > 0
                && owed > 0
                && self.held_within("", name, true) + more[name] + owed
                    > self.total.get(name).copied().unwrap_or(0)
        })
    }

    /// The agents on which one task of this shape would fit what is in no task and no offer.
    pub fn agents_with_room(&self, shape: &Resources) -> Vec<&AgentName> {
        let fits = |spare: &Amounts| {
            let gpus =
                || spare.iter().filter(|(name, _)| name.starts_with("gpu ")).map(|(_, &free)| free);
            let asked = i128::from(shape.gpus.0);
            let on_devices = match asked {
                0 => true,
                1..1000 => gpus().any(|free| free >= asked),
                _ => gpus().filter(|&free| free == 1000).count() as i128 * 1000 >= asked,
            };
            on_devices
                && amounts(shape)
                    .iter()
                    .all(|(name, amount)| spare.get(name).unwrap_or(&0) >= amount)
        };
        self.spare.iter().filter(|(_, spare)| fits(spare)).map(|(name, _)| name).collect()
    }

    fn on_offer(&mut self, offer: &Offer) {
        let mut claimed = amounts(&offer.resources);
        // An offer that was cut down on its way lists more GPUs than its sum, and holds them all.
        claimed.extend(
            offer.gpu_devices.iter().map(|gpu| (format!("gpu {}", gpu.uuid), gpu.free.0.into())),
        );
        let role = offer.role.to_string();
        if self.passes_limit(&role, &offer.resources, &offer.resources) {
            self.violations.push(format!("offer {} takes role {role} past a limit", offer.id));
        }
        if !offer.preemptible && self.invades_guarantee(&role, &offer.resources, &offer.resources) {
            self.violations
                .push(format!("offer {} takes role {role} into another's guarantee", offer.id));
        }
        let claim = Claim {
            agent: offer.agent.clone(),
            role,
            preemptible: offer.preemptible,
            amounts: claimed,
        };
        self.count(&claim, 1);
        self.offers.insert(offer.id.clone(), claim);
    }

    pub(crate) fn close_offer(&mut self, id: &str) {
        if let Some(claim) = self.offers.remove(id) {
            self.count(&claim, -1);
        }
    }

    pub(crate) fn on_event<'a>(
        &mut self,
        framework: &FrameworkId,
        event: &Event,
        wants: impl Iterator<Item = &'a Want>,
    ) {
        match event {
            Event::Offers(offers) => {
                offers.iter().for_each(|offer| self.on_offer(offer));
                for want in wants.filter(|want| want.gang) {
                    let slots: u32 = offers
                        .iter()
                        .filter(|offer| offer.want.as_ref() == Some(&want.id))
                        .filter_map(|offer| offer.slots)
                        .sum();
                    if slots > 0 && Some(slots) != want.count {
                        self.violations.push(format!(
                            "gang {} of {framework} was offered in part: {slots} slots",
                            want.id
                        ));
                    }
                }
            }
            Event::Rescind(rescind) => rescind.offers.iter().for_each(|id| self.close_offer(id)),
            Event::Updates(updates) => {
                for update in updates {
                    let task = (framework.clone(), update.task.clone());
                    if update.reason == Some(Reason::Reclaimed)
                        && !self.preemptible_tasks.contains(&task)
                        && !(framework.is_batch()
                            && self.roles.roles.values().any(|it| it.may_preempt == Some(true)))
                    {
                        self.violations.push(format!(
                            "task {} of {framework} was preempted and is not preemptible",
                            update.task
                        ));
                    }
                    // With no faults, an agent refuses a launch only if its allocator has miscounted.
                    if update.reason == Some(Reason::NeverStarted)
                        && update.state.as_str() == "lost"
                    {
                        self.violations.push(format!(
                            "task {} of {framework} never started: {}",
                            update.task, update.message
                        ));
                    }
                    if self.versions.insert(task, update.version) > Some(update.version) {
                        self.violations.push(format!(
                            "the updates of task {} of {framework} are out of order",
                            update.task
                        ));
                    }
                }
            }
            _ => {}
        }
    }

    pub(crate) fn on_start(&mut self, agent: &AgentName, allocation: &Allocation) {
        if !self.started.insert(allocation.launch) {
            self.violations.push(format!("launch {} started twice", allocation.launch));
        }
        if allocation.gpus.len() as u64 != allocation.resources.gpus.0.div_ceil(1000) {
            self.violations
                .push(format!("launch {} has the wrong number of GPUs", allocation.launch));
        }
        if allocation.preemptible {
            self.preemptible_tasks.insert((allocation.framework.clone(), allocation.task.clone()));
        }
        let mut claimed = amounts(&allocation.resources);
        claimed.extend(
            allocation
                .gpus
                .iter()
                .map(|uuid| (format!("gpu {uuid}"), allocation.resources.gpus.0.min(1000).into())),
        );
        claimed.extend(allocation.ports.iter().map(|port| (format!("port {port}"), 1)));
        let claim = Claim {
            agent: agent.clone(),
            role: allocation.role.to_string(),
            preemptible: allocation.preemptible,
            amounts: claimed,
        };
        self.count(&claim, 1);
        self.tasks.insert(allocation.launch, claim);
    }

    pub(crate) fn on_end(&mut self, launch: LaunchId) {
        if let Some(claim) = self.tasks.remove(&launch) {
            self.count(&claim, -1);
        }
    }
}

//! Joins what a proxy and every shard know into one explanation.

mod chief;
mod start;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bus_schema::internal::{
    AgentGroup, Inquiry, ShardAnswer, ShardExplanation, ShardId, ShardQuery,
};
use bus_schema::v1::{Cause, Explanation, Finding, Standing};
use bus_schema::{FrameworkId, Milli};

const EXAMPLES: usize = 3;

/// An explanation that still lacks the shards' part.
#[derive(Debug)]
pub struct ExplainQuery {
    framework: Option<FrameworkId>,
    open: Vec<(Inquiry, Standing)>,
    so_far: Explanation,
}

fn blank_standing(inquiry: &Inquiry) -> Standing {
    match inquiry {
        Inquiry::Classic { role, .. } => Standing::new(format!("whatever is free, in role {role}")),
        Inquiry::Want { id, shape } => {
            let needs = shape.needs(1);
            let within = shape.within().map(|it| format!(" within one {it}")).unwrap_or_default();
            let mut standing = Standing::new(match shape.gang {
                Some(size) if shape.spread => {
                    format!("a gang of {size}{within}, each on an agent of its own with {needs}")
                }
                Some(size) => format!("a gang of {size}{within}, each with {needs}"),
                None => format!("{needs} on one agent"),
            });
            standing.want = Some(id.clone());
            let gpus = if shape.is_sized_by_gpu { Milli::ZERO } else { shape.resources.gpus };
            standing.resources = Some(shape.resources.clone().with_gpus(gpus));
            (standing.gpu_mem_mib, standing.mig) = (shape.gpu_mem_mib, shape.mig.clone());
            standing
        }
    }
}

impl ExplainQuery {
    pub(crate) fn new(framework: Option<FrameworkId>) -> Self {
        Self { framework, open: Vec::new(), so_far: Explanation::new() }
    }

    pub(crate) fn note(&mut self, finding: Finding) {
        self.so_far.causes.push(finding);
    }

    pub(crate) fn ask(&mut self, inquiry: Inquiry, known: Vec<Finding>) {
        let mut standing = blank_standing(&inquiry);
        standing.causes = known;
        self.open.push((inquiry, standing));
    }

    /// For a request about which the shards have nothing to add.
    pub(crate) fn settle(&mut self, inquiry: &Inquiry, finding: Finding) {
        let mut standing = blank_standing(inquiry);
        standing.chief = Some(finding.clone());
        standing.causes.push(finding);
        self.so_far.wants.push(standing);
    }

    /// What to ask every shard.
    pub fn query(&self) -> ShardQuery {
        let inquiries = self.open.iter().map(|(inquiry, _)| inquiry.clone()).collect();
        ShardQuery::Explain { framework: self.framework.clone(), inquiries }
    }

    /// Takes each shard's answer, in the order of the shards, or why there is none.
    pub fn conclude(mut self, answers: Vec<Result<ShardAnswer, String>>) -> Explanation {
        let (mut heard, mut silent) = (Vec::new(), Vec::new());
        for (shard, answer) in ShardId::all(u16::MAX).zip(answers) {
            match answer {
                Ok(ShardAnswer::Explanations(explanations)) => heard.push(explanations.into_iter()),
                Ok(_) => silent.push(format!("shard {shard} gave the wrong kind of answer")),
                Err(cause) => silent.push(cause),
            }
        }
        let standings = self.open.into_iter().map(|(inquiry, mut standing)| {
            let explanations = heard.iter_mut().filter_map(Iterator::next).collect();
            merge(&inquiry, &mut standing, explanations, &silent);
            standing
        });
        self.so_far.wants.splice(..0, standings);
        self.so_far
    }
}

fn merge(
    inquiry: &Inquiry,
    standing: &mut Standing,
    explanations: Vec<ShardExplanation>,
    silent: &[String],
) {
    let mut groups: BTreeMap<(Cause, (String, String)), AgentGroup> = BTreeMap::new();
    let mut findings: BTreeMap<Cause, Finding> = BTreeMap::new();
    let mut all = ShardExplanation::default();
    let mut outlooks = Vec::new();
    for explain in explanations {
        outlooks.extend(explain.outlook);
        for (place, (now, ever)) in explain.slots {
            let sum = all.slots.entry(place).or_default();
            *sum = (sum.0.saturating_add(now), sum.1.saturating_add(ever));
        }
        for group in explain.groups {
            let blank = AgentGroup { agents: 0, examples: Vec::new(), ..group.clone() };
            let merged = groups.entry((group.cause, group.predicate)).or_insert(blank);
            merged.agents += group.agents;
            merged.has_room |= group.has_room;
            merged.examples.extend(group.examples);
        }
        // Shards see nearly the same; the one that holds an agent for it has the most to say.
        for finding in explain.findings {
            if findings
                .get(&finding.code)
                .is_none_or(|kept| kept.message.len() < finding.message.len())
            {
                findings.insert(finding.code.clone(), finding);
            }
        }
    }
    if findings.contains_key(&Cause::Reclaiming) {
        findings.remove(&Cause::FairShare);
    }
    if findings.contains_key(&Cause::FairShare) || findings.contains_key(&Cause::Reclaiming) {
        findings.remove(&Cause::NextInLine);
    }

    let (now, ever) = all.most_slots();
    let shape = if let Inquiry::Want { shape, .. } = inquiry { Some(shape) } else { None };
    let gang = shape.and_then(|shape| shape.gang).map(u64::from);
    let within = shape.and_then(|shape| shape.within());
    let within = within.map(|it| format!(" in one {it}")).unwrap_or_default();
    standing.never_fits = !groups.is_empty() && silent.is_empty() && ever < gang.unwrap_or(1);
    let causes = &mut standing.causes;
    if groups.is_empty() && silent.is_empty() {
        causes.push(Finding::new(
            Cause::NoAgents,
            "no agent has registered: start one with `tender agent`".into(),
        ));
    }
    match gang {
        Some(size) if standing.never_fits => {
            causes.push(Finding::new(
                Cause::NeverFits,
                format!(
                    "even empty, the cluster has room for {ever} of its {size} members{within}"
                ),
            ));
        }
        Some(size) if now < size => causes.push(Finding::new(
            Cause::Gang,
            format!(
                "{now} of its {size} members have room now{within}, and all must start together"
            ),
        )),
        _ => {}
    }
    let with_room: Vec<_> =
        groups.values().filter(|it| it.has_room).map(|it| it.cause.clone()).collect();
    causes.extend(groups.into_values().map(describe));
    causes.extend(findings.into_values());
    causes.extend(silent.iter().map(|cause| {
        Finding::new(Cause::ShardSilent, format!("some agents are left out: {cause}"))
    }));
    standing.chief = chief::of(standing, &with_room).cloned();
    start::estimate(standing, &outlooks, gang.unwrap_or(1), ever);
}

fn describe(mut group: AgentGroup) -> Finding {
    let mut message = match group.agents {
        1 => format!("1 agent {}", group.predicate.0),
        count => format!("{count} agents {}", group.predicate.1),
    };
    group.examples.sort_by(|a, b| (Reverse(a.0), &a.1).cmp(&(Reverse(b.0), &b.1)));
    let examples: Vec<&str> =
        group.examples.iter().take(EXAMPLES).map(|(_, example)| example.as_str()).collect();
    if !examples.is_empty() {
        let more = if group.agents as usize > examples.len() { ", …" } else { "" };
        message = format!("{message}: {}{more}", examples.join(", "));
    }
    Finding::new(group.cause, message)
}

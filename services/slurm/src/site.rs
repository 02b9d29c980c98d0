//! What partitions, accounts, QOS and features stand for. The operator's table may say, and there is a
//! default for whatever it leaves out.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;

use anyhow::{Context, Result, bail};
use bus_schema::v1::{AgentRow, JobSpec};
use bus_schema::{Constraint, RoleName, quote};
use serde::Deserialize;

use crate::{units, variable};

pub const FILE: &str = "/etc/tender/slurm.toml";
const FILE_VARIABLE: &str = "TENDER_SLURM_TABLE";
/// The agents' attribute that makes partitions if the table has none.
const PARTITION: &str = "partition";
/// The default partition then, which has every agent.
const WHOLE: &str = "main";

/// What a job gets for naming something.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Meaning {
    pub constraints: Vec<Constraint>,
    pub role: Option<RoleName>,
    priority: i32,
    preemptible: bool,
    urgent: bool,
    /// For a job that names no limit, as `--time` takes it.
    pub time: Option<String>,
}

impl Meaning {
    pub fn apply(&self, spec: &mut JobSpec) -> Result<()> {
        spec.constraints.extend(self.constraints.iter().cloned());
        spec.role = self.role.clone().or(spec.role.take());
        spec.priority = spec.priority.saturating_add(self.priority);
        spec.preemptible |= self.preemptible;
        spec.urgent |= self.urgent;
        if let Some(time) = self.time.as_ref().filter(|_| spec.time_limit_secs.is_none()) {
            spec.time_limit_secs = units::limit(time)?;
        }
        Ok(())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Site {
    cluster: Option<String>,
    default_partition: Option<String>,
    partitions: BTreeMap<String, Meaning>,
    pub accounts: BTreeMap<String, Meaning>,
    pub qos: BTreeMap<String, Meaning>,
    features: BTreeMap<String, Constraint>,
}

impl Site {
    pub fn load() -> Result<Self> {
        let named = variable(FILE_VARIABLE);
        let path = named.as_deref().unwrap_or(FILE);
        let text = match std::fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => String::new(),
            other => other.with_context(|| format!("cannot read {path}"))?,
        };
        let site: Self = toml::from_str(&text).with_context(|| format!("cannot read {path}"))?;
        if let Some(name) =
            site.default_partition.as_ref().filter(|it| !site.partitions.contains_key(*it))
        {
            bail!("{path} has no [partitions.{name}], which is its default_partition");
        }
        for (name, meaning) in site.partitions.iter().chain(&site.accounts).chain(&site.qos) {
            let place = || format!("{path} has a mistake for {}", quote(name));
            meaning
                .time
                .as_deref()
                .map(units::limit)
                .transpose()
                .context("time")
                .with_context(place)?;
            if let Some(doubt) = meaning.constraints.iter().find_map(Constraint::doubt) {
                bail!("{}: {doubt}", place());
            }
        }
        Ok(site)
    }

    pub fn cluster(&self) -> &str {
        self.cluster.as_deref().unwrap_or("tender")
    }

    pub fn default_partition(&self) -> &str {
        self.default_partition.as_deref().unwrap_or(WHOLE)
    }

    /// Without the agents, those of their attribute are left out.
    pub fn partitions(&self, agents: &[AgentRow]) -> BTreeMap<String, Meaning> {
        let mut all = self.partitions.clone();
        let named = agents.iter().filter_map(|agent| agent.attributes.get(PARTITION));
        for name in named.filter(|_| self.partitions.is_empty()) {
            let constraints = format!("{PARTITION}=={name}").parse().into_iter().collect();
            all.insert(name.clone(), Meaning { constraints, ..Meaning::default() });
        }
        all.entry(self.default_partition().into()).or_default();
        all
    }

    pub fn has_partitions(&self) -> bool {
        !self.partitions.is_empty()
    }

    /// `a&b`, `a|b` and `a&(b|c)`. A feature is a value of an agent's attribute, an attribute that is `true`,
    /// or a word of a GPU's model.
    pub fn constraints_for(
        &self,
        expression: &str,
        agents: &[AgentRow],
    ) -> Result<Vec<Constraint>> {
        let is_unbracketed = |term: &str| term.contains('|') && !term.starts_with(['(', '[']);
        let terms: Vec<_> = expression.split(['&', ',']).collect();
        if expression.contains('*')
            || (terms.len() > 1 && terms.iter().any(|it| is_unbracketed(it)))
        {
            bail!("Tender has `a&b`, `a|b` and `a&(b|c)`, but no counts or other mixtures");
        }
        let either = |term: &str| {
            let features = term.trim_matches(['(', ')', '[', ']']).split('|');
            let found: Vec<_> = features.filter_map(|it| self.feature(it.trim(), agents)).collect();
            let keys: BTreeSet<_> = found.iter().map(Constraint::key).collect();
            match &found[..] {
                [] => bail!("no agent has the feature {}: `sinfo -o %f` lists them", quote(term)),
                [only] => Ok(only.clone()),
                [first, ..] if keys.len() == 1 && found.iter().all(|it| !it.allows(None)) => {
                    let values: Vec<_> =
                        found.iter().flat_map(Constraint::values).cloned().collect();
                    Ok(format!("{}=={}", first.key(), values.join("|")).parse()?)
                }
                _ => bail!("the features in {} are of different kinds: name one", quote(term)),
            }
        };
        terms.into_iter().map(either).collect()
    }

    fn feature(&self, name: &str, agents: &[AgentRow]) -> Option<Constraint> {
        let mut attributes = agents.iter().flat_map(|agent| &agent.attributes);
        let of_agent = attributes.find(|(key, value)| feature_name(key, value) == name);
        let of_agent = of_agent.and_then(|(key, value)| format!("{key}=={value}").parse().ok());
        let mut models = agents.iter().flat_map(|agent| &agent.gpus).map(|gpu| &gpu.model);
        let of_gpu = tender_cli::values::gpu_model(name).ok();
        let of_gpu = of_gpu.filter(|rule| models.any(|model| rule.allows(Some(model))));
        self.features.get(name).cloned().or(of_agent).or(of_gpu)
    }

    pub fn features_of(&self, agent: &AgentRow) -> Vec<String> {
        let own = agent.attributes.iter().filter(|(key, _)| *key != PARTITION);
        let listed =
            self.features.iter().filter(|(_, rule)| tender_cli::whole_machine::meets(agent, rule));
        let names =
            own.map(|(key, value)| feature_name(key, value)).chain(listed.map(|it| it.0.as_str()));
        names.collect::<BTreeSet<_>>().into_iter().map(String::from).collect()
    }
}

fn feature_name<'a>(key: &'a str, value: &'a str) -> &'a str {
    if value == "true" { key } else { value }
}

//! Catching constraints that do not say what was meant, by comparing them with the agents.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use bus_schema::v1::{AgentRow, JobSpec};
use bus_schema::{Constraint, quote};
use tender_client::Client;

use super::terminal::say;

const CHOICES_SHOWN: usize = 3;

/// Tells whether they could be compared. A job can be queued while some agents cannot be listed.
pub async fn check(client: &Client, JobSpec { constraints, near, .. }: &JobSpec) -> Result<bool> {
    if constraints.is_empty() && near.is_none() {
        return Ok(true);
    }
    let agents = match client.clone().with_patience(Duration::ZERO).agents().await {
        Ok(agents) => agents,
        Err(error) => {
            say(format!("the constraints could not be compared with the agents: {error}")).await;
            return Ok(false);
        }
    };
    for constraint in constraints.iter().filter(|it| it.key() != Constraint::CPUS) {
        if let Some(warning) = doubt(constraint, &agents)? {
            say(warning).await;
        }
    }
    let is_unknown = |key: &&String| agents.iter().all(|agent| values_of(agent, key).is_empty());
    if let Some(key) = near.as_ref().filter(is_unknown) {
        say(format!("no agent has the attribute {}, so --near has no effect", quote(key))).await;
    }
    Ok(true)
}

/// A value that no agent has is only warned of, since its agent may be yet to join.
fn doubt(constraint: &Constraint, agents: &[AgentRow]) -> Result<Option<String>> {
    let key = constraint.key();
    let present: BTreeSet<_> = agents.iter().flat_map(|agent| values_of(agent, key)).collect();
    let is_absent = |value: &&String| !present.iter().any(|it| constraint.matches(value, it));
    let absent: Vec<_> = constraint.values().iter().filter(is_absent).collect();
    if let Some(comma) = constraint.doubt().filter(|_| absent.iter().any(|it| it.contains(','))) {
        bail!(comma);
    }
    let Some(value) = absent.first().filter(|_| !agents.is_empty()) else { return Ok(None) };
    let own = quote(&constraint.to_string());
    if present.is_empty() && key != Constraint::GPU_MODEL {
        let attributes =
            agents.iter().flat_map(|agent| agent.attributes.keys().map(String::as_str));
        let keys = attributes.chain([Constraint::HOSTNAME, Constraint::GPU_MODEL]).collect();
        let effect = if constraint.allows(None) { "excludes no agent" } else { "allows no agent" };
        let (key, choices) = (quote(key), choices(key, keys));
        return Ok(Some(format!(
            "no agent has the key {key}, so the constraint {own} {effect}{choices}"
        )));
    }
    let choices = choices(value, present);
    Ok(Some(format!("in the constraint {own}, no agent's {key} is {}{choices}", quote(value))))
}

fn values_of<'a>(agent: &'a AgentRow, key: &str) -> Vec<&'a str> {
    match key {
        Constraint::HOSTNAME => vec![agent.name.as_str(), &agent.hostname],
        Constraint::GPU_MODEL => agent.gpus.iter().map(|gpu| gpu.model.as_str()).collect(),
        _ => agent.attributes.get(key).map(String::as_str).into_iter().collect(),
    }
}

/// The likeliest first.
fn choices(given: &str, present: BTreeSet<&str>) -> String {
    let mut present = Vec::from_iter(present);
    let given = given.to_lowercase();
    present.sort_by_cached_key(|it| strsim::damerau_levenshtein(&given, &it.to_lowercase()));
    let shown: Vec<_> = present.iter().take(CHOICES_SHOWN).map(|it| quote(it)).collect();
    if shown.is_empty() { String::new() } else { format!(": did you mean {}?", shown.join(" or ")) }
}

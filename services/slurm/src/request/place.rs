//! Where a job may run and in whose name: its partition, account, QOS, features and nodes.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::v1::{AgentRow, JobSpec};
use bus_schema::{Constraint, RoleName, quote};
use tender_cli::terminal::say;
use tender_cli::values::gpu_model;
use tender_cli::whole_machine::meets;
use tender_client::Client;

use super::label;
use super::shape::Asked;
use crate::getopt::Given;
use crate::hostlist;
use crate::site::{FILE, Site};

pub struct Placer<'a> {
    client: &'a Client,
    site: &'a Site,
    /// Most jobs do without.
    agents: Option<Vec<AgentRow>>,
}

/// The hosts of `--nodelist` or `--exclude`, which may name a file of them.
pub fn hosts(given: &Given, option: &str) -> Result<Vec<String>> {
    let file = given.get("nodefile").filter(|_| option == "nodelist");
    let hosts = match file.or(given.get(option).filter(|text| text.contains('/'))) {
        Some(path) => {
            let text = std::fs::read_to_string(path)
                .with_context(|| format!("cannot read {}", quote(path)))?;
            hostlist::expand(text.trim_start_matches('\u{feff}'))?
        }
        None => given.parsed(option, hostlist::expand)?.unwrap_or_default(),
    };
    let mut seen = std::collections::BTreeSet::new();
    Ok(hosts.into_iter().filter(|host| seen.insert(host.clone())).collect())
}

impl<'a> Placer<'a> {
    pub fn new(client: &'a Client, site: &'a Site) -> Self {
        Self { client, site, agents: None }
    }

    async fn agents(&mut self) -> Result<&[AgentRow]> {
        if self.agents.is_none() {
            self.agents = Some(self.client.agents().await?);
        }
        Ok(self.agents.as_deref().unwrap_or_default())
    }

    /// Returns how many nodes are named.
    pub async fn place(&mut self, given: &Given, asked: &Asked, spec: &mut JobSpec) -> Result<u32> {
        self.partition(given, spec).await?;
        self.qos(given.get("qos").filter(|it| !it.is_empty()), spec).await?;
        if let Some(account) = given.get("account").filter(|it| !it.is_empty()) {
            self.account(account, spec).await?;
        }
        if let Some(features) = given.get("constraint").filter(|it| !it.is_empty()) {
            let rules = self.site.constraints_for(features, self.agents().await?);
            spec.constraints.extend(rules.context("Invalid feature specification")?);
        }
        let profile = asked.gpu_model.as_deref().and_then(|it| it.rsplit('_').next());
        if let Some(profile) = profile.filter(|it| it.contains("g.") && it.ends_with("gb")) {
            anyhow::bail!(
                "Slurm's commands cannot ask for a MIG slice: use `tender submit --mig {profile}`"
            );
        }
        spec.constraints.extend(asked.gpu_model.as_deref().map(gpu_model).transpose()?);
        let (named, excluded) = (hosts(given, "nodelist")?, hosts(given, "exclude")?);
        for (hosts, relation) in [(&named, "=="), (&excluded, "!=")] {
            if hosts.is_empty() {
                continue;
            }
            let rule: Constraint =
                format!("{}{relation}{}", Constraint::HOSTNAME, hosts.join("|")).parse()?;
            let agents = self.agents().await?;
            let is_known = |host: &&String| {
                agents
                    .iter()
                    .any(|it| it.name.as_str() == *host || rule.matches(host, &it.hostname))
            };
            match hosts.iter().find(|host| !is_known(host)) {
                Some(host) if relation == "==" => {
                    bail!("Invalid node name specified: {}", quote(host))
                }
                // It may only be away.
                Some(host) => {
                    say(format!("--exclude names {}, which is no node just now", quote(host))).await
                }
                None => {}
            }
            spec.constraints.push(rule);
        }
        Ok(named.len() as u32)
    }

    async fn partition(&mut self, given: &Given, spec: &mut JobSpec) -> Result<()> {
        let (site, mut names) = (self.site, given.list("partition"));
        let name = names.next().unwrap_or(site.default_partition());
        let is_plain = site.has_partitions() || name == site.default_partition();
        let all = site.partitions(if is_plain { &[] } else { self.agents().await? });
        match all.get(name) {
            Some(meaning) => meaning.apply(spec)?,
            None if all.len() == 1 && !site.has_partitions() => {
                say(format!(
                    "this cluster has no partitions, so {} stands for all its nodes",
                    quote(name)
                ))
                .await;
            }
            None => {
                let known = all.into_keys().collect::<Vec<_>>().join(", ");
                bail!("invalid partition specified: {}; there are {known}", quote(name));
            }
        }
        if names.next().is_some() && !spec.constraints.is_empty() {
            say(format!("a job is in one partition, so only {} is used", quote(name))).await;
        }
        spec.labels.insert(label("partition"), name.into());
        Ok(())
    }

    async fn qos(&self, name: Option<&str>, spec: &mut JobSpec) -> Result<()> {
        let name = name.unwrap_or("normal");
        match self.site.qos.get(name) {
            Some(meaning) => meaning.apply(spec)?,
            None if name == "normal" => {}
            None if self.site.qos.is_empty() => {
                say(format!("--qos has no effect: {FILE} does not say what {} means", quote(name)))
                    .await;
            }
            None => {
                bail!("Invalid qos specification: {}; `sacctmgr show qos` lists them", quote(name))
            }
        }
        spec.labels.insert(label("qos"), name.into());
        Ok(())
    }

    /// An account is the role of its name, unless the table says otherwise.
    async fn account(&self, name: &str, spec: &mut JobSpec) -> Result<()> {
        if let Some(meaning) = self.site.accounts.get(name) {
            meaning.apply(spec)?;
        } else {
            let me = self.client.whoami().await?;
            let is_open = |role: &RoleName| {
                me.admin || me.open || me.roles.iter().any(|it| role.is_within(it))
            };
            let Some(role) = name.parse().ok().filter(is_open) else {
                ensure!(
                    self.site.accounts.is_empty(),
                    "Invalid account {}: `sacctmgr show user` lists yours",
                    quote(name)
                );
                let role = spec.role.as_ref().unwrap_or(&me.default_role);
                say(format!("{} is none of your roles, so the job counts for {role}", quote(name)))
                    .await;
                return Ok(());
            };
            spec.role = Some(role);
        }
        spec.labels.insert(label("account"), name.into());
        Ok(())
    }

    /// Takes the fewest nodes that can hold the job, and returns how many tasks each has.
    pub async fn size(
        &mut self,
        asked: &Asked,
        named: u32,
        spec: &mut JobSpec,
    ) -> Result<Vec<u32>> {
        let counts = asked.node_counts(named);
        let mut layout = asked.layout(*counts.start())?;
        if let Some((least, _)) = asked.nodes.filter(|(least, _)| least > counts.start()) {
            let tasks = layout.len();
            say(format!(
                "warning: can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}"
            ))
            .await;
        }
        if counts.start() < counts.end() {
            let agents = self.agents().await?.iter();
            let usable: Vec<_> =
                agents.filter(|it| spec.constraints.iter().all(|rule| meets(it, rule))).collect();
            for nodes in counts.take_while(|&nodes| nodes as usize <= usable.len()) {
                let tried = asked.layout(nodes)?;
                let resources = asked.resources(&tried)?;
                if usable.iter().filter(|agent| resources.fits_in(&agent.total)).count()
                    >= tried.len()
                {
                    layout = tried;
                    break;
                }
            }
        }
        ensure!(
            named == 0 || layout.len() <= named as usize,
            "Tender does not support more nodes than --nodelist names: name them all, or use --exclude"
        );
        spec.resources = asked.resources(&layout)?;
        Ok(layout)
    }
}

//! `sinfo`.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use bus_schema::Milli;
use bus_schema::v1::{AgentRow, AgentState};
use tender_cli::terminal::print;
use tender_cli::whole_machine::meets;
use tender_client::Client;

use super::format::{Field, Table};
use crate::getopt::{FirstWord, Given};
use crate::hostlist;
use crate::site::Site;

#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    "a all", "M clusters cluster=", "e exact", "o format=", "O Format=", "hide", "R list-reasons", "local", "l long", "noconvert",
    "h noheader", "N Node", "n nodes=", "p partition=", "r responding", "t states=", "s summarize", "v verbose", "json?", "yaml?",
    "i iterate=", "S sort=", "T reservation",
];
/// The columns that sum their nodes up. By all others, nodes go in different rows.
const SUMS: &str = "ACDFN";

pub struct Node {
    pub agent: AgentRow,
    pub features: String,
}

impl Node {
    pub fn name(&self) -> &str {
        self.agent.name.as_str()
    }

    /// In short and in full.
    pub fn state(&self) -> (&'static str, &'static str) {
        let AgentRow { state, used, total, .. } = &self.agent;
        match state {
            AgentState::Unreachable => ("down*", "down*"),
            AgentState::Draining if used.is_empty() => ("drain", "drained"),
            AgentState::Draining => ("drng", "draining"),
            _ if used.is_empty() => ("idle", "idle"),
            _ if used.cpus >= total.cpus => ("alloc", "allocated"),
            _ => ("mix", "mixed"),
        }
    }

    /// Those that are taken, and all.
    pub fn cpus(&self) -> (u64, u64) {
        let all = self.agent.total.cpus.0 / Milli::ONE.0;
        (self.agent.used.cpus.0.div_ceil(Milli::ONE.0).min(all), all)
    }

    fn gpus_taken(&self) -> usize {
        self.agent.gpus.iter().filter(|gpu| gpu.mig.is_none() && gpu.used > Milli::ZERO).count()
    }

    /// `--gres` is never given a MIG slice.
    pub fn gres(&self) -> String {
        let gpus = self.agent.gpus.iter().filter(|gpu| gpu.mig.is_none()).count();
        if gpus == 0 { "(null)".into() } else { format!("gpu:{gpus}") }
    }

    pub fn reason(&self) -> String {
        match self.agent.state {
            AgentState::Active => "none".into(),
            AgentState::Unreachable => "Not responding".into(),
            _ => self.agent.notices.join("; "),
        }
    }
}

pub struct Partition {
    pub name: String,
    pub is_default: bool,
    /// Its default limit.
    pub time: Option<String>,
    pub nodes: Vec<Rc<Node>>,
}

/// With all nodes, whether they are in a partition or not.
pub async fn partitions(client: &Client) -> Result<(Vec<Partition>, Vec<Rc<Node>>)> {
    let (site, mut agents) = (Site::load()?, client.agents().await?);
    agents.sort_by_key(|agent| (agent.name.as_str().len(), agent.name.clone()));
    let meanings = site.partitions(&agents);
    let node = |agent: AgentRow| {
        let features = Some(site.features_of(&agent).join(",")).filter(|it| !it.is_empty());
        Rc::new(Node { features: features.unwrap_or("(null)".into()), agent })
    };
    let nodes: Vec<_> = agents.into_iter().map(node).collect();
    let partition = |(name, meaning): (String, crate::site::Meaning)| Partition {
        is_default: name == site.default_partition(),
        nodes: nodes
            .iter()
            .filter(|it| meaning.constraints.iter().all(|rule| meets(&it.agent, rule)))
            .cloned()
            .collect(),
        time: meaning.time,
        name,
    };
    Ok((meanings.into_iter().map(partition).collect(), nodes))
}

/// Some nodes of a partition, which are alike in what is shown.
pub struct Group {
    partition: Rc<Partition>,
    nodes: Vec<Rc<Node>>,
}

impl Group {
    fn first(&self, cell: fn(&Node) -> String) -> String {
        self.nodes.first().map_or("n/a".into(), |node| cell(node))
    }

    /// Allocated, idle, other and all, of what `amounts` gives as taken and all.
    fn tally(&self, amounts: fn(&Node) -> (u64, u64)) -> [String; 4] {
        let mut sums = [0; 4];
        for node in &self.nodes {
            let (taken, all) = amounts(node);
            sums[0] += taken;
            sums[if node.agent.state == AgentState::Active { 1 } else { 2 }] += all - taken;
            sums[3] += all;
        }
        sums.map(|sum| sum.to_string())
    }

    fn node_tally(&self) -> [String; 4] {
        self.tally(|node| (u64::from(!node.agent.used.is_empty()), 1))
    }
}

#[rustfmt::skip]
pub const FIELDS: &[Field<Group>] = &[
    Field::new('a', "Available", "AVAIL", |_| "up".into()),
    Field::new('A', "NodeAI", "NODES(A/I)", |it| it.node_tally()[..2].join("/")),
    Field::new('b', "features_act", "ACTIVE_FEATURES", |it| it.first(|node| node.features.clone())),
    Field::new('c', "CPUs", "CPUS", |it| it.first(|node| node.cpus().1.to_string())),
    Field::new('C', "CPUsState", "CPUS(A/I/O/T)", |it| it.tally(Node::cpus).join("/")),
    Field::new('d', "Disk", "TMP_DISK", |it| it.first(|node| node.agent.total.disk_mib.to_string())),
    Field::new('D', "Nodes", "NODES", |it| it.nodes.len().to_string()),
    Field::new('e', "FreeMem", "FREE_MEM", |it| it.first(|node| node.agent.total.mem_mib.saturating_sub(node.agent.used.mem_mib).to_string())),
    Field::new('E', "Reason", "REASON", |it| it.first(Node::reason)),
    Field::new('f', "Features", "AVAIL_FEATURES", |it| it.first(|node| node.features.clone())),
    Field::new('F', "NodeAIOT", "NODES(A/I/O/T)", |it| it.node_tally().join("/")),
    Field::new('G', "Gres", "GRES", |it| it.first(Node::gres)),
    Field::new('l', "Time", "TIMELIMIT", |_| "infinite".into()),
    Field::new('L', "DefaultTime", "DEFAULTTIME", |it| it.partition.time.clone().unwrap_or("n/a".into())),
    Field::new('m', "Memory", "MEMORY", |it| it.first(|node| node.agent.total.mem_mib.to_string())),
    Field::new('n', "NodeHost", "HOSTNAMES", |it| it.first(|node| node.agent.name.to_string())),
    Field::new('N', "NodeList", "NODELIST", |it| hostlist::pack(&Vec::from_iter(it.nodes.iter().map(|node| node.agent.name.as_str())))),
    Field::new('o', "NodeAddr", "NODE_ADDR", |it| it.first(|node| node.agent.address.clone())),
    Field::new('P', "Partition", "PARTITION", |it| format!("{}{}", it.partition.name, if it.partition.is_default { "*" } else { "" })),
    Field::new('R', "PartitionName", "PARTITION", |it| it.partition.name.clone()),
    Field::new('t', "StateCompact", "STATE", |it| it.first(|node| node.state().0.into())),
    Field::new('T', "StateLong", "STATE", |it| it.first(|node| node.state().1.into())),
    Field::new(' ', "AllocMem", "ALLOCMEM", |it| it.first(|node| node.agent.used.mem_mib.to_string())),
    Field::new(' ', "GresUsed", "GRES_USED", |it| it.first(|node| format!("gpu:{}", node.gpus_taken()))),
];

pub async fn run(words: &[String]) -> Result<()> {
    let mut given = Given::read(OPTIONS, words, FirstWord::IsOneOfMany)?;
    ensure!(given.words.is_empty(), "Unrecognized option: {}", given.words.join(" "));
    if let Some((name, _)) = given.last_of(&["json", "yaml", "iterate", "sort", "reservation"]) {
        bail!(
            "Tender does not support --{name}: `tender agents --json` has all that it knows of nodes"
        );
    }
    if given.last_of(&["format", "Format", "long", "summarize", "list-reasons", "Node"]).is_none() {
        given.fall_back_on("SINFO_", &[("format", "FORMAT")]);
    }
    let usual = match (given.has("Node"), given.has("long")) {
        _ if given.has("list-reasons") => "%#E %N",
        _ if given.has("summarize") => "%#P %.5a %.10l %.16F %N",
        (true, true) => "%#N %.6D %#P %.11T %.4c %.6m %.8d %.8f %20E",
        (true, false) => "%#N  %.6D %.#P %6t",
        (false, true) => "%#P %.5a %.10l %.6D %.11T %N",
        (false, false) => "%#P %.5a %.10l %.6D %.6t %N",
    };
    let table = match given.last_of(&["format", "Format"]) {
        Some(("Format", format)) => Table::of_names(FIELDS, format)?,
        other => Table::of_letters(FIELDS, other.map_or(usual, |(_, format)| format))?,
    };
    let hosts = given.parsed("nodes", hostlist::expand)?;
    let is_shown = |node: &&Rc<Node>| {
        let has_state = |word: &str| {
            [node.state().0, node.state().1].iter().any(|it| it.starts_with(&word.to_lowercase()))
        };
        hosts.as_ref().is_none_or(|hosts| hosts.iter().any(|host| host == node.agent.name.as_str()))
            && (!given.has("states")
                || given.list("states").any(|word| word == "all" || has_state(word)))
            && (!given.has("list-reasons") || node.agent.state != AgentState::Active)
            && (!given.has("responding") || node.agent.state != AgentState::Unreachable)
    };
    let (mut groups, mut places) = (Vec::<Group>::new(), BTreeMap::new());
    let (partitions, _) = partitions(&Client::from_env().await?).await?;
    for partition in
        partitions.into_iter().filter(|it| given.allows("partition", &it.name)).map(Rc::new)
    {
        let shown: Vec<_> =
            partition.nodes.iter().filter(is_shown).map(|node| vec![node.clone()]).collect();
        let is_empty = shown.is_empty() && table.has("PR") && !given.has("Node");
        for nodes in shown.into_iter().chain(is_empty.then(Vec::new)) {
            let group = Group { partition: partition.clone(), nodes };
            let is_key = |field: &&Field<Group>| !SUMS.contains(field.letter) || given.has("Node");
            let key: Vec<_> = table
                .columns
                .iter()
                .map(|it| it.field)
                .filter(is_key)
                .map(|it| (it.cell)(&group))
                .collect();
            let node = group
                .nodes
                .first()
                .map(|it| (it.agent.name.clone(), partition.name.clone()))
                .filter(|_| given.has("Node"));
            match *places.entry((key, node)).or_insert(groups.len()) {
                place if place == groups.len() => groups.push(group),
                place
                    if group
                        .nodes
                        .iter()
                        .all(|new| groups[place].nodes.iter().any(|old| Rc::ptr_eq(old, new))) => {}
                place => groups[place].nodes.extend(group.nodes),
            }
        }
    }
    if given.has("long") && !given.has("noheader") {
        print(chrono::Local::now().format("%a %b %d %T %Y").to_string()).await?;
    }
    table.print(&groups, &given).await
}

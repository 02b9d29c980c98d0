//! The server's side of PMI-1 and PMI-2, by which the ranks of an MPICH program find each other.
//!
//! A rank begins with a line of PMI-1, which says which of the two follows. PMI-1 has lines of `key=value`
//! words. PMI-2 has six bytes of length, and then `key=value;` pairs in which `;;` is a semicolon.

use std::collections::{BTreeMap, BTreeSet};

pub const MAX_MESSAGE_BYTES: usize = 64 << 10;
const MAX_STORED_BYTES: usize = 256 << 20;
const MAPPING: &str = "PMI_process_mapping";

type Fields = BTreeMap<String, String>;

#[derive(Default)]
struct Rank {
    node: usize,
    unread: Vec<u8>,
    is_second_version: bool,
    has_begun: bool,
    has_finished: bool,
    /// Goes back in PMI-2's answer.
    thread: Option<String>,
    /// The attribute of its node that it waits for.
    awaits: Option<String>,
}

#[derive(Default)]
pub struct Pmi {
    ranks: BTreeMap<u32, Rank>,
    /// The job's values have no node.
    values: BTreeMap<(Option<usize>, String), String>,
    stored_bytes: usize,
    at_barrier: BTreeSet<u32>,
    answers: BTreeMap<u32, Vec<u8>>,
    /// What a rank has given to `MPI_Abort`.
    pub abort_code: Option<u8>,
}

impl Pmi {
    /// With the ranks of each node.
    pub fn new(nodes: &[Vec<u32>]) -> Self {
        let mut pmi = Self::default();
        for (node, ranks) in nodes.iter().enumerate() {
            pmi.ranks.extend(ranks.iter().map(|&rank| (rank, Rank { node, ..Rank::default() })));
        }
        // Each block is a first node, a number of nodes and the ranks on each of those.
        let (homes, mut blocks) =
            (Vec::from_iter(pmi.ranks.values().map(|it| it.node)), Vec::<[usize; 3]>::new());
        for run in homes.chunk_by(|a, b| a == b) {
            match blocks
                .last_mut()
                .filter(|[first, count, each]| first + count == run[0] && *each == run.len())
            {
                Some([_, count, _]) => *count += 1,
                None => blocks.push([run[0], 1, run.len()]),
            }
        }
        let blocks: String = blocks
            .iter()
            .map(|[first, count, each]| format!(",({first},{count},{each})"))
            .collect();
        pmi.values.insert((None, MAPPING.into()), format!("(vector{blocks})"));
        pmi.values.insert((None, "universeSize".into()), homes.len().to_string());
        pmi
    }

    /// What is to be sent to each rank.
    pub fn take_answers(&mut self) -> BTreeMap<u32, Vec<u8>> {
        std::mem::take(&mut self.answers)
    }

    /// Whether the others cannot go on, now that this rank has ended.
    pub fn is_awaited(&self, rank: u32, has_failed: bool) -> bool {
        let is_in_use = self.ranks.values().any(|it| it.has_begun);
        self.ranks
            .get(&rank)
            .is_some_and(|it| !it.has_finished && (it.has_begun || (has_failed && is_in_use)))
    }

    /// An error completes "task N …", and means that the step must end.
    pub fn hear(&mut self, rank: u32, bytes: &[u8]) -> Result<(), String> {
        self.rank(rank).unread.extend(bytes);
        while let Some(fields) = self.rank(rank).next_message()? {
            self.rank(rank).thread = fields.get("thrid").cloned();
            self.serve(rank, &fields)?;
        }
        Ok(())
    }

    fn rank(&mut self, rank: u32) -> &mut Rank {
        self.ranks.entry(rank).or_default()
    }

    fn serve(&mut self, rank: u32, fields: &Fields) -> Result<(), String> {
        let field = |name: &str| fields.get(name).map_or("", String::as_str);
        let (command, key, node) =
            (field("cmd"), field("key").to_owned(), Some(self.rank(rank).node));
        let (size, number) = (self.ranks.len().to_string(), rank.to_string());
        let found = |place| self.values.get(&(place, key.clone())).cloned();
        let (of_job, of_node) = (found(None), found(node));
        match command {
            "init" => {
                let is_second = field("pmi_version") == "2";
                let [version, subversion] = if is_second { ["2", "0"] } else { ["1", "1"] };
                *self.rank(rank) = Rank {
                    node: node.unwrap_or(0),
                    has_begun: true,
                    unread: std::mem::take(&mut self.rank(rank).unread),
                    ..Rank::default()
                };
                self.answer(
                    rank,
                    "response_to_init",
                    &[("pmi_version", version), ("pmi_subversion", subversion)],
                );
                self.rank(rank).is_second_version = is_second;
            }
            "fullinit" => {
                let own =
                    [("rank", &*number), ("size", &size), ("appnum", "0"), ("pmi-version", "2")];
                let rest =
                    [("pmi-subversion", "0"), ("debugged", "FALSE"), ("pmiverbose", "FALSE")];
                self.answer(rank, command, &[&own[..], &rest].concat());
            }
            "get_maxes" => self.answer(
                rank,
                "maxes",
                &[("kvsname_max", "256"), ("keylen_max", "64"), ("vallen_max", "1024")],
            ),
            "get_appnum" => self.answer(rank, "appnum", &[("appnum", "0")]),
            "get_universe_size" => self.answer(rank, "universe_size", &[("size", &size)]),
            "get_my_kvsname" => self.answer(rank, "my_kvsname", &[("kvsname", "step")]),
            "job-getid" => self.answer(rank, command, &[("jobid", "step")]),
            "put" | "kvs-put" | "info-putnodeattr" => {
                self.stored_bytes += key.len() + field("value").len() + 64;
                if self.stored_bytes > MAX_STORED_BYTES {
                    return Err(format!(
                        "has filled the {} MiB that PMI holds",
                        MAX_STORED_BYTES >> 20
                    ));
                }
                let place = node.filter(|_| command == "info-putnodeattr");
                self.values.insert((place, key.clone()), field("value").into());
                self.answer(rank, if command == "put" { "put_result" } else { command }, &[]);
                let waits = |it: &Rank| Some(it.node) == place && it.awaits.as_ref() == Some(&key);
                for waiter in
                    Vec::from_iter(self.ranks.iter().filter(|(_, it)| waits(it)).map(|it| *it.0))
                {
                    self.rank(waiter).awaits = None;
                    self.answer_with(waiter, "info-getnodeattr", Some(field("value").into()));
                }
            }
            "get" => match of_job {
                Some(value) => self.answer(rank, "get_result", &[("value", &value)]),
                None => self.answer(rank, "get_result", &[("rc", "-1"), ("msg", "key_not_found")]),
            },
            "kvs-get" | "info-getjobattr" => self.answer_with(rank, command, of_job),
            "info-getnodeattr"
                if of_node.is_none() && field("wait").eq_ignore_ascii_case("true") =>
            {
                self.rank(rank).awaits = Some(key);
            }
            "info-getnodeattr" => self.answer_with(rank, command, of_node),
            "barrier_in" | "kvs-fence" => {
                self.at_barrier.insert(rank);
                if self.at_barrier.len() == self.ranks.len() {
                    for rank in std::mem::take(&mut self.at_barrier) {
                        let word = if self.rank(rank).is_second_version {
                            "kvs-fence"
                        } else {
                            "barrier_out"
                        };
                        self.answer(rank, word, &[]);
                    }
                }
            }
            "finalize" => {
                self.rank(rank).has_finished = true;
                let word = if self.rank(rank).is_second_version { command } else { "finalize_ack" };
                self.answer(rank, word, &[]);
            }
            "abort" => {
                self.abort_code = field("exitcode").parse().ok();
                return Err("has called MPI_Abort".into());
            }
            _ => {
                return Err(format!(
                    "needs {} of PMI, which srun lacks: use mpiexec",
                    bus_schema::quote(command)
                ));
            }
        }
        Ok(())
    }

    fn answer_with(&mut self, rank: u32, command: &str, value: Option<String>) {
        match value {
            Some(value) => self.answer(rank, command, &[("found", "TRUE"), ("value", &value)]),
            None => self.answer(rank, command, &[("found", "FALSE")]),
        }
    }

    fn answer(&mut self, rank: u32, command: &str, fields: &[(&str, &str)]) {
        let to = self.rank(rank);
        let code = fields.iter().all(|(key, _)| *key != "rc").then_some(("rc", "0"));
        let all = to
            .thread
            .as_deref()
            .map(|id| ("thrid", id))
            .into_iter()
            .chain(code)
            .chain(fields.iter().copied());
        let text = if to.is_second_version {
            let pairs: String =
                all.map(|(key, value)| format!("{key}={};", value.replace(';', ";;"))).collect();
            let body = format!("cmd={command}-response;{pairs}");
            format!("{:<6}{body}", body.len())
        } else {
            format!(
                "cmd={command}{}\n",
                all.map(|(key, value)| format!(" {key}={value}")).collect::<String>()
            )
        };
        self.answers.entry(rank).or_default().extend(text.as_bytes());
    }
}

impl Rank {
    fn next_message(&mut self) -> Result<Option<Fields>, String> {
        let garbled = || "has written something to PMI_FD that is not PMI".to_owned();
        let (start, end) = match self.unread.get(..6) {
            _ if !self.is_second_version => {
                (0, self.unread.iter().position(|&it| it == b'\n').map(|at| at + 1))
            }
            Some(length) => {
                let length =
                    str::from_utf8(length).ok().and_then(|it| it.trim().parse::<usize>().ok());
                (6, Some(6 + length.ok_or_else(garbled)?))
            }
            None => (6, None),
        };
        if end.unwrap_or(self.unread.len()) > MAX_MESSAGE_BYTES {
            return Err(garbled());
        }
        let Some(end) = end.filter(|&end| end <= self.unread.len()) else { return Ok(None) };
        let text = String::from_utf8(self.unread.drain(..end).skip(start).collect())
            .map_err(|_| garbled())?;
        let pair = |text: &str| {
            text.split_once('=').map(|(key, value)| (key.into(), value.replace('\0', ";")))
        };
        Ok(Some(match self.is_second_version {
            true => text.replace(";;", "\0").split(';').filter_map(pair).collect(),
            false => text.split_whitespace().filter_map(pair).collect(),
        }))
    }
}

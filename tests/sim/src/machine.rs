//! A simulated machine: the real agent core, over a launcher that starts no process.

use std::collections::BTreeMap;

use bus_schema::internal::{Allocation, Gpu, Launch, LaunchId, Machine, Time};
use bus_schema::{Milli, PortSet, Resources, Seconds};
use tender_agent::core::{Agent, Outcome};

/// How long a task takes to end after SIGTERM, if its grace allows.
const SHUTDOWN: Seconds = Seconds::from_millis(50);
const SIGTERM: i32 = 15;

/// A machine with these resources, whose GPUs are all of one model and equally connected.
pub fn machine(name: &str, mut total: Resources, model: &str) -> Machine {
    let count = (total.gpus.0 / Milli::ONE.0) as u32;
    let gpu = |minor| Gpu {
        uuid: format!("{name}/{minor}"),
        minor,
        model: model.to_owned(),
        mem_mib: None,
        slice: None,
        closeness: vec![0; count as usize],
        fault: None,
    };
    let ports = PortSet::range(31000, 31999);
    total.ports = ports.len();
    Machine {
        hostname: name.to_owned(),
        address: name.to_owned(),
        total,
        gpus: (0..count).map(gpu).collect(),
        ports,
        ..Machine::default()
    }
}

#[derive(Debug)]
pub struct Running {
    pub allocation: Allocation,
    pub started: Time,
    /// When and how it will end; `None` if it never will.
    pub end: Option<(Time, Outcome)>,
}

pub struct Node {
    pub machine: Machine,
    /// What really runs here, whatever any core believes.
    pub running: BTreeMap<LaunchId, Running>,
    pub(crate) core: Agent,
}

impl Node {
    /// The command is `sleep MILLISECONDS [EXIT_CODE]`, or a bare `sleep`. Returns when it will end.
    pub(crate) fn start(&mut self, now: Time, launch: Launch) -> Option<Time> {
        let argument =
            |at: usize| launch.process.command.get(at).and_then(|text| text.parse::<u64>().ok());
        let outcome = Outcome::Exited(argument(2).unwrap_or(0) as i32);
        let ends = argument(1).map(|millis| now + Seconds::from_millis(millis));
        let running = Running {
            allocation: launch.allocation,
            started: now,
            end: ends.map(|at| (at, outcome)),
        };
        self.running.insert(running.allocation.launch, running);
        ends
    }

    /// Returns when it will end, if that is sooner than it would have.
    pub(crate) fn signal(&mut self, now: Time, launch: LaunchId, grace: Seconds) -> Option<Time> {
        let (running, ends) = (self.running.get_mut(&launch)?, now + grace.min(SHUTDOWN));
        running.end.as_ref().is_none_or(|&(at, _)| ends < at).then(|| {
            running.end = Some((ends, Outcome::Signaled(SIGTERM)));
            ends
        })
    }
}

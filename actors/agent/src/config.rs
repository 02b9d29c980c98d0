//! How an agent is set up.

use bus_schema::AgentName;
use bus_schema::internal::Machine;
use tender_host::launcher::{self, LauncherCommand};

#[derive(Debug, Clone)]
pub struct Config {
    pub name: AgentName,
    pub machine: Machine,
    pub run_as: RunAs,
    /// Its `dir` is the agent's folder.
    pub launcher: launcher::Config,
    pub launcher_command: LauncherCommand,
}

/// Which Unix account a task gets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RunAs {
    /// The one that is named as the task's owner.
    Owner { allow_root: bool },
    /// This one, even if it is root.
    Account(String),
    /// The agent's own.
    Agent,
}

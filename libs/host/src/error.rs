use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// What an action of a launch works on, which decides the reason that a task is given for its failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Concern {
    Workdir,
    Volume,
    Container,
    /// The file that the task named for its output.
    OutputFile,
    Account,
    /// Its command, its script or its environment.
    Command,
    /// What the agent provides for every task, such as its sandbox and its pipes.
    Agent,
    /// Any action that names no other concern.
    #[default]
    Isolation,
}

impl Concern {
    pub const fn action(self, text: &str) -> Action<'_> {
        Action { text, concern: self }
    }
}

/// An action's words and its concern. Bare words will do for an action that concerns isolation or no task.
#[derive(Clone, Copy)]
pub struct Action<'a> {
    text: &'a str,
    concern: Concern,
}

impl<'a> From<&'a str> for Action<'a> {
    fn from(text: &'a str) -> Self {
        Concern::Isolation.action(text)
    }
}

/// A named action that failed, with the path and the value that it was working on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct HostError {
    /// Reads after "could not", such as "set the cgroup's memory limit". Agents' folders store it as `step`.
    #[serde(rename = "step")]
    pub action: String,
    /// What the first release stored lacks it.
    #[serde(default)]
    pub concern: Concern,
    pub path: Option<PathBuf>,
    pub value: Option<String>,
    pub cause: String,
    pub errno: Option<i32>,
}

impl HostError {
    pub fn new<'a>(action: impl Into<Action<'a>>, cause: impl Display) -> Self {
        let Action { text, concern } = action.into();
        let cause = cause.to_string();
        Self { action: text.into(), concern, path: None, value: None, cause, errno: None }
    }

    pub fn os<'a>(action: impl Into<Action<'a>>, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        Self { errno: cause.raw_os_error(), ..Self::new(action, cause) }
    }

    pub fn at(self, path: impl AsRef<Path>) -> Self {
        Self { path: Some(path.as_ref().into()), ..self }
    }

    pub fn with_value(self, value: impl Display) -> Self {
        Self { value: Some(value.to_string()), ..self }
    }

    /// Keeps this error, and mentions it if what was tried after it failed differently.
    pub fn then(self, next: Result<(), Self>) -> Self {
        match next {
            Err(later) if later != self => {
                Self { cause: format!("{}; then {later}", self.cause), ..self }
            }
            _ => self,
        }
    }

    pub fn is(&self, errno: i32) -> bool {
        self.errno == Some(errno)
    }
}

impl Display for HostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "could not {}", self.action)?;
        match (&self.path, &self.value) {
            (Some(path), Some(value)) => write!(f, " ({} = {value})", path.display())?,
            (Some(path), None) => write!(f, " ({})", path.display())?,
            (None, Some(value)) => write!(f, " ({value})")?,
            (None, None) => {}
        }
        write!(f, ": {}", self.cause)
    }
}

/// Names the action behind an operating-system error.
pub trait During<T> {
    fn during<'a>(self, action: impl Into<Action<'a>>) -> Result<T, HostError>;
    fn during_at<'a>(
        self,
        action: impl Into<Action<'a>>,
        path: impl AsRef<Path>,
    ) -> Result<T, HostError>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during<'a>(self, action: impl Into<Action<'a>>) -> Result<T, HostError> {
        self.map_err(|cause| HostError::os(action, cause))
    }

    fn during_at<'a>(
        self,
        action: impl Into<Action<'a>>,
        path: impl AsRef<Path>,
    ) -> Result<T, HostError> {
        self.map_err(|cause| HostError::os(action, cause).at(path))
    }
}

/// Turns "no such file" into `None`, and keeps every other error.
pub fn if_present<T>(result: Result<T, HostError>) -> Result<Option<T>, HostError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is(libc::ENOENT) => Ok(None),
        Err(error) => Err(error),
    }
}

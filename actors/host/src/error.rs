use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A named step that failed, with the path and the value that it was working on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct StepError {
    /// Reads after "could not", such as "set the cgroup's memory limit".
    pub step: String,
    pub path: Option<PathBuf>,
    pub value: Option<String>,
    pub cause: String,
    pub errno: Option<i32>,
}

impl StepError {
    pub(crate) fn new(step: &str, cause: impl Display) -> Self {
        Self { step: step.into(), path: None, value: None, cause: cause.to_string(), errno: None }
    }

    pub(crate) fn os(step: &str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        Self { errno: cause.raw_os_error(), ..Self::new(step, cause) }
    }

    pub(crate) fn at(self, path: impl AsRef<Path>) -> Self {
        Self { path: Some(path.as_ref().into()), ..self }
    }

    pub(crate) fn with_value(self, value: impl Display) -> Self {
        Self { value: Some(value.to_string()), ..self }
    }

    /// Keeps this error, and mentions it if what was tried after it failed differently.
    pub(crate) fn then(self, next: Result<(), Self>) -> Self {
        match next {
            Err(later) if later != self => {
                Self { cause: format!("{}; then {later}", self.cause), ..self }
            }
            _ => self,
        }
    }

    pub(crate) fn is(&self, errno: i32) -> bool {
        self.errno == Some(errno)
    }
}

impl Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "could not {}", self.step)?;
        match (&self.path, &self.value) {
            (Some(path), Some(value)) => write!(f, " ({} = {value})", path.display())?,
            (Some(path), None) => write!(f, " ({})", path.display())?,
            (None, Some(value)) => write!(f, " ({value})")?,
            (None, None) => {}
        }
        write!(f, ": {}", self.cause)
    }
}

/// Names the step behind an operating-system error.
pub(crate) trait During<T> {
    fn during(self, step: &str) -> Result<T, StepError>;
    fn during_at(self, step: &str, path: impl AsRef<Path>) -> Result<T, StepError>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, step: &str) -> Result<T, StepError> {
        self.map_err(|cause| StepError::os(step, cause))
    }

    fn during_at(self, step: &str, path: impl AsRef<Path>) -> Result<T, StepError> {
        self.map_err(|cause| StepError::os(step, cause).at(path))
    }
}

/// Turns "no such file" into `None`, and keeps every other error.
pub(crate) fn if_present<T>(result: Result<T, StepError>) -> Result<Option<T>, StepError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is(libc::ENOENT) => Ok(None),
        Err(error) => Err(error),
    }
}

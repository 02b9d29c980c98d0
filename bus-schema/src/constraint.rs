//! Conditions on where a task may run.

use std::fmt;
use std::str::FromStr;

use crate::limits::{MAX_CONSTRAINT_BYTES, MAX_NAME_BYTES};
use crate::v1::{Code, Problem};
use crate::{AgentName, ParseError, quote};

/// `KEY==A|B` or `KEY!=A|B`, on an attribute, `hostname` or `gpu.model`. That text is its JSON too.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Constraint {
    key: String,
    equal: bool,
    values: Vec<String>,
}

impl Constraint {
    pub const HOSTNAME: &str = "hostname";
    pub const GPU_MODEL: &str = "gpu.model";
    /// How many CPUs the agent offers in all.
    pub const CPUS: &str = "machine.cpus";

    #[doc(hidden)]
    pub const IMAGES: &str = "tender.images";

    /// What a want with an image asks of agents.
    #[doc(hidden)]
    pub fn agent_runs_images() -> Self {
        Self { key: Self::IMAGES.into(), equal: true, values: vec!["yes".into()] }
    }

    /// Migrates a stored job or want with an image. The first release ended its constraints with one
    /// that no agent meets.
    #[doc(hidden)]
    pub fn strip_stored_image_guard(constraints: &mut Vec<Self>) {
        constraints.pop_if(|last| last.to_string() == "tender.server==a release with images");
    }

    #[doc(hidden)]
    pub const AGENT: &str = "tender.agent";

    /// What a want's `avoid` asks of agents, in parts that are each short enough to be read back.
    #[doc(hidden)]
    pub fn avoiding(agents: &[AgentName]) -> impl Iterator<Item = Self> {
        agents.chunks(MAX_CONSTRAINT_BYTES / (MAX_NAME_BYTES + 2)).map(|agents| {
            let values = agents.iter().map(AgentName::to_string).collect();
            Self { key: Self::AGENT.into(), equal: false, values }
        })
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn values(&self) -> &[String] {
        &self.values
    }

    /// Whether one of its values stands for what an agent or a GPU has under its key.
    pub fn matches(&self, value: &str, actual: &str) -> bool {
        match self.key.as_str() {
            Self::GPU_MODEL => has_words(actual, value),
            Self::HOSTNAME => {
                let first_label = actual.split('.').next().unwrap_or(actual);
                value.eq_ignore_ascii_case(actual) || value.eq_ignore_ascii_case(first_label)
            }
            _ => actual == value,
        }
    }

    fn names(&self, actual: &str) -> bool {
        self.values.iter().any(|value| self.matches(value, actual))
    }

    /// Whether an agent or GPU whose value for the key is `actual` passes. One with no value equals nothing.
    pub fn allows(&self, actual: Option<&str>) -> bool {
        actual.is_some_and(|actual| self.names(actual)) == self.equal
    }

    /// For `hostname`, under which an agent answers to its listed name too, and for [`Self::AGENT`].
    pub fn allows_agent(&self, name: &AgentName, hostname: &str) -> bool {
        let names_host = self.key == Self::HOSTNAME && self.names(hostname);
        (names_host || self.names(name.as_str())) == self.equal
    }

    /// What was probably meant, if a value holds a comma.
    pub fn without_commas(&self) -> Option<Self> {
        let parts = self.values.iter().flat_map(|value| value.split(',')).map(str::trim);
        let values: Vec<_> = parts.filter(|part| !part.is_empty()).map(String::from).collect();
        (values != self.values && !values.is_empty()).then(|| Self { values, ..self.clone() })
    }

    /// The warning for a constraint that has [`Self::without_commas`].
    pub fn doubt(&self) -> Option<Problem> {
        let (own, meant) = (quote(&self.to_string()), quote(&self.without_commas()?.to_string()));
        let message = format!(
            "in the constraint {own} a comma is part of the value: for several, write {meant}"
        );
        Some(Problem::new(Code::DoubtfulConstraint, message))
    }
}

/// By whole words in any case, so that `a10` matches "NVIDIA A10" and not "NVIDIA A100-SXM4".
fn has_words(model: &str, wanted: &str) -> bool {
    fn words(text: &str) -> impl Iterator<Item = &str> {
        text.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty())
    }
    words(wanted).next().is_some()
        && words(wanted).all(|word| words(model).any(|own| own.eq_ignore_ascii_case(word)))
}

impl FromStr for Constraint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let invalid =
            |why: &str| ParseError(format!("{} is not a valid constraint: {why}", quote(text)));
        let form = "write KEY==A|B or KEY!=A|B";
        if text.len() > MAX_CONSTRAINT_BYTES {
            return Err(invalid(&format!("it is longer than {MAX_CONSTRAINT_BYTES} bytes")));
        }
        let (key, rest) = text.split_at(text.find(['=', '!']).ok_or_else(|| invalid(form))?);
        let (equal, values) = match rest.split_at_checked(2) {
            Some(("==", values)) => (true, values),
            Some(("!=", values)) => (false, values),
            _ => return Err(invalid(form)),
        };
        let values: Vec<String> = values.split('|').map(|value| value.trim().to_owned()).collect();
        if key.trim().is_empty() || values.iter().any(String::is_empty) {
            return Err(invalid(form));
        }
        Ok(Self { key: key.trim().to_owned(), equal, values })
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.key, if self.equal { "==" } else { "!=" }, self.values.join("|"))
    }
}

serde_as_text!(Constraint);

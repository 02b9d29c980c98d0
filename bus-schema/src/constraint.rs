//! Conditions on where a task may run.

use std::fmt;
use std::str::FromStr;

use crate::limits::MAX_CONSTRAINT_BYTES;
use crate::{ParseError, quote};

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

    #[doc(hidden)]
    pub const IMAGES: &str = "tender.images";

    /// What a want with an image asks of agents. An allocator of an earlier release finds none.
    #[doc(hidden)]
    pub fn agent_runs_images() -> Self {
        Self { key: Self::IMAGES.into(), equal: true, values: vec!["yes".into()] }
    }

    /// No agent meets this. It is stored beside an `image`, for releases that would pass over that.
    #[doc(hidden)]
    pub fn server_knows_images() -> Self {
        let values = vec!["a release with images".into()];
        Self { key: "tender.server".into(), equal: true, values }
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// Whether an agent or GPU whose value for the key is `actual` passes. One with no value equals nothing.
    pub fn allows(&self, actual: Option<&str>) -> bool {
        let same = |actual: &str, value: &str| {
            if self.key == Self::GPU_MODEL { has_words(actual, value) } else { actual == value }
        };
        actual.is_some_and(|actual| self.values.iter().any(|value| same(actual, value)))
            == self.equal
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

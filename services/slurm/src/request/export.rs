//! `--export`: which of our variables a job or a step gets.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

pub type Variables = BTreeMap<String, String>;

#[derive(Debug, PartialEq)]
pub struct Export {
    pub is_all: bool,
    /// `NIL` does without those of a login too.
    pub is_nil: bool,
    named: Variables,
}

impl Export {
    pub fn read(text: &str) -> Result<Self> {
        let (mut export, mut quote) =
            (Self { is_all: false, is_nil: false, named: Variables::new() }, None);
        let is_divider = |letter: char| {
            if quote.take_if(|open| *open == letter).is_none() && quote.is_none() {
                quote = "\"'".contains(letter).then_some(letter);
            }
            letter == ',' && quote.is_none()
        };
        for part in text.split(is_divider).filter(|part| !part.is_empty()) {
            match (part.split_once('='), part.to_uppercase().as_str()) {
                (Some((name, value)), _) => {
                    ensure!(!name.is_empty(), "a variable needs a name");
                    let unquoted = |mark| value.strip_prefix(mark)?.strip_suffix(mark);
                    let value = unquoted('"').or(unquoted('\'')).unwrap_or(value);
                    export.named.insert(name.into(), value.into());
                }
                (_, "ALL") => export.is_all = true,
                (_, "NIL") => export.is_nil = true,
                (_, "NONE") => {}
                _ => export.named.extend(std::env::var(part).map(|value| (part.into(), value))),
            }
        }
        Ok(export)
    }

    pub fn names(&self) -> Vec<String> {
        self.named.keys().cloned().collect()
    }

    /// Slurm's own variables always pass.
    pub fn apply(&self, mut env: Variables) -> Variables {
        env.retain(|name, _| self.is_all || name.starts_with("SLURM"));
        env.extend(self.named.clone());
        env
    }
}

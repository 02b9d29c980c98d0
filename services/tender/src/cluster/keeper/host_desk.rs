//! Gives the NATS hosts their files. It takes no lock, since every change waits for them to fetch it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::wire::{Question, digest};
use crate::cluster::setup::{STATE_FILE, State, nats_config};

/// They ask all the time, so nothing is worked out again until the state's file has changed.
#[derive(Default)]
pub struct HostDesk {
    source: Vec<u8>,
    pub state: State,
    /// By host: the folder that it asked for, the answer, and that one's digest.
    answers: BTreeMap<String, (PathBuf, String, Vec<u8>)>,
}

impl HostDesk {
    pub fn refresh(&mut self, dir: &std::path::Path) -> Result<()> {
        let source = std::fs::read(dir.join(STATE_FILE))?;
        if source != self.source {
            *self = Self { source, state: State::read(dir)?, ..Self::default() };
        }
        Ok(())
    }

    pub fn answer(&mut self, question: Question) -> Result<String> {
        let Question::HostFiles { id, dir, digest: theirs } = question else {
            bail!("a NATS host may not ask that")
        };
        let (dir, text, ours) = match self.answers.remove(&id).filter(|it| it.0 == dir) {
            Some(known) => known,
            None => {
                let host = self.state.all_hosts().find(|host| host.id() == id);
                let host = host.context("this folder is not named as one of the NATS hosts' is")?;
                let users = nats_config::users(&self.state)?;
                let text =
                    serde_json::to_string(&nats_config::files(&self.state, host, &dir, &users)?)?;
                let ours = digest(&text);
                (dir, text, ours)
            }
        };
        let answer = if theirs == ours { String::new() } else { text.clone() };
        self.answers.insert(id, (dir, text, ours));
        Ok(answer)
    }
}

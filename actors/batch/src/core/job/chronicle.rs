//! What has happened to a job, in bounded memory: its changes, and its latest attempts.

use std::collections::VecDeque;

use bus_schema::internal::Time;
use bus_schema::v1::{Attempt, AttemptSummary, JobEvent};
use bus_schema::{AgentName, UserName};

use super::Live;

const MAX_EVENTS: usize = 64;
const MAX_ATTEMPTS: usize = 32;
const MAX_TOKENS: usize = 8;
const MESSAGE_BYTES: usize = 200;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Chronicle {
    pub events: Vec<JobEvent>,
    pub attempts: Vec<AttemptSummary>,
    /// Of the latest changes.
    tokens: VecDeque<String>,
}

impl Chronicle {
    pub fn note(&mut self, at: Time, message: String, by: Option<&UserName>) {
        if self.events.len() == MAX_EVENTS {
            // The first is the submit.
            self.events.remove(1);
        }
        let mut event = JobEvent::new(at.0, message);
        event.by = by.cloned();
        // Most jobs have one or two, for as long as they wait.
        self.events.reserve_exact(1);
        self.events.push(event);
    }

    pub fn note_token(&mut self, token: &str) {
        self.tokens.push_front(token.to_owned());
        self.tokens.truncate(MAX_TOKENS);
    }

    pub fn has_token(&self, token: &String) -> bool {
        self.tokens.contains(token)
    }

    /// Takes an attempt's start or its end.
    pub fn note_attempt(&mut self, at: Time, attempt: &Attempt, live: &Live) {
        let Attempt { index, number, .. } = *attempt;
        let mut summary =
            AttemptSummary::new(index, number, attempt.state.clone(), live.queued_at.0);
        // The news of a start may be late, and that of a short attempt comes only with its end.
        let by_run_time = attempt.run_secs.map(|ran| at.0.saturating_sub(ran.as_millis()));
        let started_at_ms = live.started_at.map(|at| at.0).into_iter().chain(by_run_time).min();
        summary.started_at_ms = started_at_ms.map(|at| at.max(live.launched_at.0));
        summary.ended_at_ms = attempt.verdict.as_ref().map(|_| at.0);
        summary.agent.clone_from(&live.agent);
        summary.launch.clone_from(&attempt.launch);
        summary.verdict.clone_from(&attempt.verdict);
        summary.reason.clone_from(&attempt.reason);
        summary.exit_code = attempt.exit_code;
        summary.message =
            attempt.message[..attempt.message.floor_char_boundary(MESSAGE_BYTES)].into();

        let is_its_start = |it: &&mut AttemptSummary| it.index == index && it.verdict.is_none();
        if let Some(known) = self.attempts.iter_mut().find(is_its_start) {
            return *known = summary;
        }
        if self.attempts.len() == MAX_ATTEMPTS {
            let oldest_ended = self.attempts.iter().position(|it| it.verdict.is_some());
            self.attempts.remove(oldest_ended.unwrap_or(MAX_ATTEMPTS - 1));
        }
        self.attempts.push(summary);
    }

    /// Of the last so many attempts.
    pub fn last_agents(&self, attempts: usize) -> impl Iterator<Item = &AgentName> {
        self.attempts.iter().rev().filter_map(|it| it.agent.as_ref()).take(attempts)
    }
}

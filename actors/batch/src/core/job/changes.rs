//! Applying an entry of the log to its job, and putting it in words for the job's history.

use bus_schema::v1::{JobReason, JobState, Reason};

use super::{ATTEMPT_BYTES, Job};
use crate::core::change::{Change, Entry, Requested, SpecUpdate};

impl Job {
    pub fn apply(&mut self, entry: &Entry) {
        let (at, request) = (entry.at_ms, entry.request.as_deref());
        self.live_by_want.retain(|_, live| *live > 0);
        self.tell_history(entry);
        match &entry.change {
            Change::Submitted(_) => {}
            Change::Returned { index } => self.take_back(*index),
            Change::Launched { indexes, agents, ahead } => {
                self.ahead.waiting.extend(indexes.iter().filter(|_| *ahead));
                let mut agents = agents.iter().cycle().cloned();
                indexes.iter().for_each(|index| self.launch(at, index, agents.next()));
            }
            Change::Attempt(attempt) => self.note(at, attempt),
            Change::AvoidanceEnded {} => self.avoidance.end(),
            Change::Cancelled {} => {
                self.cancelled = true;
                self.cancellation = request.and_then(|it| self.cancellation_by(it, "it"));
            }
            Change::IndexesCancelled { indexes } => {
                self.cancel_indexes(indexes);
                let newer = request.and_then(|it| self.cancellation_by(it, "some of it"));
                self.cancellation = newer.or(self.cancellation.take());
            }
            Change::ImagePinned { digest } => self.image_digest = Some(digest.clone()),
            Change::Released { outcome } => {
                self.is_deferred = false;
                self.earlier_outcome.clone_from(outcome);
                self.waiting_since = at;
                self.queued_at = at;
            }
            Change::DependencyFailed { job, state } => {
                let message = match state {
                    JobState::Finished => {
                        format!("it was to run only if job {job} failed, which finished")
                    }
                    JobState::Cancelled => {
                        format!("it was to run after job {job}, which was cancelled")
                    }
                    _ => format!("it was to run after job {job}, which {state}"),
                };
                self.cancelled = true;
                self.cancellation = Some((JobReason::DependencyFailed, message));
            }
            Change::Held {} => self.held_by = request.map(|it| it.by.clone()),
            // It gains no age on hold.
            Change::HoldEnded {} => {
                (self.held_by, self.backed_up) = (None, None);
                self.waiting_since = at;
                self.queued_at = at;
            }
            Change::Requeued { indexes } => {
                for (&index, live) in &mut self.live {
                    live.requeued |= indexes.as_ref().is_none_or(|it| it.contains(index));
                }
            }
            Change::Stalled { index: culprit, message } => {
                let is_gang = self.is_gang();
                for (index, live) in
                    self.live.iter_mut().filter(|(it, _)| is_gang || *it == culprit)
                {
                    let reason =
                        if index == culprit { Reason::Stalled } else { Reason::GangFailed };
                    live.stalled = Some(Box::new((reason, message.clone())));
                }
                self.log_bytes += ATTEMPT_BYTES;
            }
            Change::Updated(update) => self.update(update),
            &Change::Restored { backed_up, skipped_launches } => {
                self.held_by.get_or_insert(self.submission.user.clone());
                (self.backed_up, self.skipped_launches) = (Some(backed_up), skipped_launches);
                // Tasks that were launched since count against its old want, and could fill it.
                let first = self.want.as_str().split("-restored").next().unwrap_or_default();
                if let Ok(want) = format!("{first}-restored{skipped_launches}").parse() {
                    self.move_to(want);
                }
            }
        }
        if self.ended_at.is_none() && self.live.is_empty() && self.queued() == 0 {
            self.ended_at = Some(at);
            self.again.clear();
            self.avoidance.close();
            self.setback = None;
            self.chronicle.note(at, format!("ended as {}", self.outcome().0), None);
        }
    }

    fn update(&mut self, update: &SpecUpdate) {
        let SpecUpdate { name, priority, time_limit_secs, may_exceed_role, resources, want } =
            update.clone();
        let spec = &mut self.submission.spec;
        spec.name = name.or(spec.name.take());
        spec.priority = priority.unwrap_or(spec.priority);
        if let Some(resources) = resources {
            spec.resources = resources;
        }
        if time_limit_secs.is_some() {
            spec.time_limit_secs = time_limit_secs;
            self.may_exceed_role = may_exceed_role;
            for live in self.live.values_mut() {
                live.extend_to = live.extend_to.max(time_limit_secs);
            }
        }
        if let Some(want) = want {
            self.move_to(want);
        }
    }

    fn cancellation_by(&self, request: &Requested, what: &str) -> Option<(JobReason, String)> {
        let message = with_reason(format!("{} cancelled {what}", request.by), Some(request));
        let is_news = request.by != self.submission.user || request.reason.is_some();
        is_news.then_some((JobReason::CancelRequested, message))
    }

    fn tell_history(&mut self, entry: &Entry) {
        let request = entry.request.as_deref();
        let message = match &entry.change {
            Change::Submitted(submission) => {
                return self.chronicle.note(
                    entry.at_ms,
                    "submitted".into(),
                    Some(&submission.user),
                );
            }
            Change::Cancelled {} => "cancelled".into(),
            Change::IndexesCancelled { indexes } => {
                format!("indexes {:.200} cancelled", indexes.to_string())
            }
            Change::Released { .. } => "free to start".into(),
            Change::Held {} => "held".into(),
            Change::HoldEnded {} => "released".into(),
            Change::Requeued { indexes: None } => "requeued".into(),
            Change::Requeued { indexes: Some(indexes) } => {
                format!("indexes {:.200} requeued", indexes.to_string())
            }
            Change::Stalled { message, .. } => message.clone(),
            Change::Updated(update) => describe(update),
            Change::Restored { .. } => "restored from a backup, and held".into(),
            _ => return,
        };
        if let Some(request) = request {
            self.changes += 1;
            self.log_bytes += ATTEMPT_BYTES;
            request.token.iter().for_each(|token| self.chronicle.note_token(token));
        }
        self.chronicle.note(entry.at_ms, with_reason(message, request), request.map(|it| &it.by));
    }
}

fn with_reason(message: String, request: Option<&Requested>) -> String {
    match request.and_then(|it| it.reason.as_ref()) {
        Some(reason) => format!("{message}: {reason}"),
        None => message,
    }
}

fn describe(update: &SpecUpdate) -> String {
    let parts = [
        update.name.as_ref().map(|name| format!("name set to {name}")),
        update.priority.map(|priority| format!("priority set to {priority}")),
        update.time_limit_secs.map(|limit| format!("time limit set to {limit}")),
        update.resources.as_ref().map(|resources| format!("resources set to {resources}")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if parts.is_empty() { "updated, with no change".into() } else { parts.join("; ") }
}

//! What a task's updates mean for its job.

use bus_schema::v1::{Attempt, Reason, TaskState, Update};

use super::job::Job;
use super::stalls::Activity;
use super::start_failures::Undecided;
use super::task::{TaskKey, failed_to_start, never_began};
use super::{Change, Core, Effect, OutputToKeep};

/// These keep a job's failures within one message, however JSON escapes them.
const MAX_MESSAGE_BYTES: usize = 2048;
const MAX_TAIL_BYTES: usize = 4096;

impl<C> Core<C> {
    pub(super) fn on_updates(&mut self, updates: Vec<Update>) {
        let (mut strays, mut undecided) = (Vec::new(), Undecided::new());
        for update in updates {
            let key = TaskKey::read(update.task.as_str());
            if let Some(key) = key.filter(|&key| self.needs_another_agent(key, &update)) {
                undecided.entry(key.job).or_default().insert(key, update);
                continue;
            }
            if update.is_final {
                self.session.acks.insert(update.task.clone(), update.version);
            }
            let Some(key) = key else { continue };
            let runs = update.state == TaskState::Running;
            let is_unknown =
                !self.queue.jobs.contains_key(&key.job) && !self.removals.contains(key.job);
            if is_unknown || self.is_from_lost_log(key) {
                // The log may have been lost, and a missing record kills nothing.
                self.queue.reserve(key.job);
                if update.is_final {
                    self.orphans.remove(&key);
                } else {
                    self.orphans.insert(key);
                }
            } else if !self.note_update(key, update, false) && runs {
                // It was given up for lost, and its index has moved on.
                strays.push(key);
            }
        }
        self.kill(&strays);
        self.seek_other_agents(undecided);
    }

    /// Tells whether the task was live. `may_go_elsewhere` is whether it failed to start, and another
    /// agent is known to fit it.
    pub(super) fn note_update(
        &mut self,
        key: TaskKey,
        update: Update,
        may_go_elsewhere: bool,
    ) -> bool {
        let Some(job) = self.queue.jobs.get_mut(&key.job) else { return false };
        let live = job.live.get_mut(&key.index).filter(|live| live.tries.launch() == key.launch);
        let Some(live) = live else { return false };
        live.is_heard_of = true;
        live.is_unreachable = update.state == TaskState::Unreachable;
        live.time_limit = update.time_limit_secs.or(live.time_limit);
        let is_pulling = update.state == TaskState::Staging && !update.message.is_empty();
        live.pulling = is_pulling.then(|| update.message.clone());
        live.activity = Activity::of(&update, self.now);
        live.gpu_idle = live.gpu_idle.max(update.gpu_idle_secs);
        live.gpu_share = update.gpu_share.or(live.gpu_share);
        let (tries, is_final) = (live.tries, update.is_final);
        if is_final || (update.state == TaskState::Running && !live.started) {
            let mut attempt = attempt(key.index, tries.attempt(), update);
            live.own_up(&mut attempt);
            attempt.gpu_share = live.gpu_share;
            attempt.gpu_idle_secs = live.gpu_idle.filter(|_| is_final);
            if live.started && never_began(&attempt) {
                // The proxy may have forgotten a start that the log remembers.
                attempt.reason = Some(Reason::AgentLost);
            }
            if let Some(since) = live.started_at.filter(|_| is_final) {
                // Only its agent measures that, and it may be gone.
                attempt.run_secs.get_or_insert(self.now.since(since));
            }
            let is_avoided = attempt.agent.as_ref().is_some_and(|it| job.avoidance.avoids(it));
            let moves = failed_to_start(&attempt) && (may_go_elsewhere || is_avoided);
            attempt.verdict = is_final.then(|| job.judge(&attempt, tries, moves));
            let is_back = never_began(&attempt) && job.ahead.waiting.contains(&key.index);
            if is_back {
                self.record(key.job, Change::Returned { index: key.index });
                return true;
            }
            let output = OutputToKeep::of(job, &attempt);
            self.record(key.job, Change::Attempt(Box::new(attempt)));
            if key.index == 0 && self.queue.get(&key.job).is_some_and(Job::has_run_its_once) {
                self.kill_doomed(key.job);
            }
            self.effects.extend(output.map(|it| Effect::KeepOutput(Box::new(it))));
        }
        self.end_if_stalled(key.job, key.index);
        true
    }
}

fn attempt(index: u32, number: u32, update: Update) -> Attempt {
    let mut result = update.result();
    result.message.truncate(result.message.floor_char_boundary(MAX_MESSAGE_BYTES));
    let tail = &mut result.stderr_tail;
    let kept = if result.state == TaskState::Finished { 0 } else { MAX_TAIL_BYTES };
    tail.drain(..tail.ceil_char_boundary(tail.len().saturating_sub(kept)));

    let mut attempt = Attempt::new(index, number, update.state);
    attempt.set_result(result);
    attempt.agent = update.agent;
    attempt.launch = update.launch;
    attempt.gpus = update.gpus;
    attempt.ports = update.ports;
    attempt.time_limit_secs = update.time_limit_secs;
    attempt
}

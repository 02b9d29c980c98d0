//! Tasks whose agent is silent. They may well be running, so as a rule they are waited for.

use bus_schema::Seconds;
use bus_schema::internal::Time;
use bus_schema::internal::timing::{AGENT_LOST_AFTER, LAUNCH_WINDOW, TIME_LIMIT_MARGIN};
use bus_schema::v1::{Cause, DEFAULT_GRACE, Finding};

use super::job::{Job, Live};

impl Job {
    /// When its time limit will have ended it, even with its agent down.
    fn surely_over_at(&self, live: &Live) -> Option<Time> {
        let grace = self.submission.spec.grace_secs.unwrap_or(DEFAULT_GRACE);
        Some(live.launched_at + LAUNCH_WINDOW + live.longest_limit()? + grace + TIME_LIMIT_MARGIN)
    }

    /// Whether another attempt could overlap this one, and must not, if its agent were given up.
    pub fn awaits_agent_of(&self, live: &Live, now: Time) -> bool {
        let spec = &self.submission.spec;
        let may_overlap = spec.preemptible || spec.requeue_lost || live.requeued;
        let is_last = self.is_cancelled() || live.cancelled;
        !may_overlap && !is_last && self.surely_over_at(live).is_none_or(|over| now < over)
    }

    pub fn explain_silence(&self, now: Time) -> Option<Finding> {
        let mut silent = self.live.values().filter(|live| live.is_unreachable);
        let live = silent.next()?;
        let agent = live.agent.as_ref().map_or("AGENT", |agent| agent.as_str());
        let what = match silent.count() {
            0 => format!("its task cannot be reached, and may still be running on agent {agent}"),
            more => format!(
                "{} of its tasks cannot be reached, and may still be running, as on agent {agent}",
                more + 1
            ),
        };
        let until = match (self.awaits_agent_of(live, now), self.surely_over_at(live)) {
            (false, _) => format!(", or has been silent for {AGENT_LOST_AFTER}"),
            (true, None) => String::new(),
            (true, Some(over)) => format!(
                ", or else for the later of two times: when the agent has been silent for \
                 {AGENT_LOST_AFTER}, and in {}, when the time limit has surely ended the task",
                Seconds::new(over.since(now).as_millis() / 1000)
            ),
        };
        let fate = if self.is_cancelled() { "was cancelled, and waits" } else { "waits" };
        let message = format!(
            "{what}. The job {fate} until that agent returns{until}. If the machine is down for \
             good, an administrator can run `tender forget {agent}`"
        );
        Some(Finding::new(Cause::Unreachable, message))
    }
}

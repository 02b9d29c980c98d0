//! What agents say of running tasks: idle GPUs, stalls, and too much of a shared GPU's memory.
//!
//! An agent sees only its own tasks, and one member of a gang may well rest while another works. So a gang
//! is stalled only when all its members stand still. None of this is stored but the decision to end an attempt.

use bus_schema::Seconds;
use bus_schema::internal::Time;
use bus_schema::v1::{
    Attempt, Cause, Finding, JobId, Posture, Reason, Standstill, TaskState, Update,
};

use super::job::{Job, Live};
use super::{Change, Core};

/// After a stall, a job is tried so often again even if it has fewer retries.
pub const STALL_RETRIES: u32 = 2;

/// The last that was heard of a running task, and when.
#[derive(Debug, Clone, PartialEq)]
pub struct Activity {
    heard: Time,
    idle: Option<Seconds>,
    standstill: Option<Standstill>,
    warning: String,
}

impl Activity {
    pub fn of(update: &Update, heard: Time) -> Option<Box<Self>> {
        let Update { idle_secs, standstill, message, .. } = update;
        let has_any = idle_secs.is_some() || standstill.is_some() || !message.is_empty();
        (update.state == TaskState::Running && has_any).then(|| {
            Box::new(Self {
                heard,
                idle: *idle_secs,
                standstill: standstill.clone(),
                warning: message.clone(),
            })
        })
    }
}

/// Tasks that stand still together.
pub struct Stall<'a> {
    /// The one that is the likeliest cause.
    index: u32,
    live: &'a Live,
    posture: &'a Posture,
    /// As long as all of them are known to have done so.
    pub secs: Seconds,
    /// There are others, and they are in the same posture.
    is_like_the_others: bool,
}

impl Stall<'_> {
    /// A pause may be for a slow service, and a wait in the kernel for a large checkpoint to reach its disk.
    fn has_lasted(&self) -> bool {
        self.secs
            >= Seconds::new(match self.posture {
                Posture::Stopped => 30,
                Posture::Blocked => 600,
                _ => 90,
            })
    }

    /// A notebook sleeps too, and is only idle.
    pub fn is_remarkable(&self, job: &Job) -> bool {
        let others_wait = job.is_gang() && job.live.len() > 1 && !self.is_like_the_others;
        *self.posture != Posture::Asleep || others_wait
    }

    fn describe(&self, job: &Job) -> String {
        let agent = self.live.agent.as_ref().map_or("its agent", |agent| agent.as_str());
        let (index, secs) = (self.index, whole(self.secs));
        let what = match self.posture {
            Posture::Stopped => "has a process that is stopped",
            Posture::Blocked => "has a process that waits in the kernel, as for a disk or a driver",
            Posture::Spinning => {
                "has a GPU that is busy and moves no data, as in a collective that never ends"
            }
            _ => "uses neither CPUs nor GPUs",
        };
        let who = match job.submission.spec.array {
            Some(_) => format!("index {index} on {agent}"),
            None if !job.is_gang() || job.live.len() == 1 => format!("its task on {agent}"),
            None if self.is_like_the_others => "each of its ranks".into(),
            None => format!("the others wait for rank {index} on {agent}, which"),
        };
        format!("it has made no progress for {secs}: {who} {what}")
    }
}

fn whole(time: Seconds) -> Seconds {
    Seconds::new(time.as_millis() / 1000)
}

fn stall_of<'a>(
    tasks: impl Iterator<Item = (&'a u32, &'a Live)>,
    not_before: Option<Time>,
) -> Option<Stall<'a>> {
    let still = |(&index, live): (&u32, &'a Live)| {
        let activity = live.activity.as_ref()?;
        let Standstill { posture, secs, .. } = activity.standstill.as_ref()?;
        let secs = not_before.map_or(*secs, |at| activity.heard.since(at).min(*secs));
        Some((posture, secs, index, live))
    };
    let all: Vec<_> = tasks.map(still).collect::<Option<_>>()?;
    let &(posture, _, index, live) = all.iter().min_by_key(|it| it.0)?;
    let secs = all.iter().map(|it| it.1).min()?;
    let is_like_the_others = all.len() > 1 && all.iter().all(|it| it.0 == posture);
    Some(Stall { index, live, posture, secs, is_like_the_others }).filter(Stall::has_lasted)
}

impl Job {
    /// That of its gang, or else of this task.
    fn stall_at(&self, index: u32) -> Option<Stall<'_>> {
        match self.is_gang() {
            // They may have waited for a member that worked until it ended.
            true => stall_of(self.live.iter(), self.member_ended_at),
            false => stall_of(self.live.get_key_value(&index).into_iter(), None),
        }
    }

    /// The longest that is worth telling of.
    pub fn stall(&self) -> Option<Stall<'_>> {
        let indexes = self.live.keys().take(if self.is_gang() { 1 } else { usize::MAX });
        let stalls = indexes.filter_map(|&index| self.stall_at(index));
        stalls.filter(|it| it.is_remarkable(self)).max_by_key(|it| it.secs)
    }

    /// For how long the GPUs of all its running tasks have been idle.
    pub fn idle_for(&self, now: Time) -> Option<Seconds> {
        let idle = |live: &Live| {
            let activity = live.activity.as_ref()?;
            Some(whole((now + activity.idle?).since(activity.heard)))
        };
        self.live.values().map(idle).try_fold(None, |least: Option<Seconds>, it| {
            Some(least.into_iter().chain([it?]).min())
        })?
    }

    pub fn explain_activity(&self, now: Time) -> impl Iterator<Item = Finding> {
        let stalled = self.stall().map(|stall| {
            let fate = match self.submission.spec.stall_timeout_secs {
                Some(timeout) => format!("The attempt is ended after {timeout} of that"),
                None => "`tender requeue` starts it again, as --stall-timeout would".into(),
            };
            Finding::new(Cause::Stalled, format!("{}. {fate}", stall.describe(self)))
        });
        let idle = self.idle_for(now).filter(|_| stalled.is_none()).map(|idle| {
            let message = format!(
                "its GPUs have been idle for {idle}: cancel it if it no longer needs them. If its role \
                 has an idle GPU timeout, which `tender roles` shows, it is then ended for work that waits"
            );
            Finding::new(Cause::GpuIdle, message)
        });
        let mut activities = self.live.values().filter_map(|live| live.activity.as_ref());
        let warned = activities.find(|it| !it.warning.is_empty());
        let warning = warned.map(|it| Finding::new(Cause::GpuMemory, it.warning.clone()));
        [warning, stalled, idle].into_iter().flatten()
    }
}

impl Live {
    /// To its agent, a task that is ended for a stall was only killed.
    pub fn own_up(&self, attempt: &mut Attempt) {
        if let Some((reason, message)) = self.stalled.as_deref()
            && matches!(attempt.reason, Some(Reason::KillRequested | Reason::GangFailed))
        {
            (attempt.state, attempt.reason) = (TaskState::Failed, Some(reason.clone()));
            attempt.message.clone_from(message);
        }
    }
}

impl<C> Core<C> {
    /// After news of this task.
    pub(super) fn end_if_stalled(&mut self, id: JobId, index: u32) {
        let Some(job) = self.queue.get(&id) else { return };
        let timeout = job.submission.spec.stall_timeout_secs;
        let Some(timeout) = timeout.filter(|_| job.culprit.is_none() && !job.has_run_its_once())
        else {
            return;
        };
        let stall =
            job.stall_at(index).filter(|it| it.secs >= timeout && it.live.stalled.is_none());
        if let Some((index, message)) = stall.map(|it| (it.index, it.describe(job))) {
            self.record(id, Change::Stalled { index, message });
            self.kill_doomed(id);
        }
    }
}

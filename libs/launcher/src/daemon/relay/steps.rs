//! All the later steps of one allocation, and the limits on them.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd};

use bus_schema::v1::MAX_STEP_TASKS;
use tender_host::HostError;
use tender_host::error::During;

use super::Task;
use super::attached::{AttachedStep, Kind};
use super::member::Member;
use super::share::Share;
use super::starting::Starter;
use crate::daemon::sys::{self, Reaped};
use crate::relay::{Answer, StepSpec};

const MAX_STEPS: usize = 1024;
const MAX_EXECS: usize = 16;
const MAX_CONNECTIONS: usize = 32;
/// Above the descriptors that shell scripts use.
const LEAST_CHANNEL: i32 = 20;

#[derive(Default)]
pub(super) struct Steps {
    pub by_name: BTreeMap<String, AttachedStep>,
    /// The last that were closed. A request to start one may still be on its way.
    closed: VecDeque<String>,
    started: u64,
    numbered: u32,
    channel_place: Option<OwnedFd>,
}

impl Steps {
    pub fn next_number(&mut self) -> Answer {
        let Some(next) = self.numbered.checked_add(1) else {
            return Answer::Invalid("the allocation has no more numbers for steps".into());
        };
        Answer::Numbered(std::mem::replace(&mut self.numbered, next))
    }

    pub fn were_none(&self) -> bool {
        self.started == 0
    }

    /// Unless its caller has gone.
    pub fn named(&mut self, name: &str) -> Option<&mut AttachedStep> {
        self.by_name.get_mut(name)?.hear_caller()
    }

    pub fn close(&mut self, name: &str) {
        self.named(name).into_iter().for_each(AttachedStep::hang_up);
        self.closed.truncate(MAX_STEPS);
        self.closed.push_front(name.into());
    }

    pub fn on_reaped(&mut self, reaped: Reaped) {
        let mut steps = self.by_name.values_mut();
        if let Some((task, step)) = steps.find_map(|it| Some((it.task_with_pid(reaped.pid)?, it))) {
            step.on_reaped(task, reaped);
        }
    }

    /// Of the processes of all steps, but not those of `tender exec`.
    pub fn pids(&self) -> Result<Vec<u32>, HostError> {
        let steps = self.by_name.values().filter(|step| step.kind == Kind::Step);
        Ok(steps.map(AttachedStep::pids).collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn count(&self, kind: Kind) -> usize {
        self.by_name.values().filter(|step| step.kind == kind).count()
    }

    pub fn connect(&mut self, task: Task, name: &str, port: u16) -> Answer {
        if self.by_name.contains_key(name) {
            return Answer::Done;
        }
        if self.count(Kind::Connection) >= MAX_CONNECTIONS {
            let message = format!("{MAX_CONNECTIONS} connections to the task are open: close one");
            return Answer::Busy(message);
        }
        match Member::connect(task.first.plan.user.as_ref(), port) {
            Ok(None) => Answer::NotNow("the port takes no more connections just now".into()),
            Ok(Some(member)) => {
                let connection = AttachedStep::new(Kind::Connection, None, vec![member]);
                self.by_name.insert(name.to_owned(), connection);
                Answer::Done
            }
            Err(error) => Answer::Invalid(error.to_string()),
        }
    }

    pub fn start(&mut self, task: Task, spec: &StepSpec) -> Answer {
        let name = &spec.asked.exec;
        if !self.by_name.contains_key(name) {
            if !spec.asked.tasks.is_empty() && self.closed.contains(name) {
                return Answer::Gone;
            }
            match self.admit(task, spec) {
                Ok(step) => drop(self.by_name.insert(name.clone(), step)),
                Err(refusal) => return refusal,
            }
        }
        let tasks: usize = self.by_name.values().map(|step| step.members.len()).sum();
        let Some(step) = self.by_name.get_mut(name).and_then(AttachedStep::hear_caller) else {
            return Answer::Gone;
        };
        let is_due = step.members.is_empty() && !spec.asked.tasks.is_empty();
        let Some(share) = step.share.clone().filter(|_| is_due) else { return Answer::Done };
        if tasks + spec.asked.tasks.len() > MAX_STEP_TASKS {
            return Answer::Waits(format!(
                "an allocation's steps have at most {MAX_STEP_TASKS} tasks"
            ));
        }
        self.started += 1;
        let place = match self.channel_place.take() {
            Some(place) => Ok(place),
            None => sys::reserve_descriptor(LEAST_CHANNEL).during("reserve a descriptor"),
        };
        let started = place.and_then(|place| {
            let channel_place = self.channel_place.insert(place).as_raw_fd();
            Starter { task, spec, share: &share, serial: self.started, channel_place }.start(step)
        });
        started.map_or_else(
            |error| {
                step.hang_up();
                step.kill();
                Answer::Invalid(error.to_string())
            },
            |()| Answer::Done,
        )
    }

    fn admit(&self, task: Task, spec: &StepSpec) -> Result<AttachedStep, Answer> {
        let kind = if spec.is_exec { Kind::Exec } else { Kind::Step };
        match (kind, self.count(kind)) {
            (Kind::Exec, MAX_EXECS..) => {
                let message = format!("{MAX_EXECS} commands are running in the task: end one");
                return Err(Answer::Busy(message));
            }
            (Kind::Step, MAX_STEPS..) => {
                return Err(Answer::Waits(format!("an allocation has at most {MAX_STEPS} steps")));
            }
            _ => {}
        }
        let others = self.by_name.values().filter_map(|step| step.share.as_ref());
        let share = Share::take(&spec.asked, &task.spec.allocation, others)?;
        Ok(AttachedStep::new(kind, Some(share), Vec::new()))
    }
}

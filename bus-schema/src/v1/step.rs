//! Steps: groups of processes that a task's owner starts in its allocation.
//!
//! A step on several machines is a step of one name in each member of a gang.

use std::collections::BTreeMap;

use super::logs::{from_base64, to_base64};
use super::{RegistryAuth, SoftLimits, TerminalSize, Volume};
use crate::Milli;

/// Of one allocation's steps together.
pub const MAX_STEP_TASKS: usize = 1024;

message! {
    pub struct NumberStep { launch: String, ; }
}

message! {
    /// It counts from 0, and is never given twice in one allocation.
    pub struct StepNumber { number: u32, ; }
}

message! {
    /// Takes a share of an allocation, and starts tasks in it. The step is ended once no request has named
    /// it for 10 minutes.
    pub struct StartStep {
        launch: String,
        /// Any short text that the caller has not used in this allocation before. It names the step.
        exec: String,
        ;
        /// Without tasks the step only takes its share. It can be given them later.
        tasks: Vec<StepTask>,
        /// What each task runs. No shell reads it.
        command: Vec<String>,
        /// Replaces the allocation's environment, except the variables that describe its machine.
        env: Option<BTreeMap<String, String>>,
        /// This and the next two are the allocation's if left out.
        workdir: Option<String>,
        umask: Option<u32>,
        soft_limits: Option<SoftLimits>,
        /// This and the next are all that the allocation has, if left out.
        cpus: Option<Milli>,
        gpus: Option<u32>,
        /// It neither waits for its share nor keeps other steps from it.
        overlap: bool,
        /// Each task gets a socket to the caller, and finds its descriptor in the variable of this name.
        channel: Option<String>,
        /// The tasks share a container of this image. Its variables replace those of `env`, its working
        /// folder is the default, and its entrypoint is not run.
        image: Option<String>,
        volumes: Vec<Volume>,
        registry_auth: Option<RegistryAuth>,
        /// If other steps have its share, wait so long for it.
        wait_ms: u64,
    }
}

message! {
    #[derive(Default)]
    pub struct StepTask {
        ;
        /// These are set on top of the step's variables.
        env: BTreeMap<String, String>,
        /// Which of the step's GPUs it is told to use, counted from 0. All if left out.
        gpus: Option<Vec<u32>>,
        /// Its stdin stays open for `write`. Otherwise it is empty.
        stdin: bool,
        pty: Option<TerminalSize>,
        /// This and the next name files that the task opens itself, in the place of output for the caller.
        stdout: Option<String>,
        stderr: Option<String>,
        /// Those files are emptied first.
        truncate: bool,
    }
}

message! {
    #[derive(Default)]
    pub struct StepStarted {
        ;
        /// Set if nothing was done yet, since its share is taken or its image is on its way. Ask again.
        waits_for: Option<String>,
    }
}

message! {
    /// Asks what a step's tasks have done. Tasks whose output is not read have to wait.
    pub struct ReadStep {
        launch: String,
        exec: String,
        ;
        /// How many events the caller has had so far. Those are given up.
        cursor: u64,
        /// If there is nothing to tell, wait so long.
        wait_ms: u64,
    }
}

message! {
    #[derive(Default)]
    pub struct StepNews { ; events: Vec<StepEvent>, }
}

words! {
    StepStream {
        Stdout = "stdout",
        Stderr = "stderr",
        Channel = "channel",
    }
}

message! {
    /// Some output of a task, or its end, which comes after all of its output.
    pub struct StepEvent {
        /// Its place in the step's `tasks`.
        task: u32,
        ;
        stream: Option<StepStream>,
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        data: Vec<u8>,
        /// This and `message` are as in [`super::ExecOutput`].
        exit_code: Option<u8>,
        message: String,
        /// Set if a signal ended the task.
        signal: Option<i32>,
    }
}

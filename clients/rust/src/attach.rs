//! Working with a running task: its stdin, its terminal, and more commands inside it.
//!
//! Each request is tried once, since the caller knows best how long the agent is worth waiting for,
//! and each but a signal may be repeated safely.

use bus_schema::v1::{
    AttachOperation, CloseExec, Connect, Empty, Exec, ExecOutput, GetUse, InputTaken, LogChunk,
    MAX_ATTACH_WAIT_MS, NumberStep, ReadExec, ReadScreen, ReadStep, Resize, SendSignal, StartStep,
    StepNews, StepNumber, StepStarted, TaskUse, WriteInput,
};
use bus_schema::{AgentName, subject};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::Ask;
use crate::{Client, Error};

impl Client {
    pub async fn write_input(
        &self,
        agent: &AgentName,
        write: &WriteInput,
    ) -> Result<InputTaken, Error> {
        self.about_task(agent, AttachOperation::Write, write, write.wait_ms).await
    }

    pub async fn resize(&self, agent: &AgentName, resize: &Resize) -> Result<(), Error> {
        self.about_task::<Empty>(agent, AttachOperation::Resize, resize, 0).await.map(drop)
    }

    /// Starts a command inside a task. Name it in some request at least every 10 s, or it is ended.
    pub async fn exec(&self, agent: &AgentName, exec: &Exec) -> Result<(), Error> {
        self.about_task::<Empty>(agent, AttachOperation::Exec, exec, 0).await.map(drop)
    }

    pub async fn read_exec(&self, agent: &AgentName, read: &ReadExec) -> Result<ExecOutput, Error> {
        self.about_task(agent, AttachOperation::Read, read, read.wait_ms).await
    }

    pub async fn close_exec(&self, agent: &AgentName, close: &CloseExec) -> Result<(), Error> {
        self.about_task::<Empty>(agent, AttachOperation::Close, close, 0).await.map(drop)
    }

    /// Opens a connection to a port of a task's machine, which is then used as a command is.
    pub async fn connect_to_port(&self, agent: &AgentName, connect: &Connect) -> Result<(), Error> {
        self.about_task::<Empty>(agent, AttachOperation::Connect, connect, 0).await.map(drop)
    }

    pub async fn read_screen(
        &self,
        agent: &AgentName,
        read: &ReadScreen,
    ) -> Result<LogChunk, Error> {
        self.about_task(agent, AttachOperation::Screen, read, read.wait_ms).await
    }

    pub async fn signal(&self, agent: &AgentName, signal: &SendSignal) -> Result<(), Error> {
        self.about_task::<Empty>(agent, AttachOperation::Signal, signal, 0).await.map(drop)
    }

    pub async fn task_use(&self, agent: &AgentName, get: &GetUse) -> Result<TaskUse, Error> {
        self.about_task(agent, AttachOperation::Use, get, 0).await
    }

    pub async fn number_step(&self, agent: &AgentName, ask: &NumberStep) -> Result<u32, Error> {
        Ok(self.about_task::<StepNumber>(agent, AttachOperation::NumberStep, ask, 0).await?.number)
    }

    /// Repeat it while the answer has `waits_for`. End the step with [`Self::close_exec`]. Inside a job, the
    /// agent does that if this process dies first.
    pub async fn start_step(
        &self,
        agent: &AgentName,
        step: &StartStep,
    ) -> Result<StepStarted, Error> {
        let close = CloseExec::new(step.launch.clone(), step.exec.clone());
        let subject = subject::attach_request(self.user(), agent, &AttachOperation::Close);
        self.ask_at_exit(&Ask::new(subject, &close)?).await?;
        self.about_task(agent, AttachOperation::Step, step, step.wait_ms).await
    }

    pub async fn read_step(&self, agent: &AgentName, read: &ReadStep) -> Result<StepNews, Error> {
        self.about_task(agent, AttachOperation::ReadStep, read, read.wait_ms).await
    }

    async fn about_task<T: DeserializeOwned>(
        &self,
        agent: &AgentName,
        operation: AttachOperation,
        body: &impl Serialize,
        wait_ms: u64,
    ) -> Result<T, Error> {
        let mut ask = Ask::new(subject::attach_request(self.user(), agent, &operation), body)?;
        ask.who = format!("agent {agent}");
        Ok(self.ask_once(&ask.waiting(wait_ms.min(MAX_ATTACH_WAIT_MS))).await?.body)
    }
}

//! A step from its start to its end: its output, its signals, its MPI and its exit code.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bus_schema::v1::{Code, ReadStep, SendSignal, StepEvent, StepStream, Stream};
use futures_util::StreamExt;
use futures_util::future::{select_all, try_join_all};
use futures_util::stream::FuturesUnordered;
use nix::libc::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tender_cli::terminal::say;
use tender_client::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::input::Sink;
use super::launch::{Step, close, keep_alive};
use super::output::Outputs;
use super::patiently;
use super::pmi::Pmi;
use crate::allocation::Node;
use crate::getopt::Given;
use crate::units;

const POLL_MS: u64 = 2000;
/// Between SIGTERM and SIGKILL, when we end the step.
const GRACE: Duration = Duration::from_secs(10);

/// The tasks of a step, to be signalled.
#[derive(Clone, Copy)]
struct Tasks<'a> {
    client: &'a Client,
    step: &'a str,
    nodes: &'a [(Node, Vec<u32>)],
}

pub async fn run(client: &Client, given: &Given, step: Step) -> Result<u8> {
    let Step { name, nodes, has_pmi, input, outputs } = step;
    let tasks = Tasks { client, step: &name, nodes: &nodes };
    let feed = async {
        input.pass_on(client, &name, &nodes).await?;
        pending().await
    };
    let follow = async { Session::new(tasks, given, outputs, has_pmi)?.follow().await };
    let code = tokio::select! {
        // Raw mode comes before the first output.
        biased;
        failure = tasks.pass_signals_on() => failure.map(|never| match never {}),
        failure = feed => failure,
        code = follow => code,
        // For the time in which our output is not read.
        never = keep_alive(client, nodes.iter().map(|(node, _)| node), &name) => match never {},
    };
    close(client, nodes.iter().map(|(node, _)| node), &name).await;
    code
}

impl Tasks<'_> {
    async fn signal(self, number: i32) -> Result<()> {
        let signal = number.to_string().parse()?;
        let send = async |(node, _): &(Node, _)| {
            let mut send = SendSignal::new(node.launch.clone(), signal);
            send.exec = Some(self.step.into());
            match patiently(|| self.client.signal(&node.name, &send)).await {
                Err(error) if error.code() != Some(Code::NotFound) => Err(error),
                _ => Ok(()),
            }
        };
        try_join_all(self.nodes.iter().map(send)).await?;
        Ok(())
    }

    /// A second Ctrl-C kills.
    async fn pass_signals_on(self) -> Result<Infallible> {
        let numbers = [SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGQUIT, SIGHUP];
        let numbers: Vec<_> = numbers
            .into_iter()
            .filter(|&it| it != SIGHUP || !tender_cli::interrupts::is_ignored(SignalKind::hangup()))
            .collect();
        let caught = numbers.iter().map(|&number| signal(SignalKind::from_raw(number)));
        let (mut caught, mut was_interrupted) = (caught.collect::<Result<Vec<_>, _>>()?, false);
        loop {
            let (_, at, _) = select_all(caught.iter_mut().map(|it| Box::pin(it.recv()))).await;
            let is_second = numbers[at] == SIGINT && std::mem::replace(&mut was_interrupted, true);
            self.signal(if is_second { SIGKILL } else { numbers[at] }).await?;
        }
    }

    async fn read(self, place: usize, cursor: u64) -> Result<(usize, u64, Vec<StepEvent>)> {
        let node = &self.nodes[place].0;
        let mut read = ReadStep::new(node.launch.clone(), self.step.into());
        (read.cursor, read.wait_ms) = (cursor, POLL_MS);
        match patiently(|| self.client.read_step(&node.name, &read)).await {
            Err(error) if error.code() == Some(Code::NotFound) => {
                bail!("the step was ended on {}, as it is when its job ends", node.name)
            }
            news => {
                let events = news
                    .with_context(|| format!("lost sight of the step on {}", node.name))?
                    .events;
                Ok((place, cursor + events.len() as u64, events))
            }
        }
    }
}

struct Session<'a> {
    tasks: Tasks<'a>,
    outputs: Outputs,
    pmi: Pmi,
    /// By rank.
    channels: BTreeMap<u32, Sink>,
    /// How many tasks still run on each node.
    running: Vec<usize>,
    exit_code: u8,
    ends_on_failure: bool,
    /// For the others, once one task has ended.
    patience: Option<Duration>,
    /// What the tasks get next, when and why.
    ending: Option<(Instant, i32, String)>,
    is_being_ended: bool,
}

impl<'a> Session<'a> {
    fn new(tasks: Tasks<'a>, given: &Given, outputs: Outputs, has_pmi: bool) -> Result<Self> {
        let mut channels = BTreeMap::new();
        for (node, ranks) in tasks.nodes.iter().filter(|_| has_pmi) {
            channels.extend(
                (0..)
                    .zip(ranks)
                    .map(|(task, &rank)| (rank, Sink::new(node, tasks.step, task, true))),
            );
        }
        let seconds = given.parsed("wait", units::number)?.filter(|&seconds| seconds > 0);
        let limit = given.parsed("time", units::limit)?.flatten();
        let at_limit = |limit: bus_schema::Seconds| {
            Some((
                Instant::now().checked_add(limit.into())?,
                SIGTERM,
                "the step has reached its time limit".into(),
            ))
        };
        Ok(Self {
            tasks,
            outputs,
            pmi: Pmi::new(&tasks.nodes.iter().map(|(_, ranks)| ranks.clone()).collect::<Vec<_>>()),
            channels,
            running: tasks.nodes.iter().map(|(_, ranks)| ranks.len()).collect(),
            exit_code: 0,
            ends_on_failure: given.get("kill-on-bad-exit").is_some_and(|it| it != "0"),
            patience: seconds.map(|seconds| Duration::from_secs(seconds.into())),
            ending: limit.and_then(at_limit),
            is_being_ended: false,
        })
    }

    async fn follow(mut self) -> Result<u8> {
        let tasks = self.tasks;
        let mut reads: FuturesUnordered<_> =
            (0..tasks.nodes.len()).map(|place| tasks.read(place, 0)).collect();
        loop {
            let due = self.ending.as_ref().map(|(at, ..)| *at);
            let read = tokio::select! {
                read = reads.next() => read,
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    self.end_tasks().await?;
                    continue;
                }
            };
            let Some((place, cursor, events)) = read.transpose()? else {
                return Ok(self.exit_code);
            };
            for event in events {
                self.take(place, event).await?;
            }
            let answers = self.pmi.take_answers();
            let due = self
                .channels
                .iter_mut()
                .filter_map(|(rank, sink)| Some((sink, answers.get(rank)?)));
            try_join_all(due.map(|(sink, bytes)| sink.send(tasks.client, bytes, false))).await?;
            if self.running[place] > 0 {
                reads.push(tasks.read(place, cursor));
            }
        }
    }

    async fn take(&mut self, place: usize, event: StepEvent) -> Result<()> {
        let (node, ranks) = &self.tasks.nodes[place];
        let rank = *ranks
            .get(event.task as usize)
            .context("an agent told of a task that the step lacks")?;
        match event.stream {
            Some(StepStream::Stdout) => {
                self.outputs.write(rank, Stream::Stdout, Some(&event.data)).await?
            }
            Some(StepStream::Stderr) => {
                self.outputs.write(rank, Stream::Stderr, Some(&event.data)).await?
            }
            Some(StepStream::Channel) => {
                if let Err(why) = self.pmi.hear(rank, &event.data) {
                    // The rank goes on until it is ended, and may even finish.
                    self.exit_code = self.exit_code.max(self.pmi.abort_code.unwrap_or(1));
                    self.end_after(Duration::ZERO, format!("task {rank} {why}"));
                }
            }
            _ => {}
        }
        let Some(code) = event.exit_code else { return Ok(()) };
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.outputs.write(rank, stream, None).await?;
        }
        self.running[place] = self.running[place].saturating_sub(1);
        // Once we end the tasks, their codes say nothing of the cause.
        if !self.is_being_ended || self.exit_code == 0 {
            self.exit_code = self.exit_code.max(code);
        }
        if code != 0 {
            let how = match event.signal.map(nix::sys::signal::Signal::try_from) {
                Some(Ok(signal)) if signal as i32 == SIGKILL => {
                    "Killed, by request or for lack of memory".into()
                }
                Some(Ok(signal)) => format!("Ended by {signal}"),
                _ if event.message.is_empty() => format!("Exited with exit code {code}"),
                _ => event.message,
            };
            say(format!("error: {}: task {rank}: {how}", node.name)).await;
        }
        // The other ranks of an MPI program would wait for it for ever.
        if (code != 0 && self.ends_on_failure) || self.pmi.is_awaited(rank, code != 0) {
            self.end_after(Duration::ZERO, format!("task {rank} has ended"));
        } else if let Some(patience) = self.patience {
            self.end_after(patience, format!("a task ended {}s ago", patience.as_secs()));
        }
        Ok(())
    }

    fn end_after(&mut self, delay: Duration, why: String) {
        let at = Instant::now() + delay;
        if !self.is_being_ended && self.ending.as_ref().is_none_or(|(due, ..)| at < *due) {
            self.ending = Some((at, SIGTERM, why));
        }
    }

    async fn end_tasks(&mut self) -> Result<()> {
        let Some((_, signal, why)) = self.ending.take() else { return Ok(()) };
        if self.running.iter().all(|&count| count == 0) {
            return Ok(());
        }
        if !std::mem::replace(&mut self.is_being_ended, true) {
            say(format!("error: ending the step, since {why}")).await;
            self.ending = Some((Instant::now() + GRACE, SIGKILL, why));
        }
        self.tasks.signal(signal).await
    }
}

//! A step's stdin, which all of its tasks get unless one is named.

use anyhow::{Context, Result, ensure};
use bus_schema::quote;
use bus_schema::v1::{Code, WriteInput};
use futures_util::future::try_join_all;
use tender_cli::forward::{Target, forward};
use tender_cli::input::Input;
use tender_client::Client;

use super::patiently;
use crate::allocation::Node;
use crate::getopt::Given;

const WAIT_MS: u64 = 2000;

pub struct Source {
    input: Option<Input>,
    only: Option<u32>,
    has_terminal: bool,
}

/// One task's stdin or channel.
pub struct Sink {
    node: Node,
    write: WriteInput,
    is_closed: bool,
}

impl Sink {
    pub fn new(node: &Node, step: &str, task: u32, is_channel: bool) -> Self {
        let mut write = WriteInput::new(node.launch.clone());
        (write.exec, write.task) = (Some(step.into()), task);
        (write.channel, write.wait_ms) = (is_channel, WAIT_MS);
        Self { node: node.clone(), write, is_closed: false }
    }

    /// Returns once the task has taken it all, or will take no more.
    pub async fn send(&mut self, client: &Client, data: &[u8], is_end: bool) -> Result<()> {
        (self.write.data, self.write.end) = (data.into(), is_end);
        while !self.is_closed {
            match patiently(|| client.write_input(&self.node.name, &self.write)).await {
                Err(error) if error.code() == Some(Code::NotFound) => self.is_closed = true,
                outcome => {
                    let taken = outcome?;
                    let count = taken.offset.saturating_sub(self.write.offset) as usize;
                    self.write.data.drain(..count.min(self.write.data.len()));
                    (self.write.offset, self.is_closed) = (taken.offset, taken.closed);
                }
            }
            if self.write.data.is_empty() {
                break;
            }
        }
        Ok(())
    }
}

impl Source {
    pub fn open(given: &Given) -> Result<Self> {
        let (name, has_terminal) = (given.get("input").unwrap_or("all"), given.has("pty"));
        let only = if has_terminal { Some(0) } else { name.parse().ok() };
        if only.is_none() && !["all", "none"].contains(&name) {
            ensure!(
                !name.contains('%'),
                "Tender does not support a file for each task in --input: redirect in the command"
            );
            let file = std::fs::File::open(name)
                .with_context(|| format!("cannot open {}", quote(name)))?;
            nix::unistd::dup2_stdin(file).context("cannot use --input")?;
        }
        let input =
            Some(Input::open()?).filter(|it| has_terminal || (name != "none" && !it.is_empty()));
        Ok(Self { input, only, has_terminal })
    }

    pub fn is_for(&self, rank: u32) -> bool {
        self.input.is_some() && self.only.is_none_or(|only| only == rank)
    }

    /// Returns once it has all been passed on, or no task takes more.
    pub async fn pass_on(
        self,
        client: &Client,
        step: &str,
        nodes: &[(Node, Vec<u32>)],
    ) -> Result<()> {
        let mut sinks = Vec::new();
        for (node, ranks) in nodes {
            let tasks = (0..).zip(ranks).filter(|(_, rank)| self.is_for(**rank));
            sinks.extend(tasks.map(|(task, _)| Sink::new(node, step, task, false)));
        }
        let Some(mut input) = self.input else { return Ok(()) };
        if self.has_terminal {
            let Node { name: agent, launch } = nodes[0].0.clone();
            let target = Target {
                agent,
                launch,
                exec: Some(step.into()),
                has_terminal: true,
                may_detach: false,
            };
            return forward(client, &target, &mut input).await;
        }
        while sinks.iter().any(|sink| !sink.is_closed) {
            input.fill().await.context("cannot read stdin")?;
            let data = std::mem::take(&mut input.pending);
            try_join_all(sinks.iter_mut().map(|sink| sink.send(client, &data, input.ended)))
                .await?;
        }
        Ok(())
    }
}

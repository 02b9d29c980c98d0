//! `tender forward`.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use bus_schema::v1::{CloseExec, Connect, GetJob, JobId, MAX_INPUT_BYTES, ReadExec, WriteInput};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tender_client::Client;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::client::exec::patiently;
use crate::client::running::{self, Task};
use crate::client::terminal::say;
use crate::client::{connect, exit_code};

const POLL_MS: u64 = 2000;
/// As many as a task takes. More wait to be accepted.
const MAX_CONNECTIONS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    job: JobId,
    /// The port on which the job listens; write LOCAL:PORT for another one here, or 0:PORT for any
    #[arg(value_parser = ports, value_name = "[LOCAL:]PORT")]
    ports: (u16, u16),
    /// Which task of an array or a gang [default: the lowest that is running]
    #[arg(long, value_name = "N")]
    index: Option<u32>,
}

fn ports(text: &str) -> Result<(u16, u16)> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let both = local.parse().ok().zip(remote.parse().ok()).filter(|&(_, remote)| remote > 0);
    both.context("write a port such as 8888, or two such as 9000:8888")
}

pub async fn run(Args { job, ports: (local, port), index }: Args) -> Result<()> {
    let client = &connect().await?;
    let row = client.status(&GetJob::new(job)).await?.job;
    let owner = &row.user;
    anyhow::ensure!(
        owner == client.user(),
        "job {job} belongs to {owner}, and only its owner can reach it"
    );
    running::await_start(client, &row).await?;
    let mut task = running::lowest(client, job, index).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.with_context(|| {
        format!("cannot listen on port {local} here: `tender forward {job} 0:{port}` picks another")
    })?;
    say(format!("{} leads to port {port} of job {job}; Ctrl-C ends that", listener.local_addr()?))
        .await;

    let mut connections = FuturesUnordered::new();
    let mut end = std::pin::pin!(client.wait(job));
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                connections.push(carry(client, task.clone(), port, accepted?.0));
            }
            Some(outcome) = connections.next() => if let Err(error) = outcome {
                say(format!("a connection failed: {error:#}")).await;
                // The job may have moved on to another attempt.
                let (tasks, _) = running::tasks(client, job, index, Default::default()).await?;
                task = tasks.into_iter().next().unwrap_or(task);
            },
            status = &mut end => {
                let code = exit_code(&status?.job)?;
                say(format!("job {job} has ended, with the exit code {code}")).await;
                return Ok(());
            }
        }
    }
}

async fn carry(client: &Client, task: Task, port: u16, mut socket: TcpStream) -> Result<()> {
    let name = nuid::next().to_string();
    let connect = Connect::new(task.launch.clone(), name.clone(), port);
    patiently(|| client.connect_to_port(&task.agent, &connect)).await?;
    socket.set_nodelay(true)?;
    let (from, to) = socket.split();
    let both =
        tokio::try_join!(send(client, &task, &name, from), receive(client, &task, &name, to));
    let closed =
        client.close_exec(&task.agent, &CloseExec::new(task.launch.clone(), name.clone())).await;
    match both {
        // Browsers drop connections as a matter of course.
        Err(error) if error.is::<std::io::Error>() => tracing::debug!(%error, "our side hung up"),
        other => drop(other?),
    }
    Ok(closed?)
}

async fn send(
    client: &Client,
    task: &Task,
    name: &str,
    mut from: impl AsyncRead + Unpin,
) -> Result<()> {
    let (mut write, mut buffer) = (WriteInput::new(task.launch.clone()), vec![0; MAX_INPUT_BYTES]);
    write.exec = Some(name.to_owned());
    write.wait_ms = POLL_MS;
    loop {
        if write.data.is_empty() && !write.end {
            // An empty write now and then keeps the connection once the other side has no more to say.
            let patience = std::time::Duration::from_millis(2 * POLL_MS);
            if let Ok(count) = tokio::time::timeout(patience, from.read(&mut buffer)).await {
                write.data = buffer[..count?].to_vec();
                write.end = write.data.is_empty();
            }
        }
        let taken = patiently(|| client.write_input(&task.agent, &write)).await?;
        if taken.closed {
            return Ok(());
        }
        let count = taken.offset.saturating_sub(write.offset).min(write.data.len() as u64);
        write.data.drain(..count as usize);
        write.offset = taken.offset;
    }
}

async fn receive(
    client: &Client,
    task: &Task,
    name: &str,
    mut to: impl AsyncWrite + Unpin,
) -> Result<()> {
    let mut read = ReadExec::new(task.launch.clone(), name.to_owned());
    read.wait_ms = POLL_MS;
    loop {
        let output = patiently(|| client.read_exec(&task.agent, &read)).await?;
        to.write_all(&output.stdout).await?;
        read.stdout_offset += output.stdout.len() as u64;
        if output.exit_code.is_some() {
            return Ok(to.shutdown().await?);
        }
    }
}

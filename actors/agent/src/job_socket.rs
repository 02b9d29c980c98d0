//! The socket by which the processes of jobs reach the cluster. See [`bus_schema::internal::in_job`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use actix::Recipient;
use async_nats::HeaderMap;
use bus_schema::internal::in_job::{
    OPERATION_HEADER, SocketAnswer, SocketCall, TASK_HEADER, in_job_subject, is_operation,
};
use bus_schema::internal::{LaunchId, agent_inbox};
use bus_schema::limits::MAX_MESSAGE_BYTES;
use bus_schema::v1::{Code, Empty, Problem, Refusal, Reply};
use bus_schema::{AgentName, quote};
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, future};
use nix::sys::resource::{Resource, getrlimit};
use serde_json::value::{RawValue, to_raw_value};
use tender_host::cgroup;
use tender_launcher as launcher;
use tender_runtime::Bus;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::UCred;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::codec::{FramedRead, LinesCodec};
use tracing::{debug, warn};

use crate::AgentError;
use crate::worker::host_id;

const NAME: &str = "socket";
/// And at most half of the agent's descriptors. One account may have half of these.
const MAX_CONNECTIONS: u64 = 4096;
/// Of one account. A step has a few for each of its machines, and each answer may take a whole message.
const MAX_OPEN_CALLS: usize = 1024;
const MAX_CLOSING_CALLS: usize = 4096;
const MAX_CLOSING_BYTES: usize = MAX_MESSAGE_BYTES;
/// Which leaves room for the headers.
const MAX_LINE_BYTES: usize = MAX_MESSAGE_BYTES - 1024;
/// For a connection to say whose it is.
const FIRST_CALL_PATIENCE: Duration = Duration::from_secs(10);
const ANSWER_PATIENCE: Duration = Duration::from_secs(12);
/// For the calls of a caller that has died, while the servers are away.
const CLOSING_PATIENCE: Duration = Duration::from_secs(60);
const CLOSING_PAUSE: Duration = Duration::from_secs(1);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// It has a folder of its own, which containers mount.
pub(crate) fn folder(config: &launcher::Config) -> PathBuf {
    config.dir.join("jobs")
}

pub(crate) fn path(config: &launcher::Config) -> PathBuf {
    folder(config).join(NAME)
}

/// Asks for the live launch of a job's task.
pub(crate) struct FindTask(pub(crate) String);

impl actix::Message for FindTask {
    type Result = Option<LaunchId>;
}

pub(crate) struct JobSocket {
    pub(crate) agent: AgentName,
    pub(crate) bus: Bus,
    pub(crate) launcher: launcher::Config,
    pub(crate) tasks: Recipient<FindTask>,
    pub(crate) has_cgroups: bool,
}

impl JobSocket {
    /// Listens at once. The future serves for as long as it is polled.
    pub(crate) fn open(self) -> Result<impl Future<Output = ()>, AgentError> {
        let (folder, path) = (folder(&self.launcher), path(&self.launcher));
        let listen = || {
            fs::create_dir_all(&folder)?;
            fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
            if fs::exists(&path)? {
                fs::remove_file(&path)?;
            }
            // An address holds only 108 bytes.
            let handle = File::open(&folder)?;
            let listener =
                UnixListener::bind(format!("/proc/self/fd/{}/{NAME}", handle.as_raw_fd()));
            listener.and_then(|it| {
                fs::set_permissions(&path, Permissions::from_mode(0o666)).and(Ok(it))
            })
        };
        let opened = listen().and_then(|it| Ok((it, getrlimit(Resource::RLIMIT_NOFILE)?.0)));
        let (listener, descriptors) = opened.map_err(AgentError::file("listen on", &path))?;
        Ok(self.serve(listener, (descriptors / 2).min(MAX_CONNECTIONS) as usize))
    }

    async fn serve(self, listener: UnixListener, most: usize) {
        let accounts = RefCell::default();
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if connections.len() < most => match accepted {
                    Ok((stream, _)) => connections.push(Box::pin(self.admit(stream, &accounts, most / 2))),
                    Err(error) => {
                        debug!(%error, "a job's connection was not accepted");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
                Some(outcome) = connections.next() => {
                    outcome.unwrap_or_else(|error| debug!(%error, "a job's connection has ended"));
                }
            }
        }
    }

    /// Each connection holds a copy of its account's turns for calls.
    async fn admit(
        &self,
        stream: UnixStream,
        accounts: &RefCell<BTreeMap<u32, Rc<Semaphore>>>,
        most: usize,
    ) -> io::Result<()> {
        let peer = stream.peer_cred()?;
        accounts.borrow_mut().retain(|_, open| Rc::strong_count(open) > 1);
        let new = || Rc::new(Semaphore::new(MAX_OPEN_CALLS));
        let turns = accounts.borrow_mut().entry(peer.uid()).or_insert_with(new).clone();
        if Rc::strong_count(&turns) > most {
            return Err(io::Error::other("its account has too many, and it will try again"));
        }
        let mut closing = Vec::new();
        let outcome = self.converse(stream, peer, &turns, &mut closing).await;
        future::join_all(closing.into_iter().map(|call| self.insist(call))).await;
        outcome
    }

    async fn insist(&self, call: SocketCall) {
        let deadline = Instant::now() + CLOSING_PATIENCE;
        loop {
            let refusal =
                |body: Box<RawValue>| Reply::<Empty>::read(body.get().as_bytes()).ok()?.err();
            let problem = self.forward(call.clone()).await.map_or_else(Some, refusal);
            match problem.filter(|it| matches!(it.code, Code::Unavailable | Code::TooFast)) {
                None => return,
                Some(problem) if Instant::now() > deadline => {
                    return warn!(call.task, %problem, "the last call of a job's process was lost");
                }
                Some(_) => tokio::time::sleep(CLOSING_PAUSE).await,
            }
        }
    }

    async fn converse(
        &self,
        stream: UnixStream,
        peer: UCred,
        turns: &Semaphore,
        closing: &mut Vec<SocketCall>,
    ) -> io::Result<()> {
        let (reader, mut writer) = stream.into_split();
        let lines = FramedRead::new(reader, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
        let mut calls = lines.map(|line| {
            io::Result::Ok(serde_json::from_str::<SocketCall>(&line.map_err(io::Error::other)?)?)
        });
        let Some(first) = tokio::time::timeout(FIRST_CALL_PATIENCE, calls.next()).await? else {
            return Ok(());
        };
        let first = first?;
        let task = first.task.clone();
        if let Err(problem) = self.vouch(&task, peer).await {
            return writer.write_all(&line(first.id, Err(problem))?).await;
        }
        let mut calls = futures_util::stream::iter([Ok(first)]).chain(calls);
        let (mut open, mut waiting) = (FuturesUnordered::new(), None::<SocketCall>);
        loop {
            tokio::select! {
                call = calls.next(), if waiting.is_none() => {
                    let Some(call) = call.transpose()? else { return Ok(()) };
                    let call = SocketCall { task: task.clone(), ..call };
                    closing.retain(|it| it.operation != call.operation || it.body.get() != call.body.get());
                    if !call.at_close {
                        waiting = Some(call);
                        continue;
                    }
                    closing.push(call);
                    let bytes = closing.iter().map(|it| it.operation.len() + it.body.get().len());
                    if closing.len() > MAX_CLOSING_CALLS || bytes.sum::<usize>() > MAX_CLOSING_BYTES {
                        return Err(io::Error::other("it has too many calls for its close"));
                    }
                }
                turn = turns.acquire(), if waiting.is_some() => {
                    let answer = |call: SocketCall| async move { (line(call.id, self.forward(call).await), turn) };
                    open.extend(waiting.take().map(answer));
                }
                Some((line, _turn)) = open.next() => {
                    // A caller that has stopped reading must not keep its answers in our memory.
                    tokio::time::timeout(ANSWER_PATIENCE, writer.write_all(&line?)).await??;
                }
            }
        }
    }

    /// Whether the kernel says that this is a process of that task.
    async fn vouch(&self, task: &str, peer: UCred) -> Result<(), Problem> {
        let failed =
            |cause: String| Problem::new(Code::Unavailable, format!("{} {cause}", self.agent));
        let found = self.tasks.send(FindTask(task.into())).await;
        let is_in = |launch| {
            let id = host_id(launch).map_err(|error| error.to_string())?;
            let sandbox = fs::symlink_metadata(self.launcher.files(&id).sandbox);
            let owner =
                sandbox.map_err(|error| format!("cannot find a task's user: {error}"))?.uid();
            let pid = peer.pid().unwrap_or(0) as u32;
            let is_held = || cgroup::holds_process(id.as_str(), pid).map_err(|it| it.to_string());
            Ok(owner == peer.uid() && (!self.has_cgroups || is_held()?))
        };
        match found.map_err(|_| failed("is stopping".into()))?.map(is_in).transpose() {
            Ok(Some(true)) => Ok(()),
            Ok(_) => Err(Problem::new(
                Code::NotPermitted,
                format!(
                    "this process is no part of a running task {}, so it cannot speak for that job: \
                     unset TENDER_JOB_SOCKET to use your own credentials",
                    quote(task)
                ),
            )),
            Err(cause) => Err(failed(cause)),
        }
    }

    async fn forward(&self, call: SocketCall) -> Result<Box<RawValue>, Problem> {
        if !is_operation(&call.operation) {
            let message = format!("{} is not a request", quote(&call.operation));
            return Err(Problem::new(Code::UnknownVerb, message));
        }
        let silent = |cause: &dyn std::fmt::Display| {
            let message =
                format!("the Tender server is not answering agent {}: {cause}", self.agent);
            Problem::new(Code::Unavailable, message)
        };
        // What is queued during an outage would be carried out long after its caller has given up.
        if !self.bus.is_connected() {
            return Err(silent(&"it is not connected to NATS"));
        }
        let mut headers = HeaderMap::new();
        headers.insert(TASK_HEADER, call.task);
        headers.insert(OPERATION_HEADER, call.operation);
        let inbox = format!("{}{:x}", agent_inbox(self.agent.as_str()), fastrand::u128(..));
        let request = async_nats::Request::new().headers(headers).inbox(inbox);
        let request =
            request.payload(call.body.get().to_owned().into()).timeout(Some(ANSWER_PATIENCE));
        let answer = self.bus.client().send_request(in_job_subject(&self.agent), request).await;
        serde_json::from_slice(&answer.map_err(|it| silent(&it))?.payload).map_err(|it| silent(&it))
    }
}

fn line(id: u64, outcome: Result<Box<RawValue>, Problem>) -> io::Result<Vec<u8>> {
    let body = outcome.or_else(|problem| to_raw_value(&Refusal::new(problem)))?;
    let mut line = serde_json::to_vec(&SocketAnswer { id, body })?;
    line.push(b'\n');
    Ok(line)
}

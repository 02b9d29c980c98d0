//! Answers requests about a running task, through its relay.

use std::time::Duration;

use bus_schema::internal::{GpuUse, LaunchId, Time};
use bus_schema::limits::MAX_ID_BYTES;
use bus_schema::v1::{
    AttachOperation, CloseExec, Code, Connect, Empty, Exec, ExecOutput, GetUse, InputTaken,
    LogChunk, MAX_ATTACH_WAIT_MS, MAX_INPUT_BYTES, MAX_STEP_TASKS, NumberStep, Problem, ReadExec,
    ReadScreen, ReadStep, Reply, Resize, SendSignal, StartStep, StepEvent, StepNews, StepNumber,
    StepStarted, StepStream, StepTask, TaskUse, UseSample, WriteInput, container_problem,
};
use bus_schema::{AgentName, ParseError, UserName, codec, quote, subject};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tender_launcher::relay::{self, Answer, Deed, StepSpec};
use tender_launcher::{self as launcher, TaskFiles};
use tender_runtime::Request;

use crate::core::Outcome;
use crate::core::Vitals;
use crate::worker::outcome;

const TENDER_FAILED: u8 = 125;
const NOT_EXECUTED: u8 = 127;

pub(crate) struct AttachRequest {
    pub(crate) caller: UserName,
    pub(crate) launch: LaunchId,
    request: relay::Request,
    input: Vec<u8>,
    warnings: Vec<Problem>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum AttachReply {
    Done(Empty),
    Taken(InputTaken),
    Output(ExecOutput),
    Screen(LogChunk),
    Use(TaskUse),
    Numbered(StepNumber),
    Started(StepStarted),
    News(StepNews),
}

impl AttachReply {
    pub(crate) fn waiting_for(what: String) -> Self {
        let mut started = StepStarted::new();
        started.waits_for = Some(what);
        Self::Started(started)
    }
}

fn bad(error: ParseError) -> Problem {
    Problem::new(Code::BadRequest, error.to_string())
}

fn read<T: DeserializeOwned>(payload: &[u8], warnings: &mut Vec<Problem>) -> Result<T, Problem> {
    let body = codec::read_body::<T>(payload)?;
    warnings.extend(body.unknown_fields.iter().map(|it| Problem::ignored_field(it)));
    Ok(body.value)
}

fn at_most(what: &str, bytes: usize, most: usize) -> Result<(), Problem> {
    if bytes > most {
        let message = format!("`{what}` has {bytes} bytes and may have {most}");
        return Err(Problem::new(Code::TooLarge, message));
    }
    Ok(())
}

fn start(mut asked: StartStep, is_exec: bool) -> Result<(String, relay::Request), Problem> {
    at_most("exec", asked.exec.len(), MAX_ID_BYTES)?;
    let (image, login) = (asked.image.as_deref(), asked.registry_auth.as_ref());
    let too_many = (asked.tasks.len() > MAX_STEP_TASKS)
        .then(|| format!("a step has at most {MAX_STEP_TASKS} tasks on one machine"));
    if let Some(problem) = too_many.or(container_problem(image, None, &asked.volumes, login)) {
        return Err(Problem::new(Code::BadRequest, problem));
    }
    asked.wait_ms = asked.wait_ms.min(MAX_ATTACH_WAIT_MS);
    let launch = asked.launch.clone();
    Ok((launch, relay::Request::StartStep(Box::new(StepSpec { asked, is_exec, container: None }))))
}

impl AttachRequest {
    pub(crate) fn parse(request: &Request) -> Result<Self, Problem> {
        let (caller, operation) = subject::parse_attach(&request.subject).map_err(bad)?;
        let (payload, mut warnings, mut input) = (&request.payload, Vec::new(), Vec::new());
        let wait = |millis: u64| Duration::from_millis(millis.min(MAX_ATTACH_WAIT_MS));
        let (launch, request) = match operation {
            AttachOperation::Write => {
                let WriteInput { launch, exec, task, channel, offset, data, end, wait_ms, .. } =
                    read(payload, &mut warnings)?;
                at_most("data", data.len(), MAX_INPUT_BYTES)?;
                input = data;
                let wait = wait(wait_ms);
                (launch, relay::Request::Write { step: exec, task, channel, offset, end, wait })
            }
            AttachOperation::Resize => {
                let Resize { launch, exec, size, .. } = read(payload, &mut warnings)?;
                (launch, relay::Request::Resize { step: exec, size })
            }
            AttachOperation::Exec => {
                let Exec { launch, exec, command, pty, term, .. } = read(payload, &mut warnings)?;
                let (mut step, mut task) = (StartStep::new(launch, exec), StepTask::new());
                task.env.extend(term.map(|term| ("TERM".to_owned(), term)));
                (task.stdin, task.pty) = (true, pty);
                (step.command, step.tasks, step.overlap) = (command, vec![task], true);
                start(step, true)?
            }
            AttachOperation::Step => {
                let step = read(payload, &mut warnings)?;
                if let Some(unknown) = warnings.pop() {
                    let message = format!("nothing was started, since {unknown}");
                    return Err(Problem::new(Code::UnknownField, message));
                }
                start(step, false)?
            }
            AttachOperation::NumberStep => {
                let NumberStep { launch, .. } = read(payload, &mut warnings)?;
                (launch, relay::Request::NumberStep)
            }
            AttachOperation::ReadStep => {
                let ReadStep { launch, exec, cursor, wait_ms, .. } = read(payload, &mut warnings)?;
                (launch, relay::Request::ReadStep { step: exec, cursor, wait: wait(wait_ms) })
            }
            AttachOperation::Read => {
                let ReadExec { launch, exec, stdout_offset, stderr_offset, wait_ms, .. } =
                    read(payload, &mut warnings)?;
                let offsets = [stdout_offset, stderr_offset];
                (launch, relay::Request::Read { step: exec, offsets, wait: wait(wait_ms) })
            }
            AttachOperation::Close => {
                let CloseExec { launch, exec, .. } = read(payload, &mut warnings)?;
                (launch, relay::Request::Close { step: exec })
            }
            AttachOperation::Connect => {
                let Connect { launch, exec, port, .. } = read(payload, &mut warnings)?;
                at_most("exec", exec.len(), MAX_ID_BYTES)?;
                (launch, relay::Request::Connect { step: exec, port })
            }
            AttachOperation::Screen => {
                let ReadScreen { launch, offset, wait_ms, .. } = read(payload, &mut warnings)?;
                (launch, relay::Request::Screen { offset, wait: wait(wait_ms) })
            }
            AttachOperation::Signal => {
                let SendSignal { launch, signal, to, exec, .. } = read(payload, &mut warnings)?;
                (launch, relay::Request::Signal { signal: signal.number(), to, step: exec })
            }
            AttachOperation::Use => {
                let GetUse { launch, .. } = read(payload, &mut warnings)?;
                (launch, relay::Request::Measure)
            }
            other => {
                let known = AttachOperation::KNOWN.join(", ");
                let message = format!("{} is not one of {known}", quote(other.as_str()));
                return Err(Problem::new(Code::UnknownVerb, message));
            }
        };
        Ok(Self { caller, launch: launch.parse().map_err(bad)?, request, input, warnings })
    }

    /// Whether the task is likely to answer it with output.
    pub(crate) fn is_typing(&self) -> bool {
        matches!(
            self.request,
            relay::Request::Write { step: None, .. } | relay::Request::Resize { step: None, .. }
        )
    }

    /// The step that it starts, if that needs an image first.
    pub(crate) fn step_with_image(&mut self) -> Option<&mut StepSpec> {
        let relay::Request::StartStep(step) = &mut self.request else { return None };
        (step.asked.image.is_some() && !step.asked.tasks.is_empty()).then_some(step)
    }

    pub(crate) fn is_about_use(&self) -> bool {
        self.request == relay::Request::Measure
    }

    /// Nothing that lets them act as the task's user is.
    pub(crate) fn is_open_to_admins(&self) -> bool {
        matches!(self.request, relay::Request::Measure | relay::Request::Signal { .. })
    }

    /// Blocks.
    pub(crate) fn carry_out(
        self,
        files: &TaskFiles,
        agent: &AgentName,
    ) -> Result<Reply<AttachReply>, Problem> {
        let (answer, mut bytes) = relay::ask(files, &self.request, &self.input)
            .map_err(|error| Problem::new(Code::Unavailable, format!("{agent} {error}")))?;
        let reply = match answer {
            Answer::Done => AttachReply::Done(Empty::new()),
            Answer::Taken { offset, closed } => {
                let mut taken = InputTaken::new(offset);
                taken.closed = closed;
                AttachReply::Taken(taken)
            }
            Answer::Output { stdout_bytes, outcome } => {
                let mut output = ExecOutput::new();
                output.stderr = bytes.split_off(stdout_bytes.min(bytes.len()));
                output.stdout = bytes;
                if let Some((code, message)) = outcome.map(|outcome| exit(outcome, agent)) {
                    output.exit_code = Some(code);
                    output.message = message;
                }
                AttachReply::Output(output)
            }
            Answer::Numbered(number) => AttachReply::Numbered(StepNumber::new(number)),
            Answer::Waits(why) => AttachReply::waiting_for(why),
            Answer::Events(deeds) => AttachReply::News(news(deeds, &bytes, agent)),
            Answer::Shown { offset } => {
                let mut chunk = LogChunk::new();
                chunk.data = bytes;
                chunk.offset = Some(offset);
                AttachReply::Screen(chunk)
            }
            Answer::Measured { .. } => AttachReply::Done(Empty::new()),
            Answer::Gone => {
                let message = "the task is not running, or the command in it was ended when its \
                               caller fell silent";
                return Err(Problem::new(Code::NotFound, message));
            }
            Answer::Busy(message) => return Err(Problem::new(Code::TooLarge, message)),
            Answer::NotNow(message) => return Err(Problem::new(Code::Unavailable, message)),
            Answer::Invalid(message) => return Err(Problem::new(Code::BadRequest, message)),
        };
        Ok(Reply::new(reply, self.warnings))
    }
}

/// Blocks. `None` if the task has just ended.
pub(crate) fn measure(
    files: &TaskFiles,
    now: Time,
    gpus: &[GpuUse],
) -> Result<Option<(UseSample, Option<Vitals>)>, Problem> {
    let answer = relay::ask(files, &relay::Request::Measure, &[]);
    let (cpu_time, memory_bytes, signs) = match answer {
        Ok((Answer::Measured { cpu_time, memory_bytes, signs }, _)) => {
            (cpu_time, memory_bytes, signs)
        }
        Ok((Answer::Invalid(why), _)) => return Err(Problem::new(Code::Unsupported, why)),
        Ok(_) => return Ok(None),
        Err(error) => return Err(Problem::new(Code::Unavailable, error.to_string())),
    };
    let sum = |of: fn(&GpuUse) -> Option<u64>| {
        gpus.iter().map(of).sum::<Option<u64>>().filter(|_| !gpus.is_empty())
    };
    let mut sample = UseSample::new(now.0);
    sample.cpu_secs = cpu_time.into();
    sample.mem_mib = memory_bytes.div_ceil(1 << 20);
    sample.gpu_utilisation =
        sum(|gpu| gpu.utilisation.map(u64::from)).map(|sum| (sum / gpus.len() as u64) as u8);
    sample.gpu_mem_mib = sum(|gpu| gpu.mem_used_mib);
    let vitals = |(signs, output_bytes)| Vitals { cpu_time: sample.cpu_secs, output_bytes, signs };
    Ok(Some((sample, signs.map(vitals))))
}

fn news(deeds: Vec<(u32, Deed)>, mut output: &[u8], agent: &AgentName) -> StepNews {
    let mut news = StepNews::new();
    for (task, deed) in deeds {
        let mut event = StepEvent::new(task);
        match deed {
            Deed::Wrote { stream, bytes } => {
                event.stream = StepStream::KNOWN.get(stream).map(|&word| word.into());
                event.data = output.split_off(..bytes).unwrap_or_default().into();
            }
            Deed::Ended(outcome) => {
                if let launcher::Outcome::Signaled { signal } = outcome {
                    event.signal = Some(signal);
                }
                let (code, message) = exit(outcome, agent);
                (event.exit_code, event.message) = (Some(code), message);
            }
        }
        news.events.push(event);
    }
    news
}

fn exit(ended: launcher::Outcome, agent: &AgentName) -> (u8, String) {
    let is_missing = matches!(ended, launcher::Outcome::ExecFailed { .. });
    match outcome(ended, agent) {
        Outcome::Exited(code) => (code as u8, String::new()),
        Outcome::Signaled(signal) => {
            let hint = "as it is when its task ends or runs out of memory";
            let message = match signal {
                nix::libc::SIGKILL | nix::libc::SIGTERM => {
                    format!("the command was ended by signal {signal}, {hint}")
                }
                _ => format!("the command was ended by signal {signal}"),
            };
            (128 | signal as u8, message)
        }
        Outcome::NotRun { message, .. } if is_missing => (NOT_EXECUTED, message),
        Outcome::NotRun { message, .. } | Outcome::Unknown(message) => (TENDER_FAILED, message),
        Outcome::NeverStarted | Outcome::Rebooted => {
            (TENDER_FAILED, "the command never started".into())
        }
    }
}

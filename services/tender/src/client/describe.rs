//! Jobs, failures and waits in words.

use bus_schema::v1::{
    Attempt, Cause, Failure, Finding, JobExplanation, JobRow, JobState, Reason, TaskCounts, Usage,
};
use bus_schema::{Indexes, Seconds, format_mib};

use super::terminal::printable;

const TAIL_LINES: usize = 10;
/// Only so many kinds of failure have their stderr quoted.
const TAILS: usize = 3;

/// Whether to quote the end of stderr, which someone who has watched the job has already seen.
#[derive(Clone, Copy, PartialEq)]
pub enum Stderr {
    Quote,
    Omit,
}

/// Counts at the start of lines are set flush right, so that they read as a column.
pub fn findings<'a>(findings: impl Iterator<Item = &'a Finding> + Clone) -> String {
    let digits = |finding: &Finding| finding.message.bytes().take_while(u8::is_ascii_digit).count();
    let widest = findings.clone().map(digits).max().unwrap_or(0);
    let line = |finding: &Finding| {
        let pad = if digits(finding) == 0 { 0 } else { widest - digits(finding) };
        format!("\n  {:pad$}{}", "", printable(&finding.message))
    };
    findings.map(line).collect()
}

pub fn explanation(explanation: &JobExplanation) -> String {
    let JobExplanation { job, standing, causes, failures, .. } = explanation;
    if job.state.is_final() {
        return ending(job, failures, Stderr::Quote) + &findings(causes.iter()) + &used(job);
    }
    let asked = standing.as_ref().map_or(job.resources.to_string(), |it| it.summary.clone());
    let is_held = causes.iter().any(|cause| cause.code == Cause::Dependency);
    let is_pulling = causes.iter().any(|cause| cause.code == Cause::PullingImage);
    let headline = match explanation.waited_secs {
        Some(_) if job.held => "is on hold".into(),
        Some(_) if job.waits_for == Some(Cause::BeginTime) => "waits for its time to begin".into(),
        Some(waited) if is_held => format!("has waited {waited} for other jobs to finish"),
        Some(waited) => format!("has waited {waited} for {asked}"),
        None if job.tasks.queued > 0 => {
            format!("is running: {}; each needs {asked}", counts(&job.tasks))
        }
        None if causes.iter().any(|it| it.code == Cause::Unreachable) => {
            "waits for an agent".into()
        }
        None if job.state == JobState::Queued => "is starting".into(),
        None if is_pulling && job.tasks.total == 1 => "is waiting for its image".into(),
        None if job.tasks.total > 1 => format!("is running: {}", counts(&job.tasks)),
        None => "is running".into(),
    };
    let others = standing.iter().flat_map(|it| &it.causes).chain(causes);
    let chief = explanation.chief.as_ref();
    let causes = findings(chief.into_iter().chain(others.filter(move |&it| Some(it) != chief)));
    let start = explanation.start.map(|range| format!("\n  it is likely to start {range}"));
    let start = start.unwrap_or_default();
    format!(
        "job {} {headline}{causes}{start}{}",
        job.id,
        failure_lines(job, failures, Stderr::Quote)
    )
}

/// How a job ended.
pub fn ending(job: &JobRow, failures: &[Failure], stderr: Stderr) -> String {
    let verb = if job.state == JobState::Cancelled { "was cancelled" } else { job.state.as_str() };
    let mut text = format!("job {} {verb}", job.id);
    if let (Some(started), Some(ended)) = (job.started_at_ms, job.ended_at_ms) {
        text += &format!(" after {}", Seconds::from_millis(ended.saturating_sub(started)));
    }
    if job.tasks.total > 1 {
        text += &format!(": {}", counts(&job.tasks));
    }
    if let Some(reason) = &job.reason {
        text += &format!("\n  {} ({reason})", job.message);
    }
    text + &failure_lines(job, failures, stderr)
}

fn used(job: &JobRow) -> String {
    let Usage { peak_mem_mib, cpu_secs, gpu_secs, .. } = job.usage;
    if job.usage == Usage::new() {
        return String::new();
    }
    let peak = format_mib(peak_mem_mib);
    format!("\n  peak memory {peak}, CPU time {cpu_secs}, GPU time {gpu_secs}")
}

/// How much of what it asked for an ended job used.
pub fn efficiency(job: &JobRow) -> Vec<String> {
    let Usage { peak_mem_mib, cpu_secs, cpu_held_secs, gpu_secs, gpu_idle_secs, .. } = job.usage;
    let percent =
        |part: u64, whole: u64| part.saturating_mul(100).checked_div(whole).filter(|_| part > 0);
    let (peak, asked) = (format_mib(peak_mem_mib), job.resources.mem_mib);
    let lines = [
        percent(cpu_secs.as_millis(), cpu_held_secs.as_millis())
            .map(|it| format!("{it}% of its CPUs: {cpu_secs} of {cpu_held_secs}")),
        percent(peak_mem_mib, asked)
            .map(|it| format!("{it}% of its memory at the most: {peak} of {}", format_mib(asked))),
        (gpu_secs.as_millis() > 0).then(|| format!("{gpu_secs} of GPU time, busy or not")),
    ];
    let idle = percent(gpu_idle_secs.as_millis(), gpu_secs.as_millis())
        .map(|it| format!("{it}% of its GPU time was idle: {gpu_idle_secs} of {gpu_secs}"));
    lines.into_iter().flatten().filter(|_| job.state.is_final()).chain(idle).collect()
}

fn counts(tasks: &TaskCounts) -> String {
    let TaskCounts { total, queued, running, finished, failed, cancelled, .. } = *tasks;
    let parts = [
        (failed, "failed"),
        (finished, "finished"),
        (running, "running"),
        (queued, "queued"),
        (cancelled, "cancelled"),
    ];
    let parts = parts.iter().filter(|(count, _)| *count > 0);
    let parts: Vec<_> = parts.map(|(count, state)| format!("{count} {state}")).collect();
    format!("of {total} tasks, {}", parts.join(", "))
}

fn failure_lines(job: &JobRow, failures: &[Failure], stderr: Stderr) -> String {
    let describe = |(place, Failure { example, count, indexes, .. }): (usize, &Failure)| {
        let who = match count {
            _ if job.tasks.total == 1 => String::new(),
            _ if job.gang => format!("member {} failed first: ", example.index),
            1 => format!("index {}: ", example.index),
            _ => format!("indexes {}; index {}: ", listed(indexes, *count), example.index),
        };
        let tail = if stderr == Stderr::Quote && place < TAILS {
            quoted(&example.stderr_tail)
        } else {
            String::new()
        };
        format!("\n  {who}{}{tail}", cause(example))
    };
    failures.iter().enumerate().map(describe).collect()
}

fn listed(indexes: &Indexes, count: u64) -> String {
    match count.saturating_sub(indexes.len()) {
        0 => indexes.to_string(),
        more => format!("{indexes} and {more} more"),
    }
}

/// What ended an attempt: the message, then the word for it and where it happened.
pub fn cause(attempt: &Attempt) -> String {
    let reason = attempt.reason.as_ref().map_or(attempt.state.as_str(), |reason| reason.as_str());
    let agent = attempt.agent.as_ref().map(|agent| format!(", on {agent}")).unwrap_or_default();
    let number =
        if attempt.number > 1 { format!(", attempt {}", attempt.number) } else { String::new() };
    let remedy = match attempt.reason {
        Some(Reason::WorkdirUnusable) => {
            "; a job runs in the folder that it was submitted from, unless --workdir names another"
        }
        _ => "",
    };
    format!("{}{remedy} ({reason}{agent}{number})", printable(&attempt.message))
}

fn quoted(tail: &str) -> String {
    let lines: Vec<&str> = tail.lines().collect();
    let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
    // A progress bar redraws its line, and only the last drawing was ever meant to be seen.
    let shown = last.iter().map(|line| line.rsplit('\r').next().unwrap_or(line));
    shown.map(|line| format!("\n    | {line}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_line_up() {
        let lines = ["12 agents have no GPUs", "2 agents are busy", "it is next in line"];
        let found = lines.map(|line| Finding::new(Cause::Busy, line.into()));
        let expected = "\n  12 agents have no GPUs\n   2 agents are busy\n  it is next in line";
        assert_eq!(findings(found.iter()), expected);
    }
}

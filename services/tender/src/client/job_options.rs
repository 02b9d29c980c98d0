//! The options that `run` and `submit` share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bus_schema::v1::JobSpec;
use bus_schema::{Array, Constraint, Milli, Resources, RoleName, Seconds, parse_mib, quote};

use super::terminal::say;

const DEFAULT_MIB_PER_CPU: u64 = 2048;

#[derive(clap::Args)]
pub struct JobOptions {
    /// What listings call it [default: the program's name]
    #[arg(long)]
    name: Option<String>,
    /// CPUs for each task, such as 4 or 0.5
    #[arg(long, default_value = "1", value_name = "N")]
    cpus: Milli,
    /// Memory for each task, such as 512M or 16G [default: 2 GiB a CPU]
    #[arg(long, value_parser = parse_mib, value_name = "SIZE")]
    mem: Option<u64>,
    /// GPUs for each task: whole ones, or a share below 1
    #[arg(long, default_value = "0", value_name = "N")]
    gpus: Milli,
    /// Only GPUs whose model has these words, such as h100 or 'h100|a100'
    #[arg(long, value_parser = gpu_model, value_name = "MODEL")]
    gpu_model: Option<Constraint>,
    /// Ports for each task, which it finds in TENDER_PORTS
    #[arg(long, default_value = "0", value_name = "N")]
    ports: u16,
    /// Only agents where KEY==A|B or KEY!=A|B holds; may be repeated
    #[arg(long = "constraint", value_name = "CONSTRAINT")]
    constraints: Vec<Constraint>,
    /// A task for each index: 1-100, 1,5,9, 0-30:10, or 1-100%10 for ten at once
    #[arg(long, value_name = "INDEXES")]
    array: Option<Array>,
    /// So many tasks that start together and fail together
    #[arg(long, conflicts_with = "array", value_name = "N")]
    gang: Option<u32>,
    /// The role whose share it uses [default: your name]
    #[arg(long)]
    role: Option<RoleName>,
    /// End a task that has run so long, such as 90m or 1:30:00
    #[arg(long, value_parser = duration, value_name = "DURATION")]
    time: Option<Seconds>,
    /// Between SIGTERM and SIGKILL when a task is ended [default: 10s]
    #[arg(long, value_parser = grace, value_name = "DURATION")]
    grace: Option<Seconds>,
    /// More tries for each index that fails
    #[arg(long, default_value = "0", value_name = "N")]
    retries: u32,
    /// Borrow idle resources, and be queued again when their owner needs them
    #[arg(long)]
    preemptible: bool,
    /// Set a variable on top of your own environment; may be repeated
    #[arg(long, value_parser = variable, value_name = "K=V")]
    env: Vec<(String, String)>,
    /// Where it runs [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// The program and its arguments, which no shell reads
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<String>,
}

impl JobOptions {
    pub async fn into_spec(self) -> Result<JobSpec> {
        let no_gpus = "--gpu-model picks among GPUs, and the job asks for none: add --gpus 1";
        ensure!(self.gpu_model.is_none() || self.gpus > Milli::ZERO, no_gpus);
        let by_cpus = self.cpus.0.saturating_mul(DEFAULT_MIB_PER_CPU).div_ceil(Milli::ONE.0);
        let mut resources = Resources::new(self.cpus, self.mem.unwrap_or(by_cpus));
        (resources.gpus, resources.ports) = (self.gpus, self.ports.into());

        let folder = std::path::absolute(self.workdir.as_deref().unwrap_or(".".as_ref()))
            .context("cannot tell the job's folder: give --workdir an absolute path")?;
        let folder = folder.into_os_string().into_string();
        let folder =
            folder.map_err(|path| anyhow!("the folder {path:?} is not UTF-8: use --workdir"))?;

        let mut spec = JobSpec::new(self.command, resources);
        spec.env = inherited_environment().await;
        if self.workdir.is_some() {
            spec.env.insert("PWD".into(), folder.clone());
        }
        spec.env.extend(self.env);
        spec.workdir = Some(folder);
        spec.constraints = self.constraints.into_iter().chain(self.gpu_model).collect();
        (spec.name, spec.role, spec.preemptible) = (self.name, self.role, self.preemptible);
        (spec.array, spec.gang, spec.retries) = (self.array, self.gang, self.retries);
        (spec.time_limit_secs, spec.grace_secs) = (self.time, self.grace);
        Ok(spec)
    }
}

async fn inherited_environment() -> BTreeMap<String, String> {
    let mut env = BTreeMap::new();
    for (name, value) in std::env::vars_os() {
        match (name.to_str(), value.to_str()) {
            (Some(name), _) if name.starts_with("NATS_") => {}
            (Some(name), Some(value)) => drop(env.insert(name.to_owned(), value.to_owned())),
            _ => {
                say(format!("the variable {name:?} is not UTF-8, so the job does not get it")).await
            }
        }
    }
    env
}

fn gpu_model(text: &str) -> Result<Constraint> {
    Ok(format!("{}=={text}", Constraint::GPU_MODEL).parse()?)
}

fn variable(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// `90m`, `1h 30m`, or as Slurm has it: `MM:SS`, `HH:MM:SS` and `D-HH[:MM[:SS]]`.
fn duration(text: &str) -> Result<Seconds> {
    let text = text.trim();
    if text.parse::<f64>().is_ok_and(f64::is_finite) {
        bail!("{} has no unit: write {text}s, {text}m or {text}h", quote(text));
    }
    // To humantime, `90M` would be months.
    let span = clock_time(text).or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    Ok(span
        .with_context(|| format!("{} is not a time such as 90m, 2h or 1:30:00", quote(text)))?
        .into())
}

fn clock_time(text: &str) -> Option<Duration> {
    let (days, clock) =
        text.split_once('-').map_or((None, text), |(days, rest)| (Some(days), rest));
    let number = |part: &str| part.parse::<u32>().ok().map(u64::from);
    let parts: Vec<u64> = clock.split(':').map(number).collect::<Option<_>>()?;
    let (hours, minutes, seconds) = match (days, parts.as_slice()) {
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        (None, &[minutes, seconds]) => (0, minutes, seconds),
        (Some(_), &[hours, minutes]) => (hours, minutes, 0),
        (Some(_), &[hours]) => (hours, 0, 0),
        _ => return None,
    };
    let hours = days.map_or(Some(0), number)? * 24 + hours;
    Some(Duration::from_secs((hours * 60 + minutes) * 60 + seconds))
}

/// A bare time limit is minutes to some and seconds to others, but a bare grace is seconds to all.
fn grace(text: &str) -> Result<Seconds> {
    text.parse().map(|Milli(millis)| Seconds::from_millis(millis)).or_else(|_| duration(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_write_them() {
        for text in
            ["90m", "90M", "1h30m", "1h 30m", "1.5h", "1:30:00", "90:00", "0-1:30", " 5400s"]
        {
            assert_eq!(duration(text).unwrap(), Seconds::new(5400), "{text}");
        }
        assert_eq!(duration("2-12").unwrap(), Seconds::new(60 * 3600));
        assert_eq!(grace("2.5").unwrap(), Seconds::from_millis(2500));
    }

    #[test]
    fn a_time_that_could_be_misread_is_refused() {
        assert!(duration("90").unwrap_err().to_string().contains("90m"));
        for text in ["", "soon", "-5m", "1:2:3:4", "1:xx", "inf", "99999999999999999999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}

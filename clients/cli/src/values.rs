//! Reading the values of options as people write them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::v1::Warning;
use bus_schema::{Constraint, Milli, Seconds, quote};

pub const DEFAULT_MIB_PER_CPU: u64 = 2048;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Memory {
    Mib(u64),
    All,
}

pub fn memory(text: &str) -> Result<Memory> {
    let is_all = text.trim().eq_ignore_ascii_case("all");
    Ok(if is_all { Memory::All } else { Memory::Mib(bus_schema::parse_mib(text)?) })
}

pub fn gpu_model(text: &str) -> Result<Constraint> {
    Ok(format!("{}=={text}", Constraint::GPU_MODEL).parse()?)
}

pub fn stray_word(_: &str) -> Result<String, &'static str> {
    Err("a job has one job file; to run a program, put `--` before it, as in `-- python train.py`")
}

pub fn variable(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// `90m`, `1h 30m`, or as Slurm has it: `MM:SS`, `HH:MM:SS` and `D-HH[:MM[:SS]]`.
pub fn duration(text: &str) -> Result<Seconds> {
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

pub fn clock_time(text: &str) -> Option<Duration> {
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
pub fn grace(text: &str) -> Result<Seconds> {
    text.parse().map(|Milli(millis)| Seconds::from_millis(millis)).or_else(|_| duration(text))
}

/// `USR1@5m`. As in Slurm, a bare number is seconds, and the time left out is a minute.
pub fn warning(text: &str) -> Result<Warning> {
    let (signal, before) = text.split_once('@').unwrap_or((text, "60"));
    ensure!(
        !signal.trim().starts_with("B:"),
        "the processes that handle the signal get it, a script too: leave out the `B:`"
    );
    Ok(Warning::new(signal.trim().parse()?, grace(before)?))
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
    fn a_warning_is_a_signal_and_a_time() {
        for text in ["USR1@1m", "sigusr1@60", "10 @ 1:00", "USR1"] {
            let read = warning(text).unwrap();
            assert_eq!((read.signal.number(), read.before_secs), (10, Seconds::new(60)), "{text}");
        }
        for text in ["", "@5m", "USR3@5m", "USR1@", "B:USR1@60"] {
            assert!(warning(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_that_could_be_misread_is_refused() {
        assert!(duration("90").unwrap_err().to_string().contains("90m"));
        for text in ["", "soon", "-5m", "1:2:3:4", "1:xx", "inf", "99999999999999999999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}

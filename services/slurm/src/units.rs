//! Numbers, sizes and times, as Slurm reads and writes them.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::Seconds;
use chrono::{DateTime, Local};
use tender_cli::{moments, values};

/// Keeps the products of counts within their type.
const MAX_COUNT: u32 = 1 << 20;

pub fn number(text: &str) -> Result<u32> {
    let number = text.trim().parse().ok().filter(|number| *number <= MAX_COUNT);
    number.with_context(|| format!("give a whole number, up to {MAX_COUNT}"))
}

pub fn count(text: &str) -> Result<u32> {
    number(text).ok().filter(|count| *count > 0).context("give a whole number, from 1")
}

/// `2` or `2-4`
pub fn count_range(text: &str) -> Result<(u32, u32)> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let (least, most) = (count(least)?, count(most)?);
    ensure!(least <= most, "the range runs backwards");
    Ok((least, most))
}

/// A bare number is MiB already.
pub fn mib(text: &str) -> Result<u64> {
    let digits = text.trim().trim_end_matches(char::is_alphabetic);
    let amount: u32 = digits.parse().ok().context("give a whole number, as in 512M or 16G")?;
    let kib: u64 = match text.trim()[digits.len()..].to_uppercase().as_str() {
        "K" | "KB" => 1,
        "" | "M" | "MB" => 1 << 10,
        "G" | "GB" => 1 << 20,
        "T" | "TB" => 1 << 30,
        _ => bail!("the unit is K, M, G or T"),
    };
    Ok((u64::from(amount) * kib).div_ceil(1024))
}

/// A bare number is minutes. `None` is no limit.
pub fn limit(text: &str) -> Result<Option<Seconds>> {
    let text = text.trim();
    if ["infinite", "unlimited", "-1"].contains(&text.to_lowercase().as_str()) {
        return Ok(None);
    }
    let minutes = text.parse::<u32>().ok().map(|minutes| Seconds::new(u64::from(minutes) * 60));
    let span = minutes.or(values::clock_time(text).map(Seconds::from));
    let span = span.context("give minutes, MM:SS, HH:MM:SS or DAYS-HH[:MM[:SS]]")?;
    Ok(Some(span).filter(|span| span.as_millis() > 0))
}

/// `[MODEL:]COUNT`
pub fn gpus(text: &str) -> Result<(Option<String>, u32)> {
    ensure!(!text.contains(','), "a job has GPUs of one model: name one");
    match text.rsplit_once(':') {
        Some((model, count)) => Ok((Some(model.into()), number(count)?)),
        None => Ok((None, number(text)?)),
    }
}

/// In ms since 1970. A time of day is the next one if `is_ahead`, and otherwise today's.
pub fn moment(text: &str, is_ahead: bool) -> Result<u64> {
    let text = text.trim().to_lowercase();
    if let Some(offset) = text.strip_prefix("now").filter(|offset| offset.starts_with(['+', '-'])) {
        let span = values::grace(&offset[1..])?.as_millis();
        let now = moments::now_ms();
        return Ok(if offset.starts_with('+') {
            now.saturating_add(span)
        } else {
            now.saturating_sub(span)
        });
    }
    let text = match text.as_str() {
        "midnight" => "00:00".into(),
        "noon" => "12:00".into(),
        "teatime" => "16:00".into(),
        _ if text.matches('-').count() == 3 => {
            text.rsplit_once('-').map(|(a, b)| format!("{a}t{b}")).unwrap_or(text)
        }
        _ => text,
    };
    match is_ahead {
        true => moments::future(&text),
        false if text.contains(':') && !text.contains('-') => {
            moments::past(&format!("today {text}"))
        }
        false => moments::past(&text),
    }
}

pub fn date(ms: u64) -> String {
    let time = i64::try_from(ms).ok().and_then(DateTime::from_timestamp_millis);
    time.map_or("Unknown".into(), |it| it.with_timezone(&Local).format("%FT%T").to_string())
}

/// `01:05:00` or `2-01:05:00`
pub fn clock(secs: u64) -> String {
    let time = format!("{:02}:{:02}:{:02}", secs / 3600 % 24, secs / 60 % 60, secs % 60);
    if secs < 86_400 { time } else { format!("{}-{time}", secs / 86_400) }
}

/// `5:00`, `1:05:00` or `2-01:05:00`
pub fn short_clock(secs: u64) -> String {
    match secs {
        ..3600 => format!("{}:{:02}", secs / 60, secs % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", secs / 3600, secs / 60 % 60, secs % 60),
        _ => clock(secs),
    }
}

pub fn size(mib: u64) -> String {
    if mib > 0 && mib.is_multiple_of(1024) { format!("{}G", mib / 1024) } else { format!("{mib}M") }
}

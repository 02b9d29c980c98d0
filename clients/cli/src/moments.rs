//! Moments as people write and read them, in this machine's time zone.

use anyhow::{Context, Result, bail};
use bus_schema::{Seconds, quote};
use chrono::{DateTime, Days, Local, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};

use crate::values::duration;

const FORMS: &str = "such as 2027-01-31, '2027-01-31 18:00', 18:00, or a span such as 2h";

pub fn now_ms() -> u64 {
    Local::now().timestamp_millis().max(0) as u64
}

/// In whole seconds, which is all that a table has room for.
pub fn span(from_ms: u64, to_ms: u64) -> Seconds {
    Seconds::new(to_ms.saturating_sub(from_ms) / 1000)
}

pub fn written(ms: u64) -> String {
    let time = i64::try_from(ms).ok().and_then(DateTime::from_timestamp_millis);
    time.map_or("never".into(), |it| it.with_timezone(&Local).format("%F %T").to_string())
}

/// A date, the last time that the clock showed this, or so long ago.
pub fn past(text: &str) -> Result<u64> {
    read(text, Local::now(), false)
}

/// A date, the next time that the clock shows this, or so long from now.
pub fn future(text: &str) -> Result<u64> {
    read(text, Local::now(), true)
}

fn read<Zone: TimeZone>(text: &str, now: DateTime<Zone>, is_ahead: bool) -> Result<u64> {
    let text = text.trim();
    let millis = |time: i64| time.max(0) as u64;
    if let Ok(time) = DateTime::parse_from_rfc3339(text) {
        return Ok(millis(time.timestamp_millis()));
    }
    if let Some(local) = on_the_wall(&text.to_lowercase(), now.naive_local(), is_ahead) {
        let time = now.timezone().from_local_datetime(&local).earliest();
        let skipped = || format!("{} is skipped when the clocks go forward", quote(text));
        return Ok(millis(time.with_context(skipped)?.timestamp_millis()));
    }
    let span = text.trim_start_matches("now").trim_start_matches('+').trim_end_matches("ago");
    let now = millis(now.timestamp_millis());
    match duration(span) {
        _ if text == "now" => Ok(now),
        // `2027-01` would be read as days and hours.
        Ok(span) if !text.contains(['-', ':']) => Ok(match is_ahead {
            true => now.saturating_add(span.as_millis()),
            false => now.saturating_sub(span.as_millis()),
        }),
        _ => bail!("{} is not a time {FORMS}", quote(text)),
    }
}

fn on_the_wall(text: &str, now: NaiveDateTime, is_ahead: bool) -> Option<NaiveDateTime> {
    let day = |text: &str| match text {
        "yesterday" => now.date().pred_opt(),
        "today" => Some(now.date()),
        "tomorrow" => now.date().succ_opt(),
        _ => text.parse::<NaiveDate>().ok(),
    };
    if let Some(date) = day(text) {
        return Some(date.and_time(NaiveTime::MIN));
    }
    if let Some((date, time)) = text.rsplit_once([' ', 't']) {
        return Some(day(date.trim())?.and_time(time.parse().ok()?));
    }
    let today = now.date().and_time(text.parse().ok()?);
    match (is_ahead, today > now) {
        (true, false) => today.checked_add_days(Days::new(1)),
        (false, true) => today.checked_sub_days(Days::new(1)),
        _ => Some(today),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moments_are_read_as_people_write_them() {
        let now = DateTime::parse_from_rfc3339("2027-01-31T12:00:00+02:00").unwrap();
        let hours_from_now = |text, is_ahead| {
            read(text, now, is_ahead)
                .ok()
                .map(|it| (it as i64 - now.timestamp_millis()) / 3_600_000)
        };
        for (text, past, future) in [
            ("2h", -2, 2),
            (" 1 day ago", -24, 24),
            ("now+3h", -3, 3),
            ("18:00", -18, 6),
            ("9:00:00", -3, 21),
            ("2027-01-31", -12, -12),
            ("2027-02-01 14:00", 26, 26),
            ("2027-02-01T14:00:00", 26, 26),
            ("2027-01-31T12:00:00Z", 2, 2),
            ("Tomorrow 08:00", 20, 20),
            ("yesterday", -36, -36),
        ] {
            let both = [false, true].map(|is_ahead| hours_from_now(text, is_ahead));
            assert_eq!(both, [Some(past), Some(future)], "{text}");
        }
        for text in ["", "soon", "5", "2027-01", "2027-02-30", "25:00", "31/01/2027"] {
            assert_eq!(hours_from_now(text, false), None, "{text}");
        }
    }
}

//! Packed lists of hosts, such as `n[01-03,07],m1`, and of counts, such as `2(x3),1`. Both keep their order.

use anyhow::{Context, Result, ensure};
use bus_schema::quote;

pub const MAX_HOSTS: usize = 65_536;
const MAX_NAME_BYTES: usize = 255;

pub fn expand(text: &str) -> Result<Vec<String>> {
    let (mut hosts, mut is_in_brackets) = (Vec::new(), false);
    let is_divider = |letter: char| {
        is_in_brackets = letter == '[' || (is_in_brackets && letter != ']');
        !is_in_brackets && (letter == ',' || letter.is_whitespace())
    };
    for part in text.split(is_divider).filter(|part| !part.is_empty()) {
        let names = expand_one(part, MAX_HOSTS - hosts.len());
        hosts.extend(names.with_context(|| format!("{} is not a list of hosts", quote(part)))?);
    }
    Ok(hosts)
}

fn expand_one(mut rest: &str, room: usize) -> Result<Vec<String>> {
    let (mut names, too_many) = (vec![String::new()], || format!("a list has at most {MAX_HOSTS}"));
    while !rest.is_empty() {
        let (plain, ranges) = rest.split_once('[').map_or((rest, None), |(a, b)| (a, Some(b)));
        ensure!(!plain.contains(']'), "a `]` has no `[`");
        let mut endings = Vec::from_iter(ranges.is_none().then(String::new));
        rest = "";
        if let Some(ranges) = ranges {
            let (inside, after) = ranges.split_once(']').context("a `[` has no `]`")?;
            for range in inside.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let number = |text: &str| {
                    let number = text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
                    number.with_context(|| format!("{} is not a number", quote(text)))
                };
                let (low, high) = (number(first)?, number(last)?);
                ensure!(low <= high, "{range} runs backwards");
                ensure!(high - low < room.saturating_sub(endings.len()) as u64, too_many());
                let width = first.len().min(MAX_NAME_BYTES + 1);
                endings.extend((low..=high).map(|number| format!("{number:0width$}")));
            }
            rest = after;
        }
        ensure!(names.len() * endings.len() <= room, too_many());
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        let bytes = longest(&names) + plain.len() + longest(&endings);
        ensure!(bytes <= MAX_NAME_BYTES, "a name has at most {MAX_NAME_BYTES} bytes");
        let join = |name| endings.iter().map(move |ending| format!("{name}{plain}{ending}"));
        names = names.iter().flat_map(join).collect();
    }
    Ok(names)
}

pub fn pack(hosts: &[impl AsRef<str>]) -> String {
    fn split(host: &str) -> (&str, &str) {
        let stem = host.trim_end_matches(|letter: char| letter.is_ascii_digit()).len();
        // A longer number might not be one that can be counted with.
        host.split_at(if host.len() - stem > 18 { host.len() } else { stem })
    }
    let hosts: Vec<_> = hosts.iter().map(|host| split(host.as_ref())).collect();
    let are_alike =
        |a: &(&str, &str), b: &(&str, &str)| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty();
    let pack_alike = |alike: &[(&str, &str)]| {
        if let [(stem, number)] = alike {
            return format!("{stem}{number}");
        }
        let mut ranges: Vec<(&str, &str)> = Vec::new();
        for &(_, number) in alike {
            let follows = |(first, last): &&mut (&str, &str)| {
                let width = first.len();
                last.parse::<u64>().is_ok_and(|last| format!("{:0width$}", last + 1) == number)
            };
            match ranges.last_mut().filter(follows) {
                Some((_, last)) => *last = number,
                None => ranges.push((number, number)),
            }
        }
        let text = |(first, last): &(&str, &str)| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        };
        format!("{}[{}]", alike[0].0, ranges.iter().map(text).collect::<Vec<_>>().join(","))
    };
    hosts.chunk_by(are_alike).map(pack_alike).collect::<Vec<_>>().join(",")
}

pub fn pack_counts(counts: &[u32]) -> String {
    let text = |same: &[u32]| match same.len() {
        1 => same[0].to_string(),
        times => format!("{}(x{times})", same[0]),
    };
    counts.chunk_by(|a, b| a == b).map(text).collect::<Vec<_>>().join(",")
}

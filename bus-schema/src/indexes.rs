//! The indexes of an array job, kept as ranges.

use std::fmt;
use std::str::FromStr;

use crate::limits::{MAX_ARRAY_RANGES, MAX_ARRAY_TASKS};
use crate::{ParseError, quote};

/// `last` is itself a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Range {
    first: u32,
    last: u32,
    step: u32,
}

impl Range {
    fn new(first: u32, bound: u32, step: u32) -> Self {
        let last = bound - (bound - first) % step;
        Self { first, last, step: if first == last { 1 } else { step } }
    }

    fn len(self) -> u64 {
        u64::from((self.last - self.first) / self.step) + 1
    }

    fn iter(self) -> impl Iterator<Item = u32> {
        (self.first..=self.last).step_by(self.step as usize)
    }

    fn read(text: &str) -> Result<Self, String> {
        let number = |text: &str| {
            let expected = |_| format!("{} is not a number from 0 to {}", quote(text), u32::MAX);
            text.trim().parse::<u32>().map_err(expected)
        };
        let (span, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        match (number(first)?, number(last)?, number(step)?) {
            (_, _, 0) => Err("a step is at least 1".into()),
            (first, last, _) if first > last => Err(format!("{first}-{last} runs backwards")),
            (first, last, step) => Ok(Self::new(first, last, step)),
        }
    }
}

/// A set of indexes, written `1-100`, `1,5,9` or `0-30:10`. That text is its JSON too.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Indexes(Vec<Range>);

impl Indexes {
    /// `first` to `last`, inclusive.
    pub fn range(first: u32, last: u32) -> Self {
        Self((first <= last).then(|| Range::new(first, last, 1)).into_iter().collect())
    }

    pub fn len(&self) -> u64 {
        self.0.iter().map(|range| range.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, index: u32) -> bool {
        let range = self.0.get(self.0.partition_point(|range| range.last < index));
        range.is_some_and(|it| it.first <= index && (index - it.first).is_multiple_of(it.step))
    }

    /// How many parts its text has between commas.
    pub fn parts(&self) -> usize {
        self.0.len()
    }

    /// In rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.skipping(0)
    }

    /// All but the lowest `count`, found without visiting those.
    pub fn skipping(&self, mut count: u64) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().flat_map(move |range| {
            let here = count.min(range.len());
            count -= here;
            range.iter().skip(here as usize)
        })
    }

    fn read(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let too_many_ranges = || format!("it has more than {MAX_ARRAY_RANGES} parts");
        if text.split(',').count() > MAX_ARRAY_RANGES {
            return Err(too_many_ranges());
        }
        let mut indexes = Self(text.split(',').map(Range::read).collect::<Result<_, _>>()?);
        if indexes.len() > MAX_ARRAY_TASKS {
            return Err(format!(
                "it has {} indexes, and the most is {MAX_ARRAY_TASKS}",
                indexes.len()
            ));
        }
        indexes.0.sort_unstable();
        if indexes.0.windows(2).any(|pair| pair[0].last >= pair[1].first) {
            indexes = indexes.iter().collect();
        }
        if indexes.0.len() > MAX_ARRAY_RANGES { Err(too_many_ranges()) } else { Ok(indexes) }
    }
}

impl FromIterator<u32> for Indexes {
    fn from_iter<I: IntoIterator<Item = u32>>(indexes: I) -> Self {
        let mut sorted: Vec<u32> = indexes.into_iter().collect();
        sorted.sort_unstable();
        sorted.dedup();
        let (mut ranges, mut rest) = (Vec::new(), sorted.as_slice());
        while let Some(&first) = rest.first() {
            let step = rest.get(1).map_or(1, |second| second - first);
            let even = 1 + rest.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
            // `3,9` reads better than `3-9:6`.
            let taken = if even < 3 && step > 1 { 1 } else { even };
            ranges.push(Range::new(first, rest[taken - 1], step));
            rest = &rest[taken..];
        }
        Self(ranges)
    }
}

impl FromStr for Indexes {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::read(text)
            .map_err(|why| ParseError(format!("{} is not a list of indexes: {why}", quote(text))))
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, Range { first, last, step }) in self.0.iter().enumerate() {
            let comma = if at == 0 { "" } else { "," };
            match step {
                _ if first == last => write!(f, "{comma}{first}")?,
                1 => write!(f, "{comma}{first}-{last}")?,
                _ => write!(f, "{comma}{first}-{last}:{step}")?,
            }
        }
        Ok(())
    }
}

serde_as_text!(Indexes);

/// [`Indexes`], then `%N` to run at most N at once: `1-100%10`. That text is its JSON too.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Array {
    indexes: Indexes,
    at_once: Option<u32>,
}

impl Array {
    /// Never empty.
    pub fn indexes(&self) -> &Indexes {
        &self.indexes
    }

    /// Never 0.
    pub fn at_once(&self) -> Option<u32> {
        self.at_once
    }
}

impl FromStr for Array {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let invalid = |why: String| {
            let form = "an array such as 1-100, 1,5,9, 0-30:10 or 1-100%10";
            ParseError(format!("{} is not {form}: {why}", quote(text)))
        };
        let (indexes, at_once) = match text.split_once('%') {
            None => (text, None),
            Some((indexes, count)) => match count.trim().parse() {
                Ok(count @ 1..) => (indexes, Some(count)),
                _ => return Err(invalid("after `%` comes how many run at once, from 1".into())),
            },
        };
        match Indexes::read(indexes).map_err(invalid)? {
            indexes if indexes.is_empty() => Err(invalid("it has no index".into())),
            indexes => Ok(Self { indexes, at_once }),
        }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.indexes.fmt(f)?;
        self.at_once.map_or(Ok(()), |count| write!(f, "%{count}"))
    }
}

serde_as_text!(Array);

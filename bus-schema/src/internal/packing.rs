//! How launches travel, so that what they share is in a message once and not once for each.
//!
//! A launch that is like the one before it goes as its differences from that one. Actors see only whole
//! launches.

#![expect(clippy::large_enum_variant, reason = "a launch is packed only while it is encoded")]

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Launch, LaunchId, Neighbours, OfferId, Outcome, Permit};
use crate::TaskId;
use crate::codec::Encoding;
use crate::limits::{BYTES_PER_TEXT, MAX_COPIED_BYTES};

#[derive(Serialize, Deserialize)]
enum Packed<'a> {
    Whole(Cow<'a, Launch>),
    Like(Box<Differences>),
}

#[derive(Clone, Serialize, Deserialize)]
struct Differences {
    launch: LaunchId,
    task: TaskId,
    gpus: Vec<String>,
    ports: Vec<u16>,
    permit: Permit,
    /// `None` removes the variable.
    env: Vec<(String, Option<String>)>,
    output: Option<String>,
    /// Empty if they are the same.
    neighbours: Vec<Option<Neighbours>>,
    traceparent: Option<String>,
}

impl Differences {
    /// `None` if the two differ in more than this can hold. Otherwise `last` has become `next`.
    fn between(last: &mut Launch, next: &Launch) -> Option<Self> {
        let Launch { allocation, permit, process, neighbours, traceparent, .. } = next;
        let mut own = Self {
            launch: allocation.launch,
            task: allocation.task.clone(),
            gpus: allocation.gpus.clone(),
            ports: allocation.ports.clone(),
            permit: *permit,
            env: Vec::new(),
            output: process.output.clone(),
            neighbours: Vec::from_iter(
                (*neighbours != last.neighbours).then(|| neighbours.clone()),
            ),
            traceparent: traceparent.clone(),
        };
        let mut before = last.process.env.iter().peekable();
        for (name, value) in &process.env {
            while let Some((gone, _)) = before.next_if(|(earlier, _)| *earlier < name) {
                own.env.push((gone.clone(), None));
            }
            if before.next_if(|(same, _)| *same == name).is_none_or(|(_, was)| was != value) {
                own.env.push((name.clone(), Some(value.clone())));
            }
        }
        own.env.extend(before.map(|(gone, _)| (gone.clone(), None)));
        own.clone().apply_to(last);
        (last == next).then_some(own)
    }

    fn apply_to(mut self, next: &mut Launch) {
        next.allocation.launch = self.launch;
        next.allocation.task = self.task;
        next.allocation.gpus = self.gpus;
        next.allocation.ports = self.ports;
        next.permit = self.permit;
        next.process.output = self.output;
        next.traceparent = self.traceparent;
        if let Some(neighbours) = self.neighbours.pop() {
            next.neighbours = neighbours;
        }
        for (name, value) in self.env {
            match value {
                Some(value) => next.process.env.insert(name, value),
                None => next.process.env.remove(&name),
            };
        }
    }
}

impl Launch {
    /// About the memory that its lists and texts take.
    fn bulk(&self) -> usize {
        let texts = (self.allocation.labels.iter().flat_map(|(name, value)| [name, value]))
            .chain(self.allocation.resources.custom.keys())
            .chain(self.neighbours.iter().flat_map(|neighbours| &neighbours.gpus));
        self.process.bulk() + texts.map(|text| text.len() + BYTES_PER_TEXT).sum::<usize>()
    }
}

/// Packs all of a message's launches, in their order.
fn pack<'a>(launches: impl Iterator<Item = &'a Launch>) -> impl Iterator<Item = Packed<'a>> {
    let mut last: Option<Cow<Launch>> = None;
    launches.map(move |launch| {
        match last.as_mut().and_then(|last| Differences::between(last.to_mut(), launch)) {
            Some(differences) => Packed::Like(Box::new(differences)),
            None => Packed::Whole(last.insert(Cow::Borrowed(launch)).clone()),
        }
    })
}

fn unpack<'a, E: de::Error>(
    packed: impl IntoIterator<Item = Packed<'a>>,
) -> Result<Vec<Launch>, E> {
    // An allocator adds to what a proxy has let through.
    let (mut launches, mut room) = (Vec::<Launch>::new(), 2 * MAX_COPIED_BYTES);
    for item in packed {
        launches.push(match (item, launches.last()) {
            (Packed::Whole(launch), _) => launch.into_owned(),
            (Packed::Like(_), None) => return Err(E::custom("the first launch is not whole")),
            (Packed::Like(differences), Some(last)) => {
                let left = room.checked_sub(last.bulk());
                room = left.ok_or_else(|| E::custom("its launches are too large"))?;
                let mut next = last.clone();
                differences.apply_to(&mut next);
                next
            }
        });
    }
    Ok(launches)
}

/// The most bytes that these launches take in a message, in either encoding.
pub fn packed_bytes<'a>(launches: impl Iterator<Item = &'a Launch>) -> usize {
    let packed: Vec<_> = pack(launches).collect();
    Encoding::Json.encode(&packed).map_or(usize::MAX, |json| json.len())
}

pub(super) mod launches {
    use super::*;

    pub fn serialize<S: Serializer>(launches: &[Launch], to: S) -> Result<S::Ok, S::Error> {
        pack(launches.iter()).collect::<Vec<_>>().serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Launch>, D::Error> {
        unpack(Vec::<Packed>::deserialize(from)?)
    }
}

/// A gang has an outcome for each of its agents, so launches are packed across outcomes.
pub(super) mod outcomes {
    use super::*;

    type Outcomes<L> = Vec<(OfferId, Outcome<L>)>;

    pub fn serialize<S: Serializer>(all: &[(OfferId, Outcome)], to: S) -> Result<S::Ok, S::Error> {
        let launches = all.iter().flat_map(|(_, outcome)| outcome.launches());
        let mut packed = pack(launches);
        let all = all.iter().map(|(offer, outcome)| (*offer, outcome.refilled(&mut packed)));
        all.collect::<Outcomes<Packed>>().serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Outcomes<Launch>, D::Error> {
        let (mut blanks, mut packed) = (Outcomes::<()>::new(), Vec::new());
        for (offer, outcome) in Outcomes::<Packed>::deserialize(from)? {
            blanks.push((offer, outcome.refilled(&mut std::iter::repeat(()))));
            if let Outcome::Launched { launches, .. } = outcome {
                packed.extend(launches);
            }
        }
        let mut launches = unpack::<D::Error>(packed)?.into_iter();
        Ok(blanks.iter().map(|(offer, blank)| (*offer, blank.refilled(&mut launches))).collect())
    }
}

impl<L> Outcome<L> {
    fn launches(&self) -> &[L] {
        if let Self::Launched { launches, .. } = self { launches } else { &[] }
    }

    /// The same outcome, with as many launches as it has taken from `source`.
    fn refilled<M>(&self, source: &mut impl Iterator<Item = M>) -> Outcome<M> {
        match *self {
            Self::Launched { ref launches, hit_headroom } => {
                Outcome::Launched { launches: source.take(launches.len()).collect(), hit_headroom }
            }
            Self::Declined { refuse, hit_headroom } => Outcome::Declined { refuse, hit_headroom },
            Self::Lapsed => Outcome::Lapsed,
            Self::Surplus => Outcome::Surplus,
        }
    }
}

//! How launches travel, so that what they share is in a message once and not once for each.
//!
//! A launch that is like the one before it goes as its differences from that one. Actors see only whole
//! launches.

#![expect(clippy::large_enum_variant, reason = "a launch is packed only while it is encoded")]

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Allocation, Launch, LaunchId, Neighbours, OfferId, Outcome, Permit, ProcessOptions};
use crate::TaskId;
use crate::codec::Encoding;
use crate::limits::{BYTES_PER_TEXT, MAX_COPIED_BYTES};

#[derive(Serialize, Deserialize)]
enum Packed<'a> {
    Whole(Cow<'a, Launch>),
    Like(Box<Differences>),
}

#[derive(Serialize, Deserialize)]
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
    /// `None` if the two differ in more than this can hold.
    fn between(last: &Launch, next: &Launch) -> Option<Self> {
        let Launch { allocation, permit, command, env, workdir, process, neighbours, traceparent } =
            next;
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
        if (command, workdir, allocation, process)
            != (&last.command, &last.workdir, &own.allocation(last), &own.process(last))
        {
            return None;
        }
        let mut before = last.env.iter().peekable();
        for (name, value) in env {
            while let Some((gone, _)) = before.next_if(|(earlier, _)| *earlier < name) {
                own.env.push((gone.clone(), None));
            }
            if before.next_if(|(same, _)| *same == name).is_none_or(|(_, was)| was != value) {
                own.env.push((name.clone(), Some(value.clone())));
            }
        }
        own.env.extend(before.map(|(gone, _)| (gone.clone(), None)));
        Some(own)
    }

    fn allocation(&self, last: &Launch) -> Allocation {
        let (task, gpus, ports) = (self.task.clone(), self.gpus.clone(), self.ports.clone());
        Allocation { launch: self.launch, task, gpus, ports, ..last.allocation.clone() }
    }

    fn process(&self, last: &Launch) -> ProcessOptions {
        ProcessOptions { output: self.output.clone(), ..last.process.clone() }
    }

    fn applied_to(mut self, last: &Launch) -> Launch {
        let mut env = last.env.clone();
        for (name, value) in std::mem::take(&mut self.env) {
            match value {
                Some(value) => env.insert(name, value),
                None => env.remove(&name),
            };
        }
        Launch {
            allocation: self.allocation(last),
            permit: self.permit,
            command: last.command.clone(),
            env,
            workdir: last.workdir.clone(),
            process: self.process(last),
            neighbours: self.neighbours.pop().unwrap_or_else(|| last.neighbours.clone()),
            traceparent: self.traceparent,
        }
    }
}

impl Launch {
    /// About the memory that its lists and texts take.
    fn bulk(&self) -> usize {
        let of_container = self.process.container.iter().flat_map(|container| {
            let volumes = container.volumes.iter();
            let paths = volumes.flat_map(|it| std::iter::once(&it.source).chain(&it.target));
            container.entrypoint.iter().flatten().chain(paths)
        });
        let pairs = self.env.iter().chain(&self.allocation.labels);
        let texts = (pairs.flat_map(|(name, value)| [name, value]))
            .chain(self.allocation.resources.custom.keys())
            .chain(self.neighbours.iter().flat_map(|neighbours| &neighbours.gpus))
            .chain(&self.command)
            .chain(&self.workdir)
            .chain(&self.process.output)
            .chain(of_container);
        let script = self.process.script.as_ref().map_or(0, |script| script.text.len());
        script + texts.map(|text| text.len() + BYTES_PER_TEXT).sum::<usize>()
    }
}

/// Packs all of a message's launches, in their order.
fn pack<'a>(launches: impl Iterator<Item = &'a Launch>) -> impl Iterator<Item = Packed<'a>> {
    let mut last = None;
    launches.map(move |launch| {
        match last.replace(launch).and_then(|last| Differences::between(last, launch)) {
            Some(differences) => Packed::Like(Box::new(differences)),
            None => Packed::Whole(Cow::Borrowed(launch)),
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
                differences.applied_to(last)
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

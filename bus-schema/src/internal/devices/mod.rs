//! Devices are one kind of thing: numbered items of an agent, which tasks hold whole or in part.
//!
//! To add a kind, give it a [`DeviceKind`]. The compiler then asks how much of it a task needs, which
//! ones a machine has, what they are called and how close they are to each other.

mod pool;

use std::fmt;
use std::ops::{Index, IndexMut};

pub use pool::Pool;

use super::{Allocation, Machine};
use crate::{Milli, Resources};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceKind {
    /// Numbered by its place in [`Machine::gpus`], which has its attributes.
    Gpu,
    Port,
}

impl DeviceKind {
    pub const ALL: [Self; 2] = [Self::Gpu, Self::Port];

    pub fn amount_in(self, resources: &Resources) -> Milli {
        match self {
            Self::Gpu => resources.gpus,
            Self::Port => Milli(resources.ports.saturating_mul(Milli::ONE.0)),
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gpu => "GPU",
            Self::Port => "port",
        })
    }
}

/// A pool of each kind.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Devices([Pool; DeviceKind::ALL.len()]);

impl Devices {
    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| own.add(other));
    }

    pub fn subtract(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| own.subtract(other));
    }
}

impl Index<DeviceKind> for Devices {
    type Output = Pool;

    fn index(&self, kind: DeviceKind) -> &Pool {
        &self.0[kind as usize]
    }
}

impl IndexMut<DeviceKind> for Devices {
    fn index_mut(&mut self, kind: DeviceKind) -> &mut Pool {
        &mut self.0[kind as usize]
    }
}

impl Allocation {
    /// The devices of one kind that it names.
    pub fn device_names(&self, kind: DeviceKind) -> Vec<String> {
        match kind {
            DeviceKind::Gpu => self.gpus.clone(),
            DeviceKind::Port => self.ports.iter().map(u16::to_string).collect(),
        }
    }

    /// How much it holds of each of them.
    pub fn share_of_each(&self, kind: DeviceKind) -> Milli {
        kind.amount_in(&self.resources).min(Milli::ONE)
    }
}

impl Machine {
    /// All of those that are in service.
    pub fn devices(&self, kind: DeviceKind) -> Pool {
        match kind {
            DeviceKind::Gpu => {
                let healthy = (0..).zip(&self.gpus).filter(|(_, gpu)| gpu.fault.is_none());
                healthy.map(|(number, gpu)| (number, gpu.capacity())).collect()
            }
            DeviceKind::Port => Pool::from(&self.ports),
        }
    }

    pub fn device_number(&self, kind: DeviceKind, name: &str) -> Option<u16> {
        match kind {
            DeviceKind::Gpu => self.gpus.iter().position(|gpu| gpu.uuid == name)?.try_into().ok(),
            DeviceKind::Port => name.parse().ok(),
        }
    }

    /// What an allocation holds here. One from an agent's earlier life may name a GPU that is gone.
    pub fn devices_of(&self, allocation: &Allocation) -> Devices {
        Devices(DeviceKind::ALL.map(|kind| {
            let share = allocation.share_of_each(kind);
            let names = allocation.device_names(kind);
            names.iter().filter_map(|name| Some((self.device_number(kind, name)?, share))).collect()
        }))
    }

    /// As [`Pool::choose`], by how close this machine's devices are.
    pub fn choose(&self, kind: DeviceKind, free: &Pool, amount: Milli) -> Option<Pool> {
        let link = |from: u16, to: u16| {
            let links = &self.gpus[usize::from(from)].closeness;
            links.get(usize::from(to)).copied().unwrap_or(0).into()
        };
        match kind {
            DeviceKind::Gpu => free.choose(amount, Some(&link)),
            DeviceKind::Port => free.choose(amount, None),
        }
    }
}

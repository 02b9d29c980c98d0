//! Which of an agent's devices a request gets. `Pool::choose` chooses, and this says from what.

use bus_schema::internal::{DeviceKind, Devices, Pool};
use bus_schema::{Milli, Resources};

use crate::core::policy::space::Space;
use crate::core::state::agent::Agent;

/// The devices of one kind that a request may use.
fn usable(agent: &Agent, space: &Space, kind: DeviceKind) -> Pool {
    match kind {
        // Models, holds and other users' fractions narrow these.
        DeviceKind::Gpu => (0..).zip(space.gpus.iter().copied().map(Milli)).collect(),
        DeviceKind::Port => agent.free_devices(kind),
    }
}

/// For one task. `shared` is the GPU on which packing would put a fraction.
pub fn for_task(
    agent: &Agent,
    space: &Space,
    asked: &Resources,
    shared: Option<usize>,
) -> Option<Devices> {
    let mut devices = Devices::default();
    for kind in DeviceKind::ALL {
        let amount = kind.amount_in(asked);
        if amount == Milli::ZERO {
            continue;
        }
        if let (DeviceKind::Gpu, Some((gpu, share, _))) = (kind, space.tightest_gpu(agent)) {
            devices[kind] = Pool::from_iter([(gpu as u16, share)]);
            continue;
        }
        let mut free = usable(agent, space, kind);
        if !amount.is_whole() {
            // Packing has weighed every GPU that is partly in use, so only its choice among those counts.
            let is_open = |&(number, left): &(u16, Milli)| {
                left == Milli::ONE || shared == Some(number.into())
            };
            free = free.iter().filter(is_open).collect();
        }
        devices[kind] = agent.machine.choose(kind, &free, amount)?;
    }
    Some(devices)
}

/// For a classic offer, which has up to these amounts: whole devices first, then what is left of shared ones.
pub fn for_offer(agent: &Agent, space: &Space, most: &Resources) -> Devices {
    let mut devices = Devices::default();
    for kind in DeviceKind::ALL {
        let amount = kind.amount_in(most);
        if amount == Milli::ZERO {
            continue;
        }
        let mut free = usable(agent, space, kind);
        let whole = Milli::whole(free.whole_count().min(amount.0 / Milli::ONE.0));
        let picked = &mut devices[kind];
        *picked = agent.machine.choose(kind, &free, whole).unwrap_or_default();

        let mut left = amount.0 - whole.0;
        if left == 0 {
            continue;
        }
        free.subtract(picked);
        let mut fullest_first: Vec<_> = free.iter().collect();
        fullest_first.sort_by_key(|&(_, free)| free);
        for (number, free) in fullest_first {
            let share = free.0.min(left);
            picked.add(&Pool::from_iter([(number, Milli(share))]));
            left -= share;
        }
    }
    devices
}

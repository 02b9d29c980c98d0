//! Ports of the agent's range that other programs have, and that tasks are therefore not given.

use bus_schema::Milli;
use bus_schema::internal::{DeviceKind, Machine};

use super::Agent;

impl Agent {
    /// Whether to look for another program on this port. A task's own port is left alone, since
    /// looking takes the port for a moment.
    pub fn may_probe(&self, port: u16) -> bool {
        self.settings.machine.ports.contains(port)
            && self.held.devices[DeviceKind::Port].get(port) == Milli::ZERO
    }

    pub(super) fn on_ports(&mut self, probed: Vec<(u16, bool)>) {
        let mut changed = false;
        for (port, is_taken) in probed {
            changed |= match is_taken && self.may_probe(port) {
                true => self.busy_ports.insert(port),
                false => self.busy_ports.remove(&port),
            };
        }
        if changed {
            self.register();
        }
    }

    pub(super) fn leave_out_busy_ports(&self, machine: &mut Machine) {
        for &port in &self.busy_ports {
            machine.total.ports -= u64::from(machine.ports.remove(port));
        }
    }
}

//! What an emulated agent claims to have, and how its tasks behave.

use std::time::Duration;

use bus_schema::internal::{Gpu, Launch, Machine};
use bus_schema::{AgentName, Milli, PortSet, Resources, Seconds};

pub const GPU_MEM_MIB: u64 = 80 * 1024;
const UTILISATION_VARIABLE: &str = "EMULATED_UTILISATION";
const DEFAULT_UTILISATION: u8 = 90;

/// Its GPUs are all of one model, and equally connected.
pub fn machine(name: &AgentName, mut total: Resources, model: &str) -> Machine {
    let count = (total.gpus.0 / Milli::ONE.0) as u32;
    let gpu = |minor| Gpu {
        uuid: format!("GPU-{name}-{minor}"),
        minor,
        model: model.to_owned(),
        mem_mib: Some(GPU_MEM_MIB),
        slice: None,
        closeness: vec![0; count as usize],
        fault: None,
    };
    let ports = PortSet::range(31000, 31999);
    total.ports = ports.len();
    Machine {
        hostname: name.to_string(),
        address: "127.0.0.1".into(),
        total,
        gpus: (0..count).map(gpu).collect(),
        ports,
        ..Machine::default()
    }
}

/// `sleep N` lasts N seconds, and any other command no time. `None` is for ever.
pub fn run_time(command: &[String]) -> Option<Seconds> {
    let seconds = match command {
        [program, time] if program.rsplit('/').next() == Some("sleep") => time.parse().ok(),
        _ => None,
    };
    Duration::try_from_secs_f64(seconds.unwrap_or(0f64).max(0.0)).ok().map(Seconds::from)
}

/// How busy the task keeps its GPUs, in percent.
pub fn utilisation(launch: &Launch) -> u8 {
    let named = launch.process.env.get(UTILISATION_VARIABLE).and_then(|text| text.parse().ok());
    named.unwrap_or(DEFAULT_UTILISATION).min(100)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sleep_takes_time() {
        let of = |line: &str| run_time(&line.split(' ').map(String::from).collect::<Vec<_>>());
        assert_eq!(of("/bin/sleep 1.5"), Some(Seconds::from_millis(1500)));
        assert_eq!(of("sleep infinity"), None);
        for line in ["true", "echo 5", "sleep", "sleep -1", "sleep nan"] {
            assert_eq!(of(line), Some(Seconds::new(0)), "{line}");
        }
    }
}

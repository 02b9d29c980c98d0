//! Shares one machine out among the agents of `tender dev`.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Result, ensure};
use bus_schema::{Milli, PortSet, UserName};
use tender_agent::machine::{Hardware, Offering};
use tender_agent::{Config, GpuPolicy, RunAs, Strangers};
use tender_launcher as launcher;

use super::Options;
use crate::cluster::agent::{DEFAULT_PORT_COUNT, FIRST_PORT};
use crate::cluster::launcher_command;

/// What a job gets by default. An agent has at least this, however small the machine.
const LEAST_CPUS: Milli = Milli::ONE;
const LEAST_MEM_MIB: u64 = 2048;

pub fn configs(
    options: &Options,
    dir: &Path,
    hardware: &Hardware,
    admin: &UserName,
) -> Result<Vec<Config>> {
    let count = u64::from(options.agents);
    let (whole, gpus) = (&hardware.resources, hardware.gpu_count() as u64);
    let (mut free_ports, mut first_gpu) = (PortSet::range(FIRST_PORT, u16::MAX), 0);
    let (policy, health_script) = (options.tasks.policy()?, options.tasks.health_script()?);
    let config = |number: u64| {
        let mut resources = options.resources.clone().unwrap_or_default();
        resources.cpus.get_or_insert(Milli(whole.cpus.0 / count).max(LEAST_CPUS));
        resources.mem_mib.get_or_insert((whole.mem_mib / count).max(LEAST_MEM_MIB));
        resources.disk_mib.get_or_insert(whole.disk_mib / count);
        resources
            .gpus
            .get_or_insert(Milli::whole(gpus / count + u64::from(number <= gpus % count)));
        let port_count = resources.ports.unwrap_or(DEFAULT_PORT_COUNT / count);
        let ports = free_ports.take(port_count);
        ensure!(ports.len() == port_count, "there are not {port_count} ports for each agent");
        let address = Some(Ipv4Addr::LOCALHOST.to_string());
        let offering = Offering { resources, first_gpu, ports, address, ..Offering::default() };
        let machine = hardware.describe(offering)?;
        first_gpu += machine.gpus.len();

        let name = format!("dev-{number}");
        let launcher = launcher::Config {
            device_control: options.device_control,
            allow_unisolated: true,
            exit_with_pid: options.private.then(std::process::id),
            ..launcher::Config::new(dir.join("agents").join(&name))
        };
        let (name, launcher_command) = (name.parse()?, launcher_command());
        // On a workstation, what else runs on the GPUs is its owner's business.
        let gpu_policy = GpuPolicy { strangers: Strangers::Warn, ..GpuPolicy::default() };
        Ok(Config {
            gpus: hardware.watch(&machine, gpu_policy),
            // Nor are its cores Tender's to give out.
            pins_tasks: false,
            name,
            machine,
            run_as: RunAs::AgentFor(admin.clone()),
            policy: policy.clone(),
            health_script: health_script.clone(),
            launcher,
            launcher_command,
        })
    };
    (1..=count).map(config).collect()
}

//! What an agent offers: what it finds, overridden by what its operator says.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use bus_schema::internal::{Gpu, Machine, Slice};
use bus_schema::limits::MAX_GPUS_PER_AGENT;
use bus_schema::{Milli, PortSet, ResourceSpec, Resources, RoleName, format_mib};
use tender_host::gpu::{self, Discovery, Inventory};
use tender_host::machine::TaskBudget;
use tracing::{error, info, warn};

use crate::gpus::memory::Memory;
use crate::network::address_of;
use crate::{AgentError, GpuPolicy, GpuWatch};

/// What was found on this machine.
pub struct Hardware {
    pub hostname: String,
    /// CPUs, disk, and the memory that the system can spare.
    pub resources: Resources,
    inventory: Option<Inventory>,
    notices: Vec<String>,
}

/// What the operator says of one agent.
#[derive(Debug, Clone, Default)]
pub struct Offering {
    pub resources: ResourceSpec,
    /// Its GPUs begin at this one, in NVML's order.
    pub first_gpu: usize,
    pub ports: PortSet,
    pub address: Option<String>,
    pub attributes: BTreeMap<String, String>,
    pub reserved_for: Option<RoleName>,
}

impl Hardware {
    /// Blocks. Disk is measured where `dir` is or will be.
    pub fn detect(dir: &Path) -> Result<Self, AgentError> {
        Self::detect_within(dir, gpu::USUAL_PATIENCE)
    }

    /// A GPU that fails, or is silent for `patience`, is listed if an agent in `dir` saw it earlier.
    pub fn detect_within(dir: &Path, patience: Duration) -> Result<Self, AgentError> {
        let host = tender_host::machine::Machine::detect()?;
        let mem_mib = TaskBudget::detect()?.offered_mem_mib();
        let mut resources = Resources::new(Milli(host.cpu_millis), mem_mib);
        let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
        resources.disk_mib = tender_host::machine::disk_space(existing)?.available_mib;
        // The agent reports an unreadable record when it starts to watch its GPUs.
        let known = Memory::read(dir, &tender_host::machine::boot_id()?).unwrap_or_default().gpus;
        let (inventory, notices) = match gpu::discover_among(&known, patience) {
            Discovery::NoGpus => (None, Vec::new()),
            Discovery::Unusable { cause, remedy } => {
                let notice = format!("this machine's GPUs cannot be used: {cause}; {remedy}");
                error!("{notice}");
                (None, vec![notice])
            }
            Discovery::Found(inventory) => {
                let problems = inventory.problems.clone();
                problems.iter().for_each(|problem| warn!("{problem}"));
                (Some(inventory), problems)
            }
        };
        Ok(Self { hostname: host.hostname, resources, inventory, notices })
    }

    pub fn gpu_count(&self) -> usize {
        self.inventory.as_ref().map_or(0, |inventory| inventory.gpus.len())
    }

    /// Anything may be overstated except GPUs and ports, which are particular things.
    pub fn describe(&self, offering: Offering) -> Result<Machine, AgentError> {
        let Offering { resources: spec, first_gpu, mut ports, address, attributes, reserved_for } =
            offering;
        let gpus = self.gpus(first_gpu..first_gpu + self.gpus_to_offer(spec.gpus, first_gpu)?);
        if let Some(count) = spec.ports {
            if count > ports.len() {
                return Err(AgentError::Settings(format!(
                    "ports={count} was asked for, but the agent's range has {}: widen --port-range",
                    ports.len()
                )));
            }
            ports = ports.take(count);
        }
        let all_gpus = Milli(gpus.iter().map(|gpu| gpu.capacity().0).sum());
        let mut total = spec.over(self.resources.clone()).with_gpus(all_gpus);
        total.ports = ports.len();
        if total.mem_mib > self.resources.mem_mib {
            let (offered, spare) = (format_mib(total.mem_mib), format_mib(self.resources.mem_mib));
            info!(
                "{offered} of memory is offered, but tasks that use over {spare} in all are ended"
            );
        }
        Ok(Machine {
            version: env!("CARGO_PKG_VERSION").into(),
            draining: None,
            images: Default::default(),
            hostname: self.hostname.clone(),
            address: address.unwrap_or_else(|| address_of(&self.hostname)),
            total,
            gpus,
            ports,
            attributes,
            reserved_for,
            notices: self.notices.clone(),
        })
    }

    /// Whether an agent that offers this may give its tasks cores of their own. It logs why not.
    pub fn claim_cores(&self, machine: &Machine) -> Result<bool, AgentError> {
        let allowed = Milli::whole(tender_host::machine::allowed_cpus()?.len() as u64);
        let obstacle = if machine.total.cpus > allowed {
            Some(format!("the agent offers {} CPUs, and has {allowed}", machine.total.cpus))
        } else if self.resources.cpus < allowed {
            Some("the agent's cgroup has a CPU quota, so it shares the machine's cores".into())
        } else {
            tender_host::machine::claim_cores().err().map(|error| format!("Tender {error}"))
        };
        Ok(obstacle.inspect(|why| info!("tasks get no cores of their own: {why}")).is_none())
    }

    /// How an agent watches the GPUs that [`describe`](Self::describe) gave it.
    pub fn watch(&self, machine: &Machine, policy: GpuPolicy) -> GpuWatch {
        let Some(Inventory { handle, gpus, .. }) = &self.inventory else {
            return GpuWatch::default();
        };
        let find = |offered: &Gpu| gpus.iter().find(|gpu| gpu.uuid == offered.uuid);
        let gpus = machine.gpus.iter().filter_map(find).map(|gpu| (*handle, gpu.clone())).collect();
        GpuWatch { gpus, policy }
    }

    fn gpus_to_offer(&self, asked: Option<Milli>, first: usize) -> Result<usize, AgentError> {
        let left = self.gpu_count().saturating_sub(first);
        let asked = asked.unwrap_or(Milli::whole(left as u64));
        let count = usize::try_from(asked.0 / Milli::ONE.0).unwrap_or(usize::MAX);
        let problem = if !asked.is_whole() {
            "an agent has whole GPUs".to_owned()
        } else if count > left {
            let taken =
                if first > 0 { format!(", {first} of them for other agents") } else { "".into() };
            format!(
                "{} GPU(s) were found{taken}; `tender doctor` shows each step",
                self.gpu_count()
            )
        } else if count > MAX_GPUS_PER_AGENT {
            format!(
                "an agent has at most {MAX_GPUS_PER_AGENT}; select some with --resources gpus=N"
            )
        } else {
            return Ok(count);
        };
        Err(AgentError::Settings(format!("cannot offer gpus={asked}: {problem}")))
    }

    fn gpus(&self, chosen: Range<usize>) -> Vec<Gpu> {
        let Some(inventory) = &self.inventory else { return Vec::new() };
        let all = inventory.gpus.iter().zip(&inventory.closeness);
        let describe = |(gpu, closeness): (&gpu::Gpu, &Vec<gpu::Closeness>)| Gpu {
            uuid: gpu.uuid.clone(),
            minor: gpu.minor,
            model: gpu.model.clone(),
            mem_mib: gpu.mem_mib,
            slice: (gpu.slice.as_ref())
                .map(|it| Slice { profile: it.profile.clone(), share: Milli(it.thousandths) }),
            closeness: closeness[chosen.clone()].iter().map(|&level| level as u8).collect(),
            fault: None,
        };
        all.skip(chosen.start).take(chosen.len()).map(describe).collect()
    }
}

//! Cuts tasks out of one offer.

use bus_schema::internal::{DeviceKind, Devices, Grant, Pool};
use bus_schema::v1::{Code, Problem, Task};
use bus_schema::{Kind, Milli, Resources};

/// What is left of an offer.
pub struct Remainder {
    resources: Resources,
    without_gpus: Option<Resources>,
    /// GPUs are numbered by their place in `gpu_uuids`.
    devices: Devices,
    gpu_uuids: Vec<String>,
    /// Whole GPUs that are promised to tasks. Their allocator picks which, by how they are connected.
    whole_promised: u64,
    /// As in [`Grant`]. Tasks take these from the end, whatever GPUs they name.
    gpu_shares: Option<Vec<(String, Milli)>>,
    /// Ports that tasks name, and so are not picked for others.
    named_ports: Pool,
    untouched: bool,
}

pub struct Piece {
    pub resources: Resources,
    /// Only the GPU of a fraction is named.
    pub gpus: Vec<String>,
    pub ports: Vec<u16>,
}

impl Piece {
    /// What the task asks for.
    pub fn unplaced(task: &Task) -> Self {
        let mut resources = task.resources.map(|_, amount| amount);
        resources.ports = resources.ports.max(task.port_numbers.len() as u64);
        Self { resources, gpus: Vec::new(), ports: Vec::new() }
    }
}

impl Remainder {
    pub fn of(Grant { offer, gpu_shares, .. }: &Grant) -> Self {
        let mut devices = Devices::default();
        devices[DeviceKind::Gpu] =
            (0..).zip(offer.gpu_devices.iter().map(|gpu| gpu.free)).collect();
        devices[DeviceKind::Port] = Pool::from(&offer.port_ranges);
        Self {
            resources: offer.resources.clone(),
            without_gpus: offer.without_gpus.clone(),
            devices,
            gpu_uuids: offer.gpu_devices.iter().map(|gpu| gpu.uuid.clone()).collect(),
            whole_promised: 0,
            gpu_shares: (!gpu_shares.is_empty()).then(|| gpu_shares.clone()),
            named_ports: Pool::default(),
            untouched: true,
        }
    }

    pub fn set_aside(&mut self, ports: &[u16]) {
        self.named_ports.add(&whole(ports));
    }

    fn exceeds(&self, asked: String, has: String) -> Problem {
        let left = if self.untouched { "" } else { " left after the tasks before it" };
        Problem::new(
            Code::ExceedsOffer,
            format!(
                "the task asks for {asked} and its offer has {has}{left}: ask for less, or wait for a bigger offer"
            ),
        )
    }

    /// Changes nothing unless the whole task fits.
    pub fn cut(&mut self, task: &Task) -> Result<Piece, Problem> {
        let mut resources = Piece::unplaced(task).resources;
        if let Some(shares) = &self.gpu_shares {
            let share = shares.last().map(|it| it.1).filter(|&share| share >= resources.gpus);
            let message = "each slot of this offer has its own part of a GPU: launch at most one task \
                           for each, and leave out their `gpus`";
            resources.gpus = share.ok_or_else(|| Problem::new(Code::ExceedsOffer, message))?;
        }
        if let Some(kind) = resources.shortage_in(&self.resources) {
            return Err(self.exceeds(
                kind.describe(resources.get(kind)),
                kind.number(self.resources.get(kind)),
            ));
        }
        let plain = self.without_gpus.as_ref().filter(|_| resources.gpus == Milli::ZERO);
        if let Some((plain, kind)) =
            plain.and_then(|plain| Some((plain, resources.shortage_in(plain)?)))
        {
            let (asked, has) = (kind.describe(resources.get(kind)), kind.number(plain.get(kind)));
            let message = format!(
                "the task has no GPU and asks for {asked}, but only {has} of the offer is left for such tasks: the rest is kept for its idle GPUs (see the offer's `without_gpus`)"
            );
            return Err(Problem::new(Code::GpuHeadroom, message));
        }
        let shared_gpu = self.find_shared_gpu(resources.gpus)?;
        let ports = self.find_ports(&task.port_numbers, resources.ports)?;

        self.whole_promised += resources.gpus.0 / Milli::ONE.0;
        self.devices[DeviceKind::Gpu].subtract(&shared_gpu);
        self.devices[DeviceKind::Port].subtract(&whole(&ports));
        let gpus = shared_gpu.numbers().map(|gpu| self.gpu_uuids[usize::from(gpu)].clone());
        let gpus = gpus.chain(self.gpu_shares.as_mut().and_then(Vec::pop).map(|it| it.0)).collect();
        if resources.gpus == Milli::ZERO {
            self.without_gpus.iter_mut().for_each(|plain| *plain -= &resources);
        }
        self.resources -= &resources;
        self.untouched = false;
        Ok(Piece { resources, gpus, ports })
    }

    /// Where a fraction goes. For whole GPUs it only checks that there are enough.
    fn find_shared_gpu(&self, asked: Milli) -> Result<Pool, Problem> {
        if self.gpu_shares.is_some() {
            return Ok(Pool::default());
        }
        let free = &self.devices[DeviceKind::Gpu];
        let unpromised = free.whole_count().saturating_sub(self.whole_promised);
        if asked.is_whole() {
            if asked > Milli::whole(unpromised) {
                let has = format!("{unpromised} wholly free");
                return Err(self.exceeds(Kind::Gpus.describe(asked.0), has));
            }
            return Ok(Pool::default());
        }
        let usable = free.only(|left| left < Milli::ONE || unpromised > 0);
        usable.choose(asked, None).ok_or_else(|| {
            let most = usable.iter().map(|(_, left)| left).max().unwrap_or_default();
            self.exceeds(format!("{asked} of one GPU"), format!("at most {most} of any one"))
        })
    }

    /// The ports that a task names, and then as many more as make `count`.
    fn find_ports(&self, named: &[u16], count: u64) -> Result<Vec<u16>, Problem> {
        if count == 0 {
            return Ok(Vec::new());
        }
        let mut free = self.devices[DeviceKind::Port].clone();
        let asked = whole(named);
        if let Some(port) = named.iter().find(|&&port| asked.get(port) > free.get(port)) {
            let message = format!(
                "port {port} is not in the offer, or is taken twice: pick from its `port_ranges`"
            );
            return Err(Problem::new(Code::ExceedsOffer, message));
        }
        free.subtract(&asked);
        free.subtract(&self.named_ports);
        let Some(more) = free.choose(Milli::whole(count - named.len() as u64), None) else {
            let has = named.len() as u64 + free.whole_count();
            return Err(self.exceeds(Kind::Ports.describe(count), has.to_string()));
        };
        Ok(named.iter().copied().chain(more.numbers()).collect())
    }
}

fn whole(ports: &[u16]) -> Pool {
    ports.iter().map(|&port| (port, Milli::ONE)).collect()
}

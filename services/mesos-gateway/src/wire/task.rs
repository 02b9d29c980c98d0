//! A `TaskInfo` as a Tender task. What would change how it runs, and cannot be honoured, refuses it.

use bus_schema::v1::{RegistryAuth, Task, Volume};
use bus_schema::{Kind, Milli, PortSet, Resources, quote};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::lenient::{Credential, Flag, KillPolicy, List, Number, Span, Wrapped, read};
use super::unsupported;

const MAX_NAME_CHARS: usize = 200;
/// Only the agent knows the sandbox's path.
const SHELL_PRELUDE: &str = r#"export MESOS_SANDBOX="$TENDER_SANDBOX"; "#;

#[derive(Debug)]
pub struct Launch {
    pub id: String,
    pub agent: Option<String>,
    /// With its ports, which stay ranges until an offer is known to hold them.
    pub task: Result<Box<(Task, PortSet)>, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TaskInfo {
    name: String,
    resources: List<Resource>,
    command: Command,
    container: Container,
    kill_policy: KillPolicy,
    max_completion_time: Option<Span>,
    executor: Option<IgnoredAny>,
    health_check: Option<IgnoredAny>,
    check: Option<IgnoredAny>,
    limits: serde_json::Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resource {
    name: String,
    scalar: Option<Wrapped<Number>>,
    ranges: Option<Ranges>,
    reservation: Option<IgnoredAny>,
    reservations: List<IgnoredAny>,
    disk: serde_json::Map<String, Value>,
}

#[derive(Deserialize)]
struct Ranges {
    #[serde(default)]
    range: List<Range>,
}

#[derive(Deserialize)]
struct Range {
    begin: Number,
    end: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Command {
    value: Option<String>,
    shell: Option<Flag>,
    arguments: List<String>,
    environment: Environment,
    uris: List<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Environment {
    variables: List<Variable>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    #[serde(default)]
    value: String,
    secret: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    #[serde(rename = "type")]
    kind: String,
    docker: Option<Docker>,
    mesos: Option<Mesos>,
    volumes: List<Mount>,
    network_infos: List<Network>,
    linux_info: serde_json::Map<String, Value>,
    rlimit_info: serde_json::Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Docker {
    image: String,
    network: Option<String>,
    port_mappings: List<IgnoredAny>,
    privileged: Flag,
    parameters: List<IgnoredAny>,
}

#[derive(Deserialize)]
struct Mesos {
    image: Option<Image>,
}

#[derive(Deserialize)]
struct Image {
    docker: Option<DockerImage>,
}

#[derive(Deserialize)]
struct DockerImage {
    name: String,
    credential: Option<Credential>,
    config: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Network {
    name: Option<String>,
    port_mappings: List<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mount {
    container_path: String,
    host_path: Option<String>,
    source: Value,
    mode: String,
}

pub fn no_reservations() -> String {
    let remedy = "an operator can give the role a guarantee, with `tender role set`";
    unsupported("reservations by frameworks are", remedy)
}

pub fn no_persistent_volumes() -> String {
    unsupported("persistent volumes are", "keep the data under a host path, or on shared storage")
}

fn refuse_if(asked: bool, what: &str, remedy: &str) -> Result<(), String> {
    if asked { Err(unsupported(what, remedy)) } else { Ok(()) }
}

impl Launch {
    /// Fails only if the task has no id, by which to tell of its mistakes.
    pub fn read(info: Value) -> Result<Self, String> {
        let id_in = |field: &str| info[field]["value"].as_str().map(String::from);
        let id = id_in("task_id").ok_or("a task has no text in `task_id.value`")?;
        let agent = id_in("agent_id").or_else(|| id_in("slave_id"));
        let info = read::<TaskInfo>(info).map_err(|it| format!("the task is not valid: {it}"));
        let task = info.and_then(|info| info.translate(&id)).map(Box::new);
        Ok(Self { id, agent, task })
    }
}

impl TaskInfo {
    fn translate(self, id: &str) -> Result<(Task, PortSet), String> {
        refuse_if(self.executor.is_some(), "custom executors are", "give the task a `command`")?;
        let is_checked = self.health_check.is_some() || self.check.is_some();
        refuse_if(is_checked, "health checks are", "probe the task from the framework")?;
        refuse_if(!self.limits.is_empty(), "`limits` are", "ask for as much in `resources`")?;
        let remedy = "download them in the command, or put them in an image";
        refuse_if(!self.command.uris.0.is_empty(), "fetching `uris` is", remedy)?;

        let (resources, ports) = sum(self.resources.0)?;
        let mut task = Task::new(id.parse().map_err(|it| format!("{it}"))?, Vec::new(), resources);
        task.grace_secs = self.kill_policy.grace();
        task.time_limit_secs = self.max_completion_time.and_then(|span| span.seconds());
        if !self.name.is_empty() {
            task.labels.insert("name".into(), self.name.chars().take(MAX_NAME_CHARS).collect());
        }
        let by_docker = self.container.apply(&mut task)?;
        self.command.apply(&mut task, by_docker)?;
        Ok((task, ports))
    }
}

fn sum(parts: Vec<Resource>) -> Result<(Resources, PortSet), String> {
    let (mut total, mut ports) = (Resources::default(), Vec::new());
    for part in parts {
        if part.reservation.is_some() || !part.reservations.0.is_empty() {
            return Err(no_reservations());
        }
        if !part.disk.is_empty() {
            return Err(no_persistent_volumes());
        }
        let name = quote(&part.name);
        let scalar = match (part.name.as_str(), part.scalar, part.ranges) {
            ("ports", _, Some(ranges)) => {
                for range in ranges.range.0 {
                    ports.push(range.ports()?);
                }
                continue;
            }
            ("ports", ..) => return Err("the resource \"ports\" needs `ranges`".into()),
            (_, Some(scalar), _) => scalar.value.0,
            _ => return Err(format!("the resource {name} needs a `scalar`")),
        };
        let amount = Milli::try_from((scalar * 1000.0).round() / 1000.0)
            .map_err(|cause| format!("the resource {name} is not valid: {cause}"))?;
        // Down, so that tasks which fit an offer by the framework's sums fit it by ours.
        let mib = (amount.0 / 1000).max(amount.0.min(1));
        let (kind, amount) = match part.name.as_str() {
            "cpus" => (Kind::Cpus, amount.0),
            "gpus" => (Kind::Gpus, amount.0),
            "mem" => (Kind::Mem, mib),
            "disk" => (Kind::Disk, mib),
            other => (Kind::Custom(other), amount.0),
        };
        total.set(kind, total.get(kind).saturating_add(amount));
    }
    if !total.gpus.is_whole() {
        return Err(format!("it asks for {} GPUs, and Mesos tasks have whole ones", total.gpus));
    }
    if total.cpus == Milli::ZERO || total.mem_mib == 0 {
        return Err("a task needs some `cpus` and some `mem` among its `resources`".into());
    }
    let ports = PortSet::from(ports);
    total.ports = ports.len();
    Ok((total, ports))
}

impl Range {
    fn ports(&self) -> Result<(u16, u16), String> {
        let (Number(begin), Number(end)) = (self.begin, self.end);
        let is_port = |number: f64| f64::from(number as u16) == number;
        match is_port(begin) && is_port(end) && begin <= end {
            true => Ok((begin as u16, end as u16)),
            false => Err(format!("{begin:?} to {end:?} is not a range of ports")),
        }
    }
}

impl Container {
    /// Tells whether it is for the Docker containerizer.
    fn apply(self, task: &mut Task) -> Result<bool, String> {
        let is_named = |it: &Network| it.name.is_some() || !it.port_mappings.0.is_empty();
        let mut own_network = self.network_infos.0.iter().any(is_named);
        let mut special = !self.linux_info.is_empty() || !self.rlimit_info.is_empty();
        let image = self.mesos.and_then(|mesos| mesos.image);
        let by_docker = self.kind == "DOCKER" || (image.is_none() && self.docker.is_some());
        if by_docker {
            let docker = self.docker.ok_or("a container of type DOCKER needs `docker.image`")?;
            own_network |= docker.network.is_some_and(|network| network != "HOST")
                || !docker.port_mappings.0.is_empty();
            special |= docker.privileged.0 || !docker.parameters.0.is_empty();
            task.image = Some(docker.image);
        } else if let Some(image) = image {
            let no_appc = || unsupported("appc images are", "use a Docker image");
            let image = image.docker.ok_or_else(no_appc)?;
            refuse_if(image.config.is_some(), "secrets are", "give the image a `credential`")?;
            task.registry_auth =
                image.credential.and_then(|it| Some(RegistryAuth::new(it.principal, it.secret?)));
            task.image = Some(image.name);
        }
        let what = "container networks and port mappings are";
        refuse_if(own_network, what, "use the HOST network, and ports from the offer")?;
        let what = "`privileged`, Docker `parameters`, `linux_info` and `rlimit_info` are";
        refuse_if(special, what, "leave them out")?;
        let bare_volumes = task.image.is_none() && !self.volumes.0.is_empty();
        refuse_if(bare_volumes, "volumes without an image are", "use the host's own path")?;
        task.volumes = self.volumes.0.into_iter().map(Mount::volume).collect::<Result<_, _>>()?;
        Ok(by_docker)
    }
}

impl Mount {
    fn volume(self) -> Result<Volume, String> {
        let newer = || self.source["host_path"]["path"].as_str().map(String::from);
        let source = self.host_path.or_else(newer).filter(|path| path.starts_with('/'));
        let source = source.filter(|_| self.container_path.starts_with('/')).ok_or_else(|| {
            let remedy = "give an absolute `host_path` and `container_path`";
            unsupported("volumes of sandboxes, images, drivers and secrets are", remedy)
        })?;
        let mut volume = Volume::new(source);
        volume.target = Some(self.container_path);
        volume.read_only = self.mode == "RO";
        Ok(volume)
    }
}

impl Command {
    fn apply(self, task: &mut Task, by_docker: bool) -> Result<(), String> {
        for variable in self.environment.variables.0 {
            refuse_if(variable.secret.is_some(), "secrets are", "give the variable a `value`")?;
            task.env.insert(variable.name, variable.value);
        }
        let (shell, arguments) = (self.shell.is_none_or(|flag| flag.0), self.arguments.0);
        let (words, replaces_entrypoint) = match self.value.filter(|value| !value.is_empty()) {
            None if task.image.is_some() => (arguments, false),
            None => return Err("the task has neither a `command.value` nor an image".into()),
            Some(script) if shell => {
                (vec!["/bin/sh".into(), "-c".into(), format!("{SHELL_PRELUDE}{script}")], true)
            }
            // Docker's containerizer hands them all to the entrypoint. To Mesos' own, `arguments`
            // is the whole of argv.
            Some(first) if by_docker => ([first].into_iter().chain(arguments).collect(), false),
            Some(first) => {
                ([first].into_iter().chain(arguments.into_iter().skip(1)).collect(), true)
            }
        };
        task.command = words;
        if replaces_entrypoint && task.image.is_some() {
            task.entrypoint = Some(task.command.drain(..1).collect());
        }
        Ok(())
    }
}

//! The clusters that are measured: their machines, tasks and roles.

use anyhow::Result;
use bus_schema::internal::{Machine, RoleTable, Shape};
use bus_schema::v1::RoleSettings;
use bus_schema::{AgentName, Milli, ResourceSpec, Resources, RoleName, Seconds};

use crate::machine::machine;

const SMALL: usize = 500;
const AGENTS_A_FRAMEWORK: usize = 50;
/// With quotas. Without, each framework has one.
const ROLES_A_FRAMEWORK: usize = 3;
const ROLES_A_DEPARTMENT: usize = 100;

/// Of each ten agents.
const MACHINES: [(&str, &str); 10] = [
    ("cpus=16,mem=64G,disk=500G", ""),
    ("cpus=32,mem=128G,disk=500G", ""),
    ("cpus=16,mem=64G,disk=500G", ""),
    ("cpus=32,mem=256G,disk=1000G,gpus=4", "A10"),
    ("cpus=32,mem=128G,disk=500G", ""),
    ("cpus=16,mem=64G,disk=500G", ""),
    ("cpus=64,mem=512G,disk=1000G", ""),
    ("cpus=96,mem=1024G,disk=2000G,gpus=8", "H100"),
    ("cpus=16,mem=64G,disk=500G", ""),
    ("cpus=96,mem=1024G,disk=2000G,gpus=8", "H100"),
];

/// Resources, the GPU model that it must have, and a time limit in seconds.
type Recipe = (&'static str, Option<&'static str>, Option<u64>);

const TASKS: [Recipe; 10] = [
    ("cpus=1,mem=2G", None, None),
    ("cpus=8,mem=32G", None, None),
    ("cpus=2,mem=8G,ports=1", None, None),
    ("cpus=2,mem=8G,gpus=0.5", None, None),
    ("cpus=4,mem=16G", None, Some(3600)),
    ("cpus=4,mem=32G,gpus=1", None, None),
    ("cpus=2,mem=24G", None, None),
    ("cpus=16,mem=48G,disk=100G", None, None),
    ("cpus=6,mem=12G", None, Some(300)),
    ("cpus=16,mem=64G,gpus=2", Some("H100"), None),
];

/// On a full cluster the first three fit only an agent that is held for them, and the others none.
const LARGE_TASKS: [Recipe; 5] = [
    ("cpus=32,mem=128G", None, None),
    ("cpus=64,mem=256G", None, None),
    ("cpus=64,mem=512G,gpus=8", None, None),
    ("cpus=128,mem=512G", None, None),
    ("cpus=64,mem=512G,gpus=16", None, None),
];

#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub agents: usize,
    pub shards: u16,
    /// Every framework always has wants that wait. Otherwise tasks are asked for one at a time.
    pub full: bool,
    pub quotas: bool,
}

impl Case {
    /// Each kind of cluster, small and then large.
    pub fn pairs(large: usize, shards: u16) -> Vec<Case> {
        let kinds = [(false, false), (false, true), (true, false), (true, true)];
        let pair =
            |(full, quotas)| [SMALL, large].map(|agents| Case { agents, shards, full, quotas });
        kinds.into_iter().flat_map(pair).collect()
    }

    pub fn name(&self) -> &'static str {
        match (self.full, self.quotas) {
            (false, false) => "half full",
            (false, true) => "half full with quotas",
            (true, false) => "full",
            (true, true) => "full with quotas",
        }
    }

    pub fn frameworks(&self) -> usize {
        self.agents / AGENTS_A_FRAMEWORK
    }

    pub fn roles(&self) -> usize {
        self.frameworks() * if self.quotas { ROLES_A_FRAMEWORK } else { 1 }
    }

    /// The roles in which a framework has work. With quotas, one role in ten leaves its guarantee
    /// unused.
    pub fn roles_of(&self, framework: usize) -> Result<Vec<RoleName>> {
        let own = (framework..self.roles()).step_by(self.frameworks());
        let is_active =
            |role: &usize| !self.quotas || !(role + role / self.frameworks()).is_multiple_of(10);
        own.filter(is_active).map(|role| self.role(role)).collect()
    }

    fn role(&self, number: usize) -> Result<RoleName> {
        let departments = self.roles().div_ceil(ROLES_A_DEPARTMENT).max(2);
        Ok(format!("department-{}/team-{number}", number % departments).parse()?)
    }

    /// Each role is guaranteed a part of what it would have in equal shares, and limited to twice
    /// that, except that one in seven is limited to what it has, and so waits at its limit.
    pub fn role_table(&self, in_use: &Resources) -> Result<RoleTable> {
        let mut table = RoleTable { revision: 1, ..RoleTable::default() };
        let percent_of_share = |percent: u64| {
            let part = |amount: u64| amount * percent / 100 / self.roles() as u64;
            let mut spec = ResourceSpec::default();
            spec.cpus = Some(Milli(part(in_use.cpus.0)));
            spec.mem_mib = Some(part(in_use.mem_mib));
            spec
        };
        for number in (0..self.roles()).filter(|_| self.quotas) {
            let mut settings = RoleSettings::new();
            settings.guarantee = percent_of_share(50);
            settings.limit = percent_of_share(if number % 7 == 0 { 110 } else { 220 });
            table.roles.insert(self.role(number)?, settings);
        }
        Ok(table)
    }
}

fn resources(spec: &str) -> Result<Resources> {
    Ok(spec.parse::<ResourceSpec>()?.over(Resources::default()))
}

pub fn machine_of(name: &AgentName, number: usize) -> Result<Machine> {
    let (spec, model) = MACHINES[number % MACHINES.len()];
    Ok(machine(name, resources(spec)?, model))
}

fn shapes(recipes: &[Recipe]) -> Result<Vec<Shape>> {
    let shape = |&(spec, model, limit): &Recipe| {
        let constraint = model.map(|model| format!("gpu.model=={model}").parse()).transpose()?;
        Ok(Shape {
            resources: resources(spec)?,
            constraints: constraint.into_iter().collect(),
            time_limit: limit.map(Seconds::new),
            ..Shape::classic("unset".parse()?, false)
        })
    };
    recipes.iter().map(shape).collect()
}

/// Their roles are yet to be set.
pub fn ordinary_shapes() -> Result<Vec<Shape>> {
    shapes(&TASKS)
}

pub fn large_shapes() -> Result<Vec<Shape>> {
    shapes(&LARGE_TASKS)
}

//! What allocators know of a want's tasks.

use serde::{Deserialize, Serialize};

use super::{Gpu, Grouping, RoleTable};
use crate::task::Placement;
use crate::v1::Want;
use crate::{Constraint, Milli, Resources, RoleName, Seconds, UserName, format_mib};

/// One task of a want, with the defaults filled in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub role: RoleName,
    pub resources: Resources,
    pub constraints: Vec<Constraint>,
    pub gpu_mem_mib: Option<u64>,
    pub mig: Option<String>,
    /// As [`Placement::is_sized_by_gpu`]. `resources` then has the least amount of a GPU that there is, so
    /// that all shards rank it alike, and [`Self::share_of`] tells the real one.
    pub is_sized_by_gpu: bool,
    pub grouping: Option<Grouping>,
    pub preemptible: bool,
    pub time_limit: Option<Seconds>,
    /// How many members its gang has.
    pub gang: Option<u32>,
    /// No two of those share an agent.
    pub spread: bool,
    pub priority: i32,
    /// As much of its priority as counts against other users.
    pub outranks: i32,
    /// If it is urgent: how long an ordinary job must have run before this may take its place.
    pub preempts_after: Option<Seconds>,
    /// Whose its tasks will be, if not the framework's user's.
    pub owner: Option<UserName>,
}

impl Shape {
    pub fn of(want: &Want, default_role: &RoleName, preemptible: bool, roles: &RoleTable) -> Self {
        let placement = want.placement();
        let (has_gpus, is_sized_by_gpu) = (placement.has_gpus(), placement.is_sized_by_gpu());
        // Every field is named, so that a new option does not compile until it is dealt with.
        let Placement {
            mut resources,
            role,
            mut constraints,
            time_limit_secs,
            priority,
            urgent,
            spread,
            gpu_mem_mib,
            mig,
            within,
            near,
        } = placement;
        resources.gpus = resources.gpus.max(Milli(is_sized_by_gpu.into()));
        let grouping = (within.map(Grouping::Within).or(near.map(Grouping::Near)))
            .or(has_gpus.then_some(Grouping::ByModel));
        let role = role.unwrap_or_else(|| default_role.clone());
        resources.custom.retain(|_, amount| amount.0 > 0);
        constraints.extend(want.image.is_some().then(Constraint::agent_runs_images));
        constraints.extend(Constraint::avoiding(&want.avoid));
        Self {
            resources,
            constraints,
            gpu_mem_mib,
            mig,
            is_sized_by_gpu,
            grouping: grouping.filter(|_| want.gang),
            preemptible: want.preemptible.unwrap_or(preemptible),
            time_limit: roles.time_limit(&role, time_limit_secs),
            priority,
            gang: want.gang.then(|| want.count.unwrap_or(1)),
            spread: spread && want.gang,
            outranks: priority.min(roles.max_priority(&role)).max(0),
            preempts_after: roles.preempts_after(&role).filter(|_| urgent),
            role,
            owner: None,
        }
    }

    #[must_use]
    pub fn owned_by(self, user: &UserName) -> Self {
        Self { owner: Some(user.clone()), ..self }
    }

    /// If it asks for a fraction of a GPU: whose that will be.
    pub fn sharer(&self) -> Option<&UserName> {
        self.owner.as_ref().filter(|_| !self.resources.gpus.is_whole())
    }

    /// How much a task would hold of this GPU, if its size and kind will do.
    pub fn share_of(&self, gpu: &Gpu) -> Option<Milli> {
        let (asked, size) = (self.gpu_mem_mib.unwrap_or(0), gpu.mem_mib.unwrap_or(0));
        let thousandths = asked.saturating_mul(Milli::ONE.0);
        if let Some(slice) = &gpu.slice {
            let is_named =
                self.mig.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(&slice.profile));
            (self.is_sized_by_gpu && is_named && size >= asked).then_some(slice.share)
        } else if self.is_sized_by_gpu {
            (self.mig.is_none() && size >= asked).then(|| Milli(thousandths.div_ceil(size.max(1))))
        } else {
            let share = self.resources.gpus.min(Milli::ONE);
            (size.saturating_mul(share.0) >= thousandths).then_some(share)
        }
    }

    /// Whether its tasks could waste much of one device, and little of another.
    pub fn is_sized_by_memory(&self) -> bool {
        self.is_sized_by_gpu && self.mig.is_none()
    }

    /// The attribute of which all its gang's agents must have one value.
    pub fn within(&self) -> Option<&str> {
        if let Some(Grouping::Within(attribute)) = &self.grouping { Some(attribute) } else { None }
    }

    /// What so many of its tasks need, in words.
    pub fn needs(&self, tasks: u64) -> String {
        let all = self.resources.times(tasks);
        let each = if tasks == 1 { "" } else { " for each task" };
        match (&self.mig, self.gpu_mem_mib.map(format_mib)) {
            (Some(profile), size) => {
                let size = size.map(|it| format!(" of at least {it}")).unwrap_or_default();
                format!("{} with a MIG slice {profile}{size}{each}", all.with_gpus(Milli::ZERO))
            }
            (_, Some(size)) if self.is_sized_by_gpu => {
                format!("{} with {size} of one GPU{each}", all.with_gpus(Milli::ZERO))
            }
            (_, Some(size)) if !self.resources.gpus.is_whole() => {
                format!("{all} where each part of a GPU is at least {size}")
            }
            (_, Some(size)) => format!("{all} with at least {size} on each GPU"),
            (None, None) => all.to_string(),
        }
    }

    /// Stands for a classic framework, which names no resources.
    pub fn classic(role: RoleName, preemptible: bool) -> Self {
        let (resources, constraints) = (Resources::default(), Vec::new());
        Self {
            role,
            resources,
            constraints,
            gpu_mem_mib: None,
            mig: None,
            is_sized_by_gpu: false,
            grouping: None,
            preemptible,
            time_limit: None,
            gang: None,
            spread: false,
            priority: 0,
            outranks: 0,
            preempts_after: None,
            owner: None,
        }
    }
}

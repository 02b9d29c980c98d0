//! Where a task may go.

use crate::limits::{MAX_CONSTRAINTS, MAX_NAME_BYTES, MAX_QUANTITY};
use crate::v1::{Code, Problem};
use crate::{Milli, Seconds, quote};

macro_rules! placement_fields {
    ($($user:tt)*) => { shared_fields! {
        [$($user)*]
        /// It goes from a job to its want, and becomes the allocators' [`crate::internal::Shape`].
        #[derive(Eq, PartialOrd, Ord)]
        pub struct Placement (placement, set_placement) {
            resources: crate::Resources,
            ;
            /// If it is left out, a job has its user's default role, and a want its framework's first.
            role: Option<crate::RoleName>,
            constraints: Vec<crate::Constraint>,
            /// For each attempt of each task. Its role's default if left out, and never more than its
            /// role's maximum.
            time_limit_secs: Option<crate::Seconds>,
            /// Higher goes first among one user's jobs, or one framework's wants, in a role. Up to the
            /// role's `max_priority` it also counts against other users there.
            priority: i32,
            /// It goes first, and may take the place of ordinary jobs. Its role needs `may_preempt`.
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            urgent: bool,
            /// Each member of its gang gets an agent of its own.
            spread: bool,
            /// With `gpus`, only GPUs of which each task gets at least so much memory. Without, each task
            /// gets so much of one GPU, or a MIG slice that has it.
            #[serde(skip_serializing_if = "Option::is_none")]
            gpu_mem_mib: Option<u64>,
            /// Each task gets a MIG slice of this profile, such as `1g.10gb`, in place of `gpus`.
            #[serde(skip_serializing_if = "Option::is_none")]
            mig: Option<String>,
            /// All of its gang's agents have the same value of this attribute, such as `rack`.
            #[serde(skip_serializing_if = "Option::is_none")]
            within: Option<String>,
            /// Its gang's agents have as few values of this attribute as can be, once it has room.
            #[serde(skip_serializing_if = "Option::is_none")]
            near: Option<String>,
        }
    } };
}

placement_fields!(define);

impl Placement {
    pub fn has_gpus(&self) -> bool {
        self.resources.gpus > Milli::ZERO || self.is_sized_by_gpu()
    }

    /// Whether how much of a GPU a task holds depends on which it gets.
    pub fn is_sized_by_gpu(&self) -> bool {
        self.resources.gpus == Milli::ZERO && (self.gpu_mem_mib.is_some() || self.mig.is_some())
    }

    /// What is wrong with it unless it is a gang's.
    pub fn problem_outside_gang(&self) -> Option<&'static str> {
        (self.within.is_some() || self.near.is_some())
            .then_some("`within` and `near` keep the members of a gang together, and it is no gang")
    }

    pub fn check(&self) -> Result<(), Problem> {
        // Every field is named, so that a new option does not compile until it is dealt with.
        let Self {
            resources,
            constraints,
            time_limit_secs,
            role: _,
            priority: _,
            urgent: _,
            spread: _,
            gpu_mem_mib,
            mig,
            within,
            near,
        } = self;
        let is_name = |text: &str| {
            let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-+/".contains(it);
            (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(is_plain)
        };
        let mistake = if gpu_mem_mib.is_some_and(|mib| !(1..=MAX_QUANTITY).contains(&mib)) {
            Some(format!("a task's GPU memory is 1 to {MAX_QUANTITY} MiB"))
        } else if let Some(profile) = mig.as_ref().filter(|it| !is_name(it)) {
            Some(format!("{} is not a MIG profile, such as 1g.10gb", quote(profile)))
        } else if mig.is_some() && resources.gpus > Milli::ZERO {
            Some("a task gets one MIG slice in place of GPUs: leave out `gpus`".into())
        } else if let Some(name) = within.iter().chain(near).find(|it| !is_name(it)) {
            Some(format!("{} is not the name of an attribute, such as rack", quote(name)))
        } else {
            (within.is_some() && near.is_some()).then(|| "give `within` or `near`, not both".into())
        };
        if let Some(mistake) = mistake {
            return Err(Problem::new(Code::BadRequest, mistake));
        }
        if let Some(problem) = resources.task_shape_problem() {
            return Err(Problem::new(Code::BadRequest, problem));
        }
        if *time_limit_secs == Some(Seconds::new(0)) {
            let message =
                "a time limit of 0 would end each task as it starts: leave it out to have none";
            return Err(Problem::new(Code::BadRequest, message));
        }
        if constraints.len() > MAX_CONSTRAINTS {
            let count = constraints.len();
            let message = format!("it has {count} constraints and may have {MAX_CONSTRAINTS}");
            return Err(Problem::new(Code::TooLarge, message));
        }
        Ok(())
    }
}

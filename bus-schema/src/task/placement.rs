//! Where a task may go.

use crate::Seconds;
use crate::limits::MAX_CONSTRAINTS;
use crate::v1::{Code, Problem};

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
        }
    } };
}

placement_fields!(define);

impl Placement {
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
        } = self;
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

//! Why work waits.

use crate::{Resources, Seconds, WantId};

words! {
    /// What stands between a want and an offer.
    Cause {
        NoAgents = "no_agents",
        /// These agents are too small, or lack a kind of resource.
        NeverFits = "never_fits",
        /// These agents have too little free.
        Busy = "busy",
        Constraint = "constraint",
        /// These agents are reserved for another role.
        Reservation = "reservation",
        Unreachable = "unreachable",
        Draining = "draining",
        /// These agents could run it but for GPUs that are out of service.
        GpuFault = "gpu_fault",
        /// What is free there is kept for GPU tasks.
        Headroom = "headroom",
        /// What is free there is held for a request that is ahead or level.
        Hold = "hold",
        /// What would fit is in offers that are not yet answered.
        OpenOffer = "open_offer",
        /// The framework declined these agents.
        Filtered = "filtered",
        Limit = "limit",
        /// What is free is another role's unused guarantee.
        Guarantee = "guarantee",
        /// Others are ahead of it.
        FairShare = "fair_share",
        /// Nobody is ahead of it.
        NextInLine = "next_in_line",
        /// Tasks are being preempted for it.
        Reclaiming = "reclaiming",
        /// Some members of the gang fit, but not all.
        Gang = "gang",
        Suppressed = "suppressed",
        /// The framework has made no call for too long.
        Silent = "silent",
        /// The framework declines or ignores its offers, so it gets them slowly.
        OfferWindow = "offer_window",
        /// Its tasks and open offers already make up its count.
        Satisfied = "satisfied",
        /// It fits on these agents now.
        Fits = "fits",
        /// The user's earlier jobs go first.
        EarlierJobs = "earlier_jobs",
        /// A job that it is to run after has not finished.
        Dependency = "dependency",
        /// Its owner or an administrator has put the job on hold.
        JobHeld = "job_held",
        /// The time at which the job may begin has not come.
        BeginTime = "begin_time",
        /// As many of the array's tasks run as its `%N` allows.
        ArrayLimit = "array_limit",
        /// A shard did not answer, so its agents are left out.
        ShardSilent = "shard_silent",
        /// A server has just taken over, and agents are still reporting their tasks.
        Failover = "failover",
        /// The want names these agents in `avoid`.
        Avoided = "avoided",
        /// These agents cannot run images.
        NoImages = "no_images",
        /// Its tasks are placed, and their agents are fetching the image.
        PullingImage = "pulling_image",
        /// There is room, but a shard has so many new offers open that it waits for answers.
        Pace = "pace",
        /// Its last launch was refused, or did not reach its agent.
        LaunchRefused = "launch_refused",
        /// Its tasks could not start on an agent.
        FailedToStart = "failed_to_start",
        /// It was ended through no fault of its own, and is queued again.
        Interrupted = "interrupted",
        /// It runs, and makes no progress.
        Stalled = "stalled",
        /// It holds GPUs that it does not use.
        GpuIdle = "gpu_idle",
        /// It uses more than its part of a shared GPU's memory, and is about to be ended.
        GpuMemory = "gpu_memory",
    }
}

message! {
    pub struct Finding { code: Cause, message: String, ; }
}

message! {
    /// How one want, or the classic offers of one role, stand.
    pub struct Standing {
        /// What is asked for, in one line.
        summary: String,
        ;
        want: Option<WantId>,
        resources: Option<Resources>,
        /// As in the want.
        gpu_mem_mib: Option<u64>,
        mig: Option<String>,
        /// There are agents, and they could not run it even if they were empty.
        never_fits: bool,
        causes: Vec<Finding>,
        /// Which of those it chiefly waits for.
        chief: Option<Finding>,
        /// When its next task is likely to start, while it waits only for its turn and for room.
        start: Option<TimeRange>,
        /// How many of its tasks or gangs could run at once, and how long it is likely to take for each such
        /// number of further ones to start.
        round_size: u64,
        round: Option<TimeRange>,
    }
}

impl Standing {
    /// What stops a request although there may be room for it, strongest first.
    pub const RULES: &[Cause] = &[
        Cause::JobHeld,
        Cause::BeginTime,
        Cause::NoAgents,
        Cause::Dependency,
        Cause::ArrayLimit,
        Cause::Silent,
        Cause::Suppressed,
        Cause::Failover,
        Cause::Limit,
    ];

    /// The chief cause, where `wider` also hold for a whole job or framework.
    pub fn chief_with<'a>(standing: Option<&'a Self>, wider: &'a [Finding]) -> Option<&'a Finding> {
        let rule = Self::RULES.iter().find_map(|rule| wider.iter().find(|it| it.code == *rule));
        rule.or_else(|| standing?.chief.as_ref()).or(wider.first())
    }
}

message! {
    /// An estimate, in time from now.
    #[derive(Copy)]
    pub struct TimeRange { earliest_secs: Seconds, latest_secs: Seconds, ; }
}

impl std::fmt::Display for TimeRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.earliest_secs, self.latest_secs.max(Seconds::new(1))) {
            (earliest, latest) if earliest < Seconds::new(1) => write!(f, "within {latest}"),
            (earliest, latest) => write!(f, "in {earliest} to {latest}"),
        }
    }
}

message! {
    /// The body of `explain`.
    #[derive(Default)]
    pub struct Explain {
        ;
        /// Empty means all.
        wants: Vec<WantId>,
    }
}

message! {
    /// The reply to `explain`.
    #[derive(Default)]
    pub struct Explanation {
        ;
        /// What holds up the framework as a whole.
        causes: Vec<Finding>,
        wants: Vec<Standing>,
    }
}

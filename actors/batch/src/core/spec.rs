//! Checking what was submitted, and turning it into wants.

use bus_schema::limits::{
    BYTES_PER_TEXT, MAX_CALL_BYTES, MAX_COPIED_BYTES, MAX_GANG, MAX_ID_BYTES, MAX_JOB_BYTES,
    MAX_LAUNCHES_BYTES, MAX_RETRIES,
};
use bus_schema::task::Placement;
use bus_schema::v1::{Code, JobSpec, Problem, Submit, Want};
use bus_schema::{Constraint, Resources, UserName, WantId};
use serde::Serialize;

use super::output;

const MAX_NAME_CHARS: usize = 128;
const MAX_LABELS_BYTES: usize = 4096;
const MAX_DEPENDENCIES: usize = 1000;
/// Of all of a job's constraints, so that a few jobs cannot fill the demand.
const MAX_CONSTRAINTS_BYTES: usize = 8 * 1024;
/// What a task has that its job does not: ids, labels and Tender's variables.
const TASK_EXTRA_BYTES: usize = 1024;
/// What each member of a gang adds, with its offer, its address and its place in a trace.
const MEMBER_BYTES: usize = 320;
/// The same on the way to its agent, where each member also has the whole path of its output.
const LAUNCHED_MEMBER_BYTES: usize = 480;
/// The variables and labels that Tender adds to a member.
const ADDED_PAIRS: usize = 32;
/// A call less the fields around its list.
pub const CALL_BUDGET: usize = MAX_CALL_BYTES - 1024;

/// What cannot be encoded fits nowhere.
pub fn json_bytes(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(MAX_CALL_BYTES, |json| json.len())
}

/// The most that one task of a job adds to an accept.
pub fn task_bytes(spec: &JobSpec, spec_bytes: usize) -> usize {
    spec_bytes + output::extra_bytes(spec) + TASK_EXTRA_BYTES
}

pub fn has_several_tasks(spec: &JobSpec) -> bool {
    spec.gang.is_some_and(|members| members > 1 && !spec.once)
        || spec.array.as_ref().is_some_and(|array| array.indexes().len() > 1)
}

/// Fills in the defaults, or says what is wrong.
pub fn admit(user: &UserName, submit: &mut Submit) -> Result<(), Problem> {
    if submit.token.as_ref().is_some_and(|token| !(1..=MAX_ID_BYTES).contains(&token.len())) {
        return Err(Problem::new(
            Code::BadRequest,
            format!("a token has 1 to {MAX_ID_BYTES} bytes"),
        ));
    }
    let spec = &mut submit.job;
    check_options(spec)?;
    for earlier in [&mut spec.after, &mut spec.after_any, &mut spec.after_failure] {
        earlier.sort_unstable();
        earlier.dedup();
    }
    spec.role.get_or_insert_with(|| user.into());
    spec.name.get_or_insert_with(|| {
        let program = spec.command.first().or(spec.image.as_ref());
        // Everyone sees the name, and a whole line of shell may have been given as the program.
        let words = program.into_iter().flat_map(|program| program.split_whitespace());
        let program = words.take(1).find(|word| !word.contains('='));
        let program = program.and_then(|program| program.rsplit('/').next());
        program.unwrap_or_default().chars().take(MAX_NAME_CHARS).collect()
    });
    excess_in(spec).map_or(Ok(()), |excess| Err(Problem::new(Code::TooLarge, excess)))
}

pub fn check_options(spec: &JobSpec) -> Result<(), Problem> {
    match mistake_in(spec) {
        Some(mistake) => Err(Problem::new(Code::BadRequest, mistake)),
        None => spec.placement().check(),
    }
}

/// Takes out what is needed only to launch its tasks, and tells whether there was any.
pub fn erase_secrets(spec: &mut JobSpec) -> bool {
    let (env, login) = (std::mem::take(&mut spec.env), spec.registry_auth.take());
    spec.script.take().is_some() || !env.is_empty() || login.is_some()
}

/// What its owner should know of a job that is taken.
pub fn remarks(spec: &JobSpec) -> Vec<Problem> {
    let is_set = |name: &&&str| spec.gang.is_some() && (!spec.once || name.starts_with("TENDER_"));
    let of_gang = JobSpec::GANG_VARIABLES.iter().filter(is_set);
    let given =
        JobSpec::VARIABLES.iter().chain(of_gang).filter(|&&name| spec.env.contains_key(name));
    let overridden = given.map(|name| {
        let hint =
            if name.starts_with("CUDA_") { ": its GPUs are those that it asks for" } else { "" };
        let message = format!("Tender sets {name} itself, so the job's value is not used{hint}");
        Problem::new(Code::VariableOverridden, message)
    });
    overridden.chain(spec.constraints.iter().filter_map(Constraint::doubt)).collect()
}

fn mistake_in(spec: &JobSpec) -> Option<String> {
    Some(if let Some(problem) = spec.process().problem() {
        problem
    } else if spec.name.as_ref().is_some_and(|name| name.chars().count() > MAX_NAME_CHARS) {
        format!("a job's name has at most {MAX_NAME_CHARS} characters")
    } else if spec.gang.is_some() && spec.array.is_some() {
        "a job is an array or a gang, not both: submit a job for each gang".into()
    } else if spec.gang.is_some_and(|members| !(1..=MAX_GANG).contains(&members)) {
        format!("a gang has 1 to {MAX_GANG} members")
    } else if spec.urgent && spec.preemptible {
        "a job is urgent or preemptible, not both".into()
    } else if spec.retries.max(spec.resumes) > MAX_RETRIES {
        format!("a job has at most {MAX_RETRIES} retries, and as many resumes")
    } else if spec.stall_timeout_secs.is_some() && !spec.placement().has_gpus() {
        "only a job with GPUs is watched for stalls, so leave out its stall timeout".into()
    } else if spec.stall_timeout_secs.is_some() && spec.mig.is_some() {
        "a MIG slice reports no utilisation, so no stall can be seen: leave out the stall timeout"
            .into()
    } else if spec.spread && spec.gang.is_none() {
        "only a gang can be spread over machines".into()
    } else if let (None, Some(problem)) = (spec.gang, spec.placement().problem_outside_gang()) {
        problem.into()
    } else if spec.once && spec.gang.is_none() {
        "only a gang can run its command once, and hold its other members for steps".into()
    } else if json_bytes(&spec.labels) > MAX_LABELS_BYTES {
        format!("a job's labels take at most {MAX_LABELS_BYTES} bytes")
    } else if spec.on_end.as_ref().is_some_and(|line| line.trim().is_empty() || line.contains('\0'))
    {
        "the command for the job's end is empty, or holds a NUL byte".into()
    } else if let Some(both) =
        spec.after.iter().take(MAX_DEPENDENCIES).find(|id| spec.after_failure.contains(id))
    {
        format!("job {both} cannot both finish and fail, so this job would never run")
    } else if let Some((warning, limit)) = spec.warning.as_ref().zip(spec.time_limit_secs)
        && limit.as_millis() > 0
        && warning.before_secs >= limit
    {
        format!(
            "the signal is to come {} before a time limit of {limit}, which is before the task can \
             be ready for it: give a shorter time after the `@`, or a longer limit",
            warning.before_secs
        )
    } else if super::dependencies::of(spec).count() > MAX_DEPENDENCIES {
        format!("a job runs after at most {MAX_DEPENDENCIES} others")
    } else if (spec.stdin || spec.pty.is_some()) && has_several_tasks(spec) {
        "only a job of one task can have a terminal or stdin, not an array or a gang".into()
    } else {
        return output::mistake_in(spec);
    })
}

fn excess_in(spec: &JobSpec) -> Option<String> {
    let bytes = json_bytes(spec);
    let members = spec.gang.unwrap_or(0) as usize;
    let gang_bytes = task_bytes(spec, bytes) + members * (MEMBER_BYTES + output::own_bytes(spec));
    let remedy = "shorten its command or its environment";
    // The proxy would refuse these only once the gang has waited for its turn.
    let texts = spec.process().text_count() + 2 * ADDED_PAIRS;
    let copied = members * (task_bytes(spec, bytes) + 16 * members + texts * BYTES_PER_TEXT);
    let launched = bytes + members * (LAUNCHED_MEMBER_BYTES + output::extra_bytes(spec));
    Some(if bytes > MAX_JOB_BYTES {
        format!("the job has {bytes} bytes, and the most is {MAX_JOB_BYTES}: {remedy}")
    } else if gang_bytes > CALL_BUDGET {
        format!(
            "the job and its {members} members have {gang_bytes} bytes, and the most is {CALL_BUDGET}: {remedy}"
        )
    } else if copied > MAX_COPIED_BYTES || launched > MAX_LAUNCHES_BYTES {
        format!("the job is too large for {members} members: {remedy}, or the path of its output")
    } else if json_bytes(&(&spec.constraints, &spec.resources)) > MAX_CONSTRAINTS_BYTES {
        format!("a job's constraints and resources take at most {MAX_CONSTRAINTS_BYTES} bytes")
    } else {
        return None;
    })
}

/// Jobs of one shape share a want, unless they are gangs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub user: UserName,
    pub gang: Option<u32>,
    pub placement: Placement,
    preemptible: bool,
    image: Option<String>,
}

impl Shape {
    pub fn of(user: &UserName, spec: &JobSpec) -> Self {
        Self {
            user: user.clone(),
            gang: spec.gang,
            placement: Placement { resources: task_resources(spec), ..spec.placement() },
            preemptible: spec.preemptible,
            image: spec.image.clone(),
        }
    }

    pub fn want(&self, id: WantId, count: u32) -> Want {
        let mut want = Want::new(id, Resources::default());
        want.set_placement(self.placement.clone());
        want.count = Some(count);
        want.gang = self.gang.is_some();
        want.preemptible = Some(self.preemptible);
        want.user = Some(self.user.clone());
        want.image = self.image.clone();
        want
    }
}

/// The first member of a gang needs a port for `MASTER_PORT`, and all members have one shape.
pub fn task_resources(spec: &JobSpec) -> Resources {
    let mut resources = spec.resources.clone();
    resources.ports += u64::from(spec.gang.is_some());
    resources
}

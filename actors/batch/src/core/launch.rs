//! What a job's tasks are launched as.

use std::path::Path;

use bus_schema::Milli;
use bus_schema::v1::{Accept, JobSpec, Offer, Task, TaskCopy};

use super::job::Job;
use super::output;
use super::spec::task_resources;
use super::task::{TaskKey, Tries};

pub fn task(job: &Job, index: u32, tries: Tries, offer: &str) -> Task {
    let spec = &job.submission.spec;
    let id = TaskKey { job: job.id, index, launch: tries.launch() }.id();
    let mut task = Task::new(id, Vec::new(), task_resources(spec));
    task.set_process(spec.process());
    task.env = job.env.whole();
    task.output = output::path(spec, job.id, index);
    task.image = job.image();
    task.offer = Some(offer.to_owned());
    task.user = Some(job.submission.user.clone());
    task.preemptible = Some(spec.preemptible);
    task.time_limit_secs = spec.time_limit_secs;
    task.grace_secs = spec.grace_secs;
    task.labels.insert("job".into(), job.id.to_string());
    let cpus = (spec.resources.cpus.0 / Milli::ONE.0).max(1);
    // OpenMP would start a thread for each of the machine's cores, in each of the task's workers.
    let threads = (cpus / workers(spec, &task, cpus).max(1)).max(1).to_string();
    task.env.entry("OMP_NUM_THREADS".into()).or_insert_with(|| threads.clone());
    task.env.extend([
        ("TENDER_CPUS".into(), cpus.to_string()),
        ("TENDER_THREADS".into(), threads),
        ("TENDER_JOB_ID".into(), job.id.to_string()),
    ]);
    task.env.extend(own_variables(index, tries));
    task.env.extend(super::on_end::variables(job));
    task
}

/// A copy of another of the job's tasks, on the call's only offer.
pub fn ahead(job: &Job, index: u32, tries: Tries) -> TaskCopy {
    let mut copy = TaskCopy::new(TaskKey { job: job.id, index, launch: tries.launch() }.id());
    copy.env = own_variables(index, tries).into();
    copy.output = output::path(&job.submission.spec, job.id, index);
    copy.ahead = true;
    copy
}

fn own_variables(index: u32, tries: Tries) -> [(String, String); 2] {
    [("TENDER_TASK_INDEX", index), ("TENDER_ATTEMPT", tries.attempt())]
        .map(|(name, value)| (name.into(), value.to_string()))
}

/// How many processes share a task's CPUs: as many as `torchrun` is told to start, or one for each GPU.
fn workers(spec: &JobSpec, task: &Task, cpus: u64) -> u64 {
    let gpus = spec.resources.gpus.0 / Milli::ONE.0;
    let words = spec.command.iter().flat_map(|word| word.split([' ', '=']));
    let mut from_option = words.skip_while(|word| word.replace('_', "-") != "--nproc-per-node");
    let told = from_option.nth(1).or(task.env.get("PET_NPROC_PER_NODE").map(String::as_str));
    match told {
        Some("cpu") => cpus,
        Some("auto") if gpus == 0 => cpus,
        _ => told.and_then(|count| count.parse().ok()).unwrap_or(gpus),
    }
}

/// All of a gang's members, if these offers hold them. Ranks follow the order of the offers.
pub fn gang(job: &Job, offers: &[Offer]) -> Option<Accept> {
    let spec = &job.submission.spec;
    let members: Vec<_> = job.next_indexes().zip(places(offers)).collect();
    let (&((_, tries), home), others) =
        members.split_first().filter(|_| Some(members.len() as u32) == spec.gang)?;

    let mut first = task(job, 0, tries, &home.id);
    first.port_numbers = home.port_ranges.iter().take(first.resources.ports as usize).collect();
    let (address, port) = (&home.address, first.port_numbers.last()?.to_string());
    let hosts: Vec<_> = members.iter().map(|(_, offer)| offer.address.as_str()).collect();
    first.env.insert("TENDER_HOSTS".into(), hosts.join(","));
    if spec.once {
        let agents: Vec<_> = members.iter().map(|(_, offer)| offer.agent.as_str()).collect();
        first.env.insert("TENDER_AGENTS".into(), agents.join(","));
    } else {
        // torchrun joins this to the port.
        let bracketed =
            if address.contains(':') { format!("[{address}]") } else { address.clone() };
        first.env.extend([
            ("MASTER_ADDR".into(), address.clone()),
            ("PET_MASTER_ADDR".into(), bracketed),
            ("MASTER_PORT".into(), port.clone()),
            ("PET_MASTER_PORT".into(), port),
            ("NNODES".into(), members.len().to_string()),
            ("PET_NNODES".into(), members.len().to_string()),
        ]);
    }
    first.env.extend(rank_variables(spec, 0));

    let folder = first.output.as_deref().and_then(|path| Path::new(path).parent());
    let copy = |&((index, tries), offer): &((u32, Tries), &Offer)| {
        let mut copy = TaskCopy::new(TaskKey { job: job.id, index, launch: tries.launch() }.id());
        copy.offer = Some(offer.id.clone());
        copy.env = rank_variables(spec, index).collect();
        copy.idle = spec.once;
        copy.output = output::path(spec, job.id, index).map(|path| {
            let name = folder.and_then(|folder| Path::new(&path).strip_prefix(folder).ok());
            name.map_or(path.clone(), |name| name.to_string_lossy().into())
        });
        copy
    };
    let mut accept = Accept::new();
    accept.offers = offers.iter().map(|offer| offer.id.clone()).collect();
    accept.copies = others.iter().map(copy).collect();
    accept.tasks = vec![first];
    Some(accept)
}

/// A command that runs once is no rank of anything, and starts what it needs by itself.
fn rank_variables(spec: &JobSpec, rank: u32) -> impl Iterator<Item = (String, String)> + use<> {
    let names = ["TENDER_TASK_INDEX", "NODE_RANK", "PET_NODE_RANK"];
    let count = if spec.once { 1 } else { names.len() };
    names.into_iter().take(count).map(move |name| (name.into(), rank.to_string()))
}

/// Each offer, once for each of its slots.
pub fn places(offers: &[Offer]) -> impl Iterator<Item = &Offer> {
    offers.iter().flat_map(|offer| std::iter::repeat_n(offer, slots_in(offer)))
}

pub fn slots_in(offer: &Offer) -> usize {
    offer.slots.unwrap_or(1) as usize
}

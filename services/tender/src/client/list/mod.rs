//! `tender tasks`, `agents`, `gpus`, `frameworks` and `roles`, and what all listings share.

pub mod jobs;
mod table;

use anyhow::Result;
use bus_schema::v1::{AgentRow, FrameworkRow, GpuRow, RoleRow, TaskRow};
use bus_schema::{AgentName, Kind, Milli, Seconds, format_mib};
use serde::Serialize;

use super::connect;
use super::terminal::say;
pub use table::{Column, Format};

pub fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn joined<T: ToString>(values: impl IntoIterator<Item = T>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

pub async fn tasks(all: bool, format: Format) -> Result<()> {
    let rows = connect().await?.tasks(all).await?;
    let columns: &[Column<TaskRow>] = &[
        ("TASK", &|task| task.task.to_string()),
        ("USER", &|task| task.user.to_string()),
        ("FRAMEWORK", &|task| task.framework.to_string()),
        ("ROLE", &|task| task.role.to_string()),
        ("AGENT", &|task| task.agent.to_string()),
        ("STATE", &|task| task.state.to_string()),
        ("REASON", &|task| optional(task.reason.as_ref())),
        ("PORTS", &|task| joined(&task.ports)),
        ("CPUS", &|task| task.resources.cpus.to_string()),
        ("GPUS", &|task| task.resources.gpus.to_string()),
        ("MEMORY", &|task| format_mib(task.resources.mem_mib)),
    ];
    format.show(&rows, columns, &["ROLE", "FRAMEWORK", "PORTS", "MEMORY"]).await
}

pub async fn agents(format: Format) -> Result<()> {
    let usage = |agent: &AgentRow, kind: Kind| {
        format!("{}/{}", kind.number(agent.used.get(kind)), kind.number(agent.total.get(kind)))
    };
    let rows = connect().await?.agents().await?;
    let columns: &[Column<AgentRow>] = &[
        ("NAME", &|agent| agent.name.to_string()),
        ("STATE", &|agent| agent.state.to_string()),
        ("SHARD", &|agent| agent.shard.to_string()),
        ("ADDRESS", &|agent| agent.address.clone()),
        ("CPUS", &|agent| usage(agent, Kind::Cpus)),
        ("GPUS", &|agent| usage(agent, Kind::Gpus)),
        ("MEMORY", &|agent| usage(agent, Kind::Mem)),
        ("RESERVED FOR", &|agent| optional(agent.reserved_for.as_ref())),
        ("ATTRIBUTES", &|agent| joined(agent.attributes.iter().map(|(k, v)| format!("{k}={v}")))),
        ("TROUBLE", &|agent| optional(agent.trouble.as_ref())),
        ("VERSION", &|agent| agent.version.clone()),
    ];
    format.show(&rows, columns, &["SHARD", "ADDRESS", "VERSION", "ATTRIBUTES"]).await?;
    tell_notices(&rows, format).await;
    Ok(())
}

async fn tell_notices(agents: &[AgentRow], format: Format) {
    for agent in agents.iter().filter(|_| format.is_table()) {
        for notice in &agent.notices {
            say(format!("agent {}: {notice}", agent.name)).await;
        }
    }
}

#[derive(Serialize)]
struct Gpu<'a> {
    agent: &'a AgentName,
    #[serde(flatten)]
    gpu: &'a GpuRow,
}

pub async fn gpus(format: Format) -> Result<()> {
    let agents = connect().await?.agents().await?;
    let rows: Vec<Gpu> = (agents.iter())
        .flat_map(|agent| agent.gpus.iter().map(|gpu| Gpu { agent: &agent.name, gpu }))
        .collect();
    let health = |gpu: &GpuRow| match &gpu.fault {
        Some(fault) => format!("out of service: {fault}"),
        None => if gpu.healthy { "healthy" } else { "out of service" }.to_owned(),
    };
    let columns: &[Column<Gpu>] = &[
        ("AGENT", &|row| row.agent.to_string()),
        ("MINOR", &|row| row.gpu.minor.to_string()),
        ("UUID", &|row| row.gpu.uuid.clone()),
        ("USED", &|row| row.gpu.used.to_string()),
        ("MODEL", &|row| row.gpu.model.clone()),
        ("MIG", &|row| optional(row.gpu.mig.as_ref())),
        ("MEMORY", &|row| optional(row.gpu.mem_mib.map(format_mib))),
        ("MEMORY IN USE", &|row| optional(row.gpu.mem_used_mib.map(format_mib))),
        ("UTILISATION", &|row| optional(row.gpu.utilisation.map(|it| format!("{it}%")))),
        ("HEALTH", &|row| health(row.gpu)),
    ];
    format.show(&rows, columns, &["UUID", "MEMORY IN USE", "MEMORY"]).await?;
    tell_notices(&agents, format).await;
    Ok(())
}

pub async fn frameworks(format: Format) -> Result<()> {
    let rows = connect().await?.frameworks().await?;
    let columns: &[Column<FrameworkRow>] = &[
        ("FRAMEWORK", &|it| it.framework.to_string()),
        ("USER", &|it| it.user.to_string()),
        ("STATE", &|it| it.state.to_string()),
        ("ROLES", &|it| joined(&it.roles)),
        ("TASKS", &|it| it.tasks.to_string()),
        ("WAITING", &|it| optional(it.declared.then_some(it.waiting))),
        ("OFFERS", &|it| it.open_offers.to_string()),
        ("CPUS", &|it| it.used.cpus.to_string()),
        ("GPUS", &|it| it.used.gpus.to_string()),
        ("MEMORY", &|it| format_mib(it.used.mem_mib)),
    ];
    format.show(&rows, columns, &["OFFERS", "ROLES"]).await
}

pub async fn roles(format: Format) -> Result<()> {
    let rows = connect().await?.roles().await?;
    let columns: &[Column<RoleRow>] = &[
        ("ROLE", &|role| role.name.to_string()),
        ("WEIGHT", &|role| role.weight.to_string()),
        ("GUARANTEE", &|role| role.guarantee.to_string()),
        ("LIMIT", &|role| role.limit.to_string()),
        ("SHARE", &|role| format!("{}%", Milli(role.share.0.saturating_mul(100)))),
        ("CPUS", &|role| role.used.cpus.to_string()),
        ("GPUS", &|role| role.used.gpus.to_string()),
        ("MEMORY", &|role| format_mib(role.used.mem_mib)),
        ("PAST CPU HOURS", &|role| hours(role.past_cpu_secs)),
        ("PAST GPU HOURS", &|role| hours(role.past_gpu_secs)),
        ("STANDING", &|role| {
            optional(role.standing.map(|it| format!("{:.2}", it.0 as f64 / 1000.0)))
        }),
        ("DEFAULT TIME", &|role| optional(role.default_time_secs)),
        ("MAX TIME", &|role| optional(role.max_time_secs)),
        ("IDLE GPU TIMEOUT", &|role| optional(role.idle_gpu_timeout_secs)),
        ("MAX PRIORITY", &|role| role.max_priority.to_string()),
        ("PREEMPTS AFTER", &|role| optional(role.may_preempt.then_some(role.min_run_time_secs))),
    ];
    format
        .show(
            &rows,
            columns,
            &[
                "IDLE GPU TIMEOUT",
                "MAX PRIORITY",
                "PREEMPTS AFTER",
                "DEFAULT TIME",
                "PAST CPU HOURS",
                "MEMORY",
                "MAX TIME",
                "SHARE",
                "PAST GPU HOURS",
            ],
        )
        .await
}

/// To two decimals, or to two significant digits where that is more, so that no use shows as none.
fn hours(time: Seconds) -> String {
    let hours = time.as_millis() as f64 / 3_600_000.0;
    let decimals = if hours > 0.0 { (1.0 - hours.log10().floor()).max(2.0) } else { 2.0 };
    format!("{hours:.*}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_jobs_do_not_show_as_no_hours() {
        let shown = [0, 1, 90, 1800, 360_000].map(|seconds| hours(Seconds::new(seconds)));
        assert_eq!(shown, ["0.00", "0.00028", "0.025", "0.50", "100.00"]);
    }
}

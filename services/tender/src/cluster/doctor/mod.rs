//! `tender doctor`.

pub mod checkup;
mod everywhere;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_nats::Client;
use bus_schema::subject;
use bus_schema::v1::{AgentRow, AgentState, Empty, Operation, Page, Reply};
use futures_util::StreamExt;
use tender_cli::moments::written;
use tender_client::{Connection, UNTRUSTED, dial};
use tender_doctor::{self as doctor, Check, Verdict};
use tender_host::cgroup::DeviceControl;

use super::setup::{DEFAULT_DIR, Kind, STATE_FILE, State, keeper_runs, machine_name};
use super::{connect, launcher_command, nats, rotate};

const PATIENCE: Duration = Duration::from_secs(5);
const SERVERS_PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// What denies devices on a hybrid host, as for `tender agent`
    #[arg(long, value_name = "auto|v1|v2", default_value_t)]
    device_control: DeviceControl,
}

pub async fn run(options: Options) -> Result<()> {
    let mut checks = match runs_no_jobs() {
        true => vec![passed(
            "this machine",
            "it is no agent of the cluster, so its GPUs and its isolation are not checked",
        )],
        false => doctor::examine(&launcher_command(), options.device_control),
    };
    checks.push(match nats::find() {
        Ok(Some(path)) => passed("nats-server", path.display()),
        Ok(None) => warned(
            "nats-server",
            "none of 2.10 or later was found, and `tender dev` needs one",
            nats::INSTALL,
        ),
        Err(error) => failed("nats-server", error, "name the program, or unset the variable"),
    });
    checks.extend(examine_keeper());
    let stopped_at = examine_cluster(&mut checks).await.err();
    checks.extend(stopped_at);
    // Only the files of servers and administrators name the administrators.
    if let Some(connection) = Connection::from_env().ok().filter(|it| it.admins.is_some()) {
        checks.extend(everywhere::examine(&connection).await.unwrap_or_else(|error| {
            vec![warned("whole cluster", format!("{error:#}"), "mend what has failed above first")]
        }));
    }

    let width = checks.iter().map(|check| check.subject.len()).max().unwrap_or(0);
    let mut out = std::io::stdout().lock();
    for Check { subject, verdict, detail, remedy } in &checks {
        let verdict = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warn",
            Verdict::Failure => "FAIL",
        };
        writeln!(out, "{verdict:4}  {subject:width$}  {detail}")?;
        if let Some(remedy) = remedy {
            writeln!(out, "{:4}  {:width$}  remedy: {remedy}", "", "")?;
        }
    }
    let failures = checks.iter().filter(|check| check.verdict == Verdict::Failure).count();
    ensure!(failures == 0, "{failures} of {} checks failed", checks.len());
    Ok(())
}

/// Whether it is in a cluster as something else. Only a head node keeps other agents' folders.
fn runs_no_jobs() -> bool {
    let dir = Path::new(DEFAULT_DIR);
    let has_own = machine_name().is_ok_and(|name| Kind::Agent.unit_folder(&name).exists());
    let has_any = dir.join(Kind::Agent.folder()).exists() && !dir.join(STATE_FILE).exists();
    dir.exists() && !has_own && !has_any
}

/// Only on a head node whose folder we can read. A change that is under way holds its lock.
fn examine_keeper() -> Vec<Check> {
    let (subject, dir) = ("keeper", Path::new(DEFAULT_DIR));
    if File::open(dir.join(STATE_FILE)).is_err() {
        return Vec::new();
    }
    let (state, runs) = match State::read(dir).and_then(|state| Ok((state, keeper_runs(dir)?))) {
        Ok(found) => found,
        Err(error) => {
            return vec![failed(subject, format!("{error:#}"), "restore the folder from a backup")];
        }
    };
    let mut checks = vec![match runs {
        true => passed(subject, "it runs"),
        false => warned(
            subject,
            "it does not run, so no machine can join and no new person can log in",
            "start tender-keeper, or run `tender init --start`",
        ),
    }];
    checks.extend(state.overlap.as_ref().map(|it| {
        let detail = format!("the secrets from before {} still work", written(it.began_ms));
        warned(
            "rotation",
            detail,
            "hand out the new password files, and run `tender rotate --finish`",
        )
    }));
    checks.extend(
        rotate::laggards(&state).map(|it| warned("credentials", it, "start those services")),
    );
    checks
}

/// Each step needs the one before, so the first that does not pass is returned.
async fn examine_cluster(checks: &mut Vec<Check>) -> Result<(), Check> {
    let (subject, remedy) =
        ("NATS settings", "correct the NATS_* variables, or start `tender dev`");
    let is_configured =
        std::env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"NATS_"));
    let machine = machine_name().map(|name| name.to_string()).unwrap_or_default();
    let connection = connect::as_agent(&machine).map_err(|error| match is_configured {
        true => failed(subject, error, remedy),
        false => warned(subject, error, "none is needed to check this machine"),
    })?;
    let settings = (|| Ok((connection.user()?, connection.options()?, connection.servers()?)))();
    let (user, options, servers) =
        settings.map_err(|error: tender_client::SettingsError| failed(subject, error, remedy))?;
    checks.push(passed(subject, format!("{} as {user}", connection.address())));

    let subject = "NATS connection";
    let options = options.connection_timeout(PATIENCE).request_timeout(Some(PATIENCE));
    let connected = dial(options.custom_inbox_prefix(subject::inbox_prefix(&user)), &servers).await;
    let remedy = "check that nats-server runs at that address, and the user and its credentials";
    let client = connected.map_err(|error| {
        let is_untrusted = error.to_string().contains("invalid peer certificate");
        failed(subject, error, if is_untrusted { UNTRUSTED } else { remedy })
    })?;
    let info = client.server_info();
    let version = format!("nats-server {}", info.version);
    nats::require_version(&info.version).map_err(|error| failed(subject, error, nats::INSTALL))?;
    checks.push(passed(subject, version));

    if !info.jetstream {
        return Err(failed("JetStream", "it is off", "start nats-server with --jetstream"));
    }
    checks.push(examine_writes(&client, subject::health_request(&user)).await?);
    checks.push(
        examine_servers(&client, &subject::cluster_request(&user, &Operation::Agents)).await?,
    );
    Ok(())
}

/// Only the servers that write know whether they can, so all are heard.
async fn examine_writes(client: &Client, request: String) -> Result<Check, Check> {
    let (subject, inbox) = ("JetStream", client.new_inbox());
    let cannot_ask = |error: &dyn Display| failed(subject, error, "check the connection to NATS");
    let replies = client.subscribe(inbox.clone()).await.map_err(|error| cannot_ask(&error))?;
    let sent = client.publish_with_reply(request, inbox, "".into()).await;
    sent.map_err(|error| cannot_ask(&error))?;
    let replies: Vec<_> = replies.take_until(tokio::time::sleep(SERVERS_PATIENCE)).collect().await;
    let outcomes: Vec<_> =
        replies.iter().flat_map(|it| Reply::<Empty>::read(&it.payload)).collect();
    match outcomes.iter().find_map(|outcome| outcome.as_ref().err()) {
        Some(problem) => Err(failed(subject, "it takes no writes", &problem.message)),
        None if outcomes.is_empty() => Ok(passed(subject, "it is on; no server has said more")),
        None => Ok(passed(subject, "it is on, and takes the servers' writes")),
    }
}

async fn examine_servers(client: &Client, request: &str) -> Result<Check, Check> {
    let (subject, remedy) = ("Tender servers", "start `tender server`, or see its log");
    let reply = client.request(request.to_owned(), "".into()).await;
    let reply = reply.map_err(|error| failed(subject, format!("none answers: {error}"), remedy))?;
    let reply = Reply::<Page<AgentRow>>::read(&reply.payload);
    let reply = reply.map_err(|error| failed(subject, error, remedy))?;
    let agents = reply.map_err(|problem| failed(subject, problem, remedy))?.body.items;
    let versions = BTreeSet::from_iter(
        agents.iter().map(|it| it.version.as_str()).filter(|it| !it.is_empty()),
    );
    let own = env!("CARGO_PKG_VERSION");
    Ok(if versions.iter().any(|version| *version != own) {
        let detail = format!("they answer, but this is Tender {own}, and agents have {versions:?}");
        warned(subject, detail, "finish the upgrade: `tender agents` shows each one's version")
    } else if agents.iter().any(|agent| agent.state == AgentState::Active) {
        passed(subject, "they answer, and have active agents")
    } else {
        warned(
            subject,
            "they answer, but no agent is active",
            "start `tender agent` on each machine",
        )
    })
}

fn passed(subject: &'static str, detail: impl Display) -> Check {
    Check { subject, verdict: Verdict::Ok, detail: detail.to_string(), remedy: None }
}

fn warned(subject: &'static str, detail: impl Display, remedy: &str) -> Check {
    Check { verdict: Verdict::Warning, remedy: Some(remedy.into()), ..passed(subject, detail) }
}

fn failed(subject: &'static str, detail: impl Display, remedy: &str) -> Check {
    Check { verdict: Verdict::Failure, ..warned(subject, detail, remedy) }
}

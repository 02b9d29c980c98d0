//! The checks of the whole cluster, which need a server's or an administrator's rights in NATS.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use bus_schema::quote;
use futures_util::StreamExt;
use futures_util::future::join_all;
use tender_cli::moments::{now_ms, written};
use tender_client::{Connection, dial};
use tender_doctor::Check;
use tender_runtime::Bus;

use super::checkup::{self, Report, Role};
use super::{PATIENCE, failed, passed, warned};
use crate::cluster::grow::{current_copies, is_closed};
use crate::cluster::server::storage::STREAMS;

const LISTEN_FOR: Duration = Duration::from_secs(2);
const SAMPLES: usize = 20;
const SAMPLE_EVERY: Duration = Duration::from_millis(50);
const MAX_REPORTS: usize = 200_000;
const MAX_SKEW_MS: u64 = 1000;
const LOW_DISK_PERCENT: u64 = 5;
const RENEW_WITHIN_SECONDS: u64 = 30 * 86_400;
const FINDINGS_SHOWN: usize = 10;

/// A report, and our own clock from before it was asked for until it came.
type Heard = (Report, RangeInclusive<u64>);

pub async fn examine(connection: &Connection) -> Result<Vec<Check>> {
    let bus = Bus::connect(connection.options()?, connection.servers()?).await?;
    let reports = bus.client().subscribe(checkup::reports("*")).await?;
    let asked = now_ms();
    bus.client().publish(checkup::CALL, "".into()).await?;
    let reports = reports.take_until(tokio::time::sleep(LISTEN_FOR)).take(MAX_REPORTS);
    let reports = reports
        .filter_map(async |it| Some((serde_json::from_slice(&it.payload).ok()?, asked..=now_ms())));
    let mut checks = Vec::from(judge(&reports.collect::<Vec<_>>().await));
    checks.extend([examine_hosts(connection).await?, examine_replicas(&bus, connection).await?]);
    Ok(checks)
}

fn verdict(subject: &'static str, findings: Vec<String>, well: &str, remedy: &str) -> Check {
    let shown = Vec::from_iter(findings.iter().take(FINDINGS_SHOWN).map(String::as_str)).join("; ");
    match findings.len().checked_sub(FINDINGS_SHOWN + 1) {
        _ if findings.is_empty() => passed(subject, well),
        None => warned(subject, shown, remedy),
        Some(more) => warned(subject, format!("{shown}; and {} more", more + 1), remedy),
    }
}

fn judge(heard: &[Heard]) -> [Check; 4] {
    let check = |subject, well: &str, remedy, find: &dyn Fn(&Heard) -> Option<String>| {
        let finding = |it: &Heard| {
            let role = match it.0.role {
                Role::Agent => "the agent on",
                Role::Server => "the server on",
                Role::Keeper => "the head node",
                Role::LoginNode => "the login node",
                Role::NatsHost => "the NATS host",
            };
            Some(format!("{role} {} {}", it.0.machine, find(it)?))
        };
        verdict(subject, heard.iter().filter_map(finding).collect(), well, remedy)
    };
    let own = env!("CARGO_PKG_VERSION");
    let same = format!("the {} service(s) that answered are Tender {own}", heard.len());
    [
        check(
            "versions",
            &same,
            "install the same package everywhere, and restart the services",
            &|(it, _)| {
                (it.version != own).then(|| format!("is {}, and this is {own}", quote(&it.version)))
            },
        ),
        check(
            "clocks",
            "none is a second from this machine's",
            "keep every machine's time with NTP",
            &|(it, ours)| {
                let (ahead, behind) =
                    (it.now_ms.saturating_sub(*ours.end()), ours.start().saturating_sub(it.now_ms));
                let way = if ahead > 0 { "ahead" } else { "behind" };
                (ahead.max(behind) > MAX_SKEW_MS)
                    .then(|| format!("is {} s {way}", ahead.max(behind) / 1000))
            },
        ),
        check(
            "disks",
            "those of NATS and of the agents have room",
            "make room on the disk that has NATS' data or the agent's folder",
            &|(it, _)| {
                let (free, size) =
                    it.disk.filter(|(free, size)| *free < size / 100 * LOW_DISK_PERCENT)?;
                Some(format!("has {} of {} MiB free", free >> 20, size >> 20))
            },
        ),
        check(
            "certificates",
            "no dashboard's expires within 30 days",
            "renew the file of --tls-cert, and restart the server",
            &|(it, ours)| {
                let ends = it
                    .certificate_ends
                    .filter(|&ends| ends < ours.end() / 1000 + RENEW_WITHIN_SECONDS)?;
                Some(format!("has one that is valid until {}", written(ends * 1000)))
            },
        ),
    ]
}

/// A connection shows that a host is up, has a certificate that we trust, and knows our password.
async fn examine_hosts(connection: &Connection) -> Result<Check> {
    let options = connection.options()?.connection_timeout(PATIENCE);
    let greetings = connection.servers()?.into_iter().map(async |host| {
        let name = format!("{}:{}", host.host(), host.port());
        match dial(options.clone(), &[host]).await {
            Ok(nats) => Ok(format!("{name} is {}", nats.server_info().version)),
            Err(error) => Err(format!("{name}: {error}")),
        }
    });
    let (well, ill): (Vec<_>, Vec<_>) =
        join_all(greetings).await.into_iter().partition(Result::is_ok);
    let well = Vec::from_iter(well.into_iter().flatten()).join(", ");
    let ill = ill.into_iter().filter_map(Result::err).collect();
    Ok(verdict("NATS hosts", ill, &well, "see `systemctl status tender-nats` there"))
}

async fn examine_replicas(bus: &Bus, connection: &Connection) -> Result<Check> {
    let (subject, mut findings, mut fewest) = ("replicas", Vec::new(), usize::MAX);
    for name in STREAMS {
        let mut stream = bus.jetstream().get_stream(name).await?;
        let replicas = stream.cached_info().config.num_replicas;
        let mut copies = current_copies(stream.cached_info());
        // Under load a replica is often one write behind.
        for _ in 0..SAMPLES {
            if copies < replicas {
                tokio::time::sleep(SAMPLE_EVERY).await;
                copies = copies.max(current_copies(stream.info().await?));
            }
        }
        if is_closed(&stream.cached_info().config) {
            return Ok(failed(
                subject,
                "the data is being moved",
                "if `tender grow` has stopped, run it again",
            ));
        }
        let wanted = replicas.max(connection.servers()?.len().min(3));
        findings
            .extend((copies < wanted).then(|| format!("{name} has {copies} of {wanted} copies")));
        fewest = fewest.min(copies);
    }
    let well = format!("every record is on {fewest} NATS host(s)");
    Ok(verdict(subject, findings, &well, "start every NATS host, and let it catch up"))
}

#[cfg(test)]
mod tests {
    use tender_doctor::Verdict;

    use super::*;

    fn findings(change: impl Fn(&mut Report)) -> Vec<String> {
        let mut report = Report {
            role: Role::Agent,
            machine: "n1".parse().unwrap(),
            version: env!("CARGO_PKG_VERSION").into(),
            now_ms: 14_000,
            disk: Some((5 << 20, 100 << 20)),
            certificate_ends: Some(u64::MAX),
        };
        change(&mut report);
        let checks = judge(&[(report, 10_000..=15_000)]).into_iter();
        checks.filter(|it| it.verdict != Verdict::Ok).map(|it| it.detail).collect()
    }

    #[test]
    fn each_fault_is_named_with_its_machine_and_a_slow_answer_is_none() {
        assert!(findings(|_| {}).is_empty());
        assert_eq!(findings(|it| it.now_ms = 18_000), ["the agent on n1 is 3 s ahead"]);
        assert_eq!(findings(|it| it.now_ms = 0), ["the agent on n1 is 10 s behind"]);
        assert_eq!(
            findings(|it| it.disk = Some((0, 1 << 30))),
            ["the agent on n1 has 0 of 1024 MiB free"]
        );
        assert!(!findings(|it| it.version = "\u{1b}[2J".into())[0].contains('\u{1b}'));
        assert!(findings(|it| it.certificate_ends = Some(86_400))[0].contains("valid until"));
    }
}

//! What the first release stored still opens. The files in released/ are in its formats, as of a server
//! and an agent that were killed when job 1 had ended, job 2's end was not yet acknowledged, job 3 was
//! running and job 4 was queued.

use std::fs;

use super::hosts::Hosts;
use super::weight_of;

#[test]
fn the_first_releases_streams_and_journal_open_whole() {
    let Some(hosts) = Hosts::with_nats_servers(1) else { return };
    let probe = hosts.probe();
    for line in include_str!("released/jetstream").lines() {
        let (subject, body) = line.split_once(' ').unwrap();
        probe.request_once(subject, body);
    }
    let boot = tender_host::machine::boot_id().unwrap();
    let journal = include_str!("released/journal").replace("BOOT_ID", &boot);
    let folder = hosts.lab.disk("a").join("var/lib/tender/agents/a");
    fs::create_dir_all(folder.join("tasks/1a2ad01d6b1-1-3-0")).unwrap();
    fs::write(folder.join("journal"), journal).unwrap();

    let _agent = hosts.spawn_agent("a", 2);
    let _server = hosts.server(&[]);
    assert_eq!(weight_of(&hosts, "lab"), Some(2.0));
    assert_eq!(["1", "2"].map(|job| hosts.run(&["wait", job]).code), [4, 5]);
    // Its launcher is not here to say how it ended, and it is not run again.
    let attempts = probe.ended_attempts("3");
    assert_eq!(attempts.iter().map(|it| &it["reason"]).collect::<Vec<_>>(), ["exit_unknown"]);
    assert_eq!(hosts.run(&["logs", "-f", "4"]).success(), "queued\n");
    assert_eq!(hosts.submit("", "true"), "5");
}

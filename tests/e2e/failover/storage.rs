//! What is acknowledged is on the disk, and what is missing from the disk allows nothing.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use super::hosts::Hosts;
use super::weight_of;
use crate::support::*;

const AS_ADMIN: &str = "export TENDER_ENV_FILE=/etc/tender/cluster/users/admin/env";

fn get(hosts: &Hosts, url: &str) -> String {
    let script = "import sys, urllib.request as web
try: print(web.urlopen(sys.argv[1]).read().decode())
except web.HTTPError as refusal: print(refusal.code, refusal.read().decode())";
    Output::of(&mut hosts.lab.program("root@head", &["python3", "-c", script, url])).success()
}

#[test]
fn nats_syncs_each_write_whatever_the_operator_has_added_to_its_settings() {
    let Some(mut hosts) = Hosts::with_nats_servers(1) else { return };
    hosts.kill_nats(0);
    let own = "printf 'http: 127.0.0.1:8222\njetstream { store_dir: /var/lib/other }\n' \
        >> /etc/tender/cluster/nats/head.lab.test/local.conf";
    hosts.lab.run("root@head", own).success();
    hosts.nats[0] = hosts.start_nats(0);
    let state: serde_json::Value =
        serde_json::from_str(&get(&hosts, "http://127.0.0.1:8222/jsz")).unwrap();
    assert_eq!(state["config"]["sync_always"], true, "{state}");
    assert_eq!(state["config"]["store_dir"], "/var/lib/other/jetstream");
}

#[test]
fn a_nats_server_that_cannot_sync_is_refused() {
    let old = "/usr/sbin/nats-server";
    let version = Command::new(old).arg("--version").output();
    if !version.is_ok_and(|it| it.stdout.starts_with(b"nats-server: v2.9.")) {
        return cannot_run("it needs Debian 12's own nats-server");
    }
    let Some(mut hosts) = Hosts::with_nats_servers(1) else { return };
    hosts.kill_nats(0);
    let line = format!(
        "cd /etc/tender/cluster/nats/*; sed -i /sync_interval/d nats.conf; exec {old} -c nats.conf"
    );
    hosts.nats[0] = hosts.lab.spawn("root@head", &line);
    hosts.nats[0].await_saying("Server is ready");
    assert_contains(&hosts.spawn_server(&[]).wait().stderr, "cannot sync each write");
    let dev = format!("TENDER_NATS_SERVER={old} tender dev");
    assert_contains(&hosts.lab.run("admin@a", &dev).stderr, "cannot sync each write");
}

/// While releases of NATS are mixed, a replica may apply a create that its leader has refused.
#[test]
fn a_server_that_starts_sends_no_create_for_a_record_that_exists() {
    let cluster = Dev::new().start();
    let wire = crate::users::wire::Wire::connect(&cluster.connection());
    wire.listen("$KV.tender.>", "$KV.tender.listening");
    let _server = cluster.server();
    wire.publish("$KV.tender.started", None, "");
    wire.await_message("$KV.tender.started");
    assert!(!wire.has_heard("$KV.tender.users") && !wire.has_heard("$KV.tender.cluster"));
}

#[test]
fn init_refuses_hosts_on_which_nats_would_start_without_the_data() {
    let folder = scratch();
    let init = |options: &str| {
        Output::of(tender(&["init", "--dir"]).arg(folder.path()).args(options.split(' ')))
    };
    let state = || fs::read(folder.path().join("cluster.json")).unwrap();
    init("--nats head").success();
    let before = state();
    for hosts in ["renamed", "head,b,c"] {
        assert_contains(&init(&format!("--nats {hosts}")).stderr, "nothing was changed");
        assert_eq!(state(), before);
    }
    init("--nats head,b,c --abandon-data").success();
    init("--nats head,b,c,d,e").success();
    assert_contains(&init("--nats head,b,c,d,f").stderr, "nothing was changed");
}

#[test]
fn a_lost_store_stops_the_servers_and_then_allows_nothing_that_it_had_denied() {
    let Some(mut hosts) = Hosts::with_nats_servers(1) else { return };
    let (mut server, _agent) = (hosts.server(&[]), hosts.agent("a", 1));
    let users = format!(
        "{AS_ADMIN}; cd /tmp; tender user add ann --account nobody > ann.env
        tender user add bob --admin > bob.env; cp /etc/tender/cluster/servers/default/env old.env
        tender user set bob --admin false; cp old.env /etc/tender/cluster/servers/default/env"
    );
    hosts.lab.run("root@head", &users).success();
    let by = |hosts: &Hosts, user: &str, line: &str| {
        hosts.lab.run("root@head", &format!("TENDER_ENV_FILE=/tmp/{user}.env tender {line}"))
    };
    let whoami = "run --mem 64M -- id -un";
    assert_eq!(by(&hosts, "ann", whoami).success(), "nobody\n");
    server.stop(Signal::SIGTERM);
    hosts.kill_nats(0);
    fs::remove_dir_all(hosts.lab.disk("head").join("var/lib/tender-nats")).unwrap();
    hosts.nats[0] = hosts.start_nats(0);
    assert_contains(&hosts.spawn_server(&[]).wait().stderr, "--start-empty");

    let _server = hosts.server(&["--start-empty"]);
    assert_contains(&by(&hosts, "ann", whoami).stderr, "not permitted");
    assert_contains(&by(&hosts, "bob", "role set lab --weight 2").stderr, "not permitted");
    assert_ne!(hosts.submit("", "true"), "1");
    hosts
        .lab
        .run("root@head", &format!("{AS_ADMIN}; tender user set ann --new --account nobody"))
        .success();
    assert_eq!(by(&hosts, "ann", whoami).success(), "nobody\n");
}

#[test]
fn a_full_disk_is_named_by_doctor_and_healthz_and_loses_nothing() {
    let Some(mut hosts) = Hosts::with_nats_servers(1) else { return };
    hosts.kill_nats(0);
    hosts.lab.run("root@head", "mount -t tmpfs -o size=64m small /var/lib/tender-nats").success();
    hosts.nats[0] = hosts.start_nats(0);
    let _daemons = (hosts.server(&[]), hosts.agent("a", 1));
    hosts.run(&["role", "set", "lab", "--weight", "2"]).success();
    let job = hosts.submit("", "until [ -e go ]; do sleep 0.2; done; echo kept");
    let health = || get(&hosts, "http://127.0.0.1:7480/healthz");
    assert_eq!(health().trim(), "ok");

    hosts.lab.run("root@head", "! cat /dev/zero > /var/lib/tender-nats/filler").success();
    let large = "LARGE=$(seq 5000) exec tender submit --mem 64M -- true";
    let _waiting = hosts.lab.spawn("admin@head", large);
    wait_until("/healthz to name the disk", || health().starts_with("503"));
    assert_contains(&health(), "make room and then restart");
    let doctor = hosts.run(&["doctor"]);
    assert_ne!(doctor.code, 0);
    assert_contains(&doctor.stdout, "make room and then restart");

    hosts.lab.run("root@head", "rm /var/lib/tender-nats/filler").success();
    hosts.nats[0].stop(Signal::SIGTERM);
    hosts.nats[0] = hosts.start_nats(0);
    fs::write(hosts.path("go"), "").unwrap();
    wait_until("the job to end", || hosts.run(&["logs", "-f", &job]).stdout == "kept\n");
    wait_until("/healthz to be content", || {
        get(&hosts, "http://127.0.0.1:7480/healthz") == "ok\n\n"
    });
    assert_eq!(weight_of(&hosts, "lab"), Some(2.0));
}

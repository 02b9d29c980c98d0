//! Ways in which a secret, an account or a device could reach the wrong person.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::jobs::{UNTIL_GO, go, run, submit};
use crate::support::*;

const SECRET: &str = "s3cr3t-of-this-job";
const CAPTURE: &str = "
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(('eth0', 0))
print('listening', file=sys.stderr, flush=True)
while (frame := tap.recv(1 << 17)) and b'the end' not in frame:
    sys.stdout.buffer.write(frame)
";

/// Which of the agent's password, a user's password and a job's environment cross the network in clear.
fn seen_on_the_wire(options: &str) -> Option<[bool; 3]> {
    let lab = Lab::up(&format!("--bare --agents n1 {options}"))?;
    let mut tap = Process::spawn(&mut lab.program("root@head", &["python3", "-c", CAPTURE]));
    tap.await_saying("listening");
    let daemons = [("head", "nats"), ("head", "server"), ("n1", "agent")];
    let mut daemons = daemons.map(|(host, what)| lab.start(host, what, &[]));
    daemons[2].await_saying("has registered");
    let line = format!("TOKEN={SECRET} tender run --mem 64M -- sh -c 'echo ${{#TOKEN}}'");
    assert_eq!(lab.run("admin@n1", &line).success(), format!("{}\n", SECRET.len()));
    lab.run("root@n1", "echo the end > /dev/udp/head/9").success();
    let captured = tap.wait().success();
    let password = |login| {
        let lines = lab.run("root@head", &format!("cat /etc/tender/cluster/{login}/env"));
        User::with(&lines.success()).env["NATS_PASSWORD"].clone()
    };
    let secrets = [password("agents/n1"), password("users/admin"), SECRET.into()];
    Some(secrets.map(|secret| captured.contains(&secret)))
}

#[test]
fn a_default_clusters_traffic_holds_no_password_and_no_environment() {
    let Some(seen) = seen_on_the_wire("") else { return };
    assert_eq!(seen, [false; 3]);
    assert_eq!(seen_on_the_wire("--no-tls"), Some([true; 3]), "the capture misses things");
}

#[test]
fn a_nats_with_no_logins_needs_open_and_then_no_task_runs_as_a_claimed_account() {
    if !can_isolate() {
        return;
    }
    let folder = scratch();
    let port = TcpListener::bind("127.44.5.1:0").unwrap().local_addr().unwrap().port().to_string();
    let mut nats = tender(&["nats-server", "-a", "127.44.5.1", "-p", &port, "-js", "-sd"]);
    let mut nats = Process::spawn(nats.arg(folder.path()));
    nats.await_saying("Server is ready");
    let anyone = User::with(&format!("NATS_URL=127.44.5.1:{port}\nTENDER_USER=daemon"));
    let dir = |name| folder.path().join(name).to_str().unwrap().to_owned();
    let server = ["server", "--http", "127.0.0.1:0", "--dir", &dir("server"), "--open"];
    assert_contains(&anyone.run(&server[..5]).stderr, "asks for no login");

    let _server = Process::spawn(&mut anyone.command(&server));
    let mut agent = Process::spawn(&mut anyone.command(&["agent", "--dir", &dir("agent")]));
    agent.await_saying("has registered");
    let refused = anyone.run(&["run", "--mem", "64M", "--", "id", "-un"]);
    assert_eq!(refused.stdout, "");
    assert_contains(&refused.stderr, "anyone could have claimed to be daemon");
    agent.stop(Signal::SIGTERM);
}

#[test]
fn a_user_who_is_added_to_roots_dev_cluster_has_their_own_account_or_none() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().start();
    let whoami = |name| cluster.add_user(name, &[]).run(&["run", "--", "id", "-un"]);
    assert_eq!(whoami("daemon").success(), "daemon\n");
    let refused = whoami("no-such-account");
    assert!(refused.code != 0 && refused.stdout.is_empty(), "{refused:?}");
    assert_contains(&refused.stderr, "no-such-account");
}

#[test]
fn whoever_is_given_a_removed_name_cannot_read_its_old_logs() {
    let cluster = Dev::new().start();
    let ann = cluster.add_worker("ann", &[]);
    ann.run(&["run", "--token", "t", "--", "echo", SECRET]).success();
    let ended = cluster.list(&["tasks", "--all"]).remove(0);
    cluster.run(&["user", "remove", "ann"]).success();
    let other = cluster.add_worker("ann", &[]);
    assert_eq!(other.run(&["run", "--token", "t", "--", "echo", "new"]).success(), "new\n");

    let refused = other.run(&["logs", "1"]);
    assert_eq!(refused.stdout, "");
    assert_contains(&refused.stderr, "an earlier user of that name");
    let direct =
        other.framework("f").read_log("ann", &ended, serde_json::json!({"stream": "stdout"}));
    assert_eq!(direct["error"]["code"], "not_permitted", "{direct}");
    assert_contains(&cluster.run(&["logs", "1"]).success(), SECRET);
}

#[test]
fn a_login_that_is_redirected_to_a_file_is_private_and_whole_by_itself() {
    let Some(lab) = Lab::up("--agents n1 --users ann") else { return };
    let add = "export TENDER_ENV_FILE=/etc/tender/cluster/users/admin/env; umask 022
        tender user add cy > /home/ann/cy.env; chown ann /home/ann/cy.env";
    lab.run("root@head", add).success();
    assert_eq!(fs::metadata(lab.home("ann").join("cy.env")).unwrap().mode() & 0o777, 0o600);
    for who in ["ann@head", "ann@n1"] {
        assert_contains(&lab.run(who, "TENDER_ENV_FILE=cy.env tender whoami").success(), "cy");
    }
    let mistyped = lab.run("admin@n1", "tender user set an --open lab");
    assert_contains(&mistyped.stderr, "no user");
    assert!(lab.list("user list").iter().all(|user| user["name"] != "an"));
}

fn files_with_the_secret(folder: &Path) -> String {
    Output::of(Command::new("grep").args(["-rlas", SECRET]).arg(folder)).stdout
}

#[test]
fn a_jobs_environment_leaves_the_disk_soon_after_its_end() {
    let mut cluster = Dev::new().start();
    let options = format!("--env TOKEN={SECRET} --name kept");
    let job = submit(&cluster, &options, UNTIL_GO);
    let cancelled = submit(&cluster, &format!("{options} --after {job}"), "true");
    assert_ne!(files_with_the_secret(&cluster.dir()), "");
    cluster.run(&["cancel", &cancelled]).success();
    go(&cluster);
    cluster.run(&["wait", &job]).success();
    wait_until("the secret to be gone", || files_with_the_secret(&cluster.dir()).is_empty());

    let before = (cluster.list(&["jobs"]), cluster.list(&["usage"]));
    cluster.restart(Signal::SIGKILL);
    assert_eq!((cluster.list(&["jobs"]), cluster.list(&["usage"])), before);
    assert_eq!(run(&cluster, "", "echo $TENDER_JOB_ID").success(), "3\n");
}

#[test]
fn a_jobs_public_name_is_only_its_programs() {
    let cluster = Dev::new().option("--agents", 1).start();
    for line in [format!("./train --token {SECRET}"), format!("TOKEN={SECRET} train")] {
        cluster.run(&["submit", "--", &line]).success();
    }
    let bob = cluster.add_user("bob", &[]);
    wait_until("both to end", || {
        cluster.list(&["jobs"]).iter().all(|job| job["state"] == "failed")
    });
    assert_eq!(bob.json(&["jobs"])[0]["name"], "train");
    for args in
        [&["jobs", "--json"][..], &["tasks", "--all", "--json"], &["why", "1"], &["why", "2"]]
    {
        let seen = bob.run(args).success();
        assert!(!seen.contains(SECRET), "{seen}");
    }
}

#[test]
fn an_env_file_works_however_it_was_saved_and_no_message_holds_its_password() {
    let cluster = Dev::new().start();
    let whoami = |text: String| {
        fs::write(cluster.path("login"), text).unwrap();
        Output::of(tender(&["whoami"]).env("TENDER_ENV_FILE", cluster.path("login")))
    };
    let lines = |form: fn(&str, &str) -> String| -> String {
        cluster.env.iter().map(|(name, value)| form(name, value)).collect()
    };
    let clean = whoami(lines(|name, value| format!("{name}={value}\n"))).success();
    for text in [
        lines(|name, value| format!("export {name}=\"{value}\" # ours\r\n")),
        lines(|name, value| format!("{name}='{value}'\r")),
    ] {
        assert_eq!(whoami(format!("\u{feff}{text}")).success(), clean);
    }
    let password = &cluster.env["NATS_PASSWORD"];
    for text in [
        format!("NATS_URL=nats://127.0.0.1:1NATS_PASSWORD={password}"),
        format!("NATS_URL=nats://127.0.0.1:1\nNATS_PASSWORD='{password}"),
    ] {
        let refused = whoami(text);
        assert!(refused.code != 0 && !refused.stderr.contains(&password[..8]), "{refused:?}");
    }
}

#[test]
fn two_users_share_a_gpu_only_when_nothing_else_fits() {
    let Some(lab) = Lab::up("--agents n1 --gpus 2 --users ann,bob,cy") else { return };
    let gpu_of = |user: &str, share: f64| -> Value {
        let line = format!("tender submit --gpus {share} --cpus 0.1 --mem 64M -- sleep 600");
        let job = lab.run(&format!("{user}@head"), &line).success();
        wait_for("it to start", || {
            let is_it = |task: &Value| task["task"] == format!("{}.0.1", job.trim());
            Some(lab.list("tasks").into_iter().find(is_it)?["gpus"][0].take())
        })
    };
    let (ann, bob) = (gpu_of("ann", 0.5), gpu_of("bob", 0.5));
    assert_ne!(ann, bob);
    assert_eq!([gpu_of("bob", 0.25), gpu_of("ann", 0.25)], [bob.clone(), ann.clone()]);
    assert!([ann, bob].contains(&gpu_of("cy", 0.25)));
}

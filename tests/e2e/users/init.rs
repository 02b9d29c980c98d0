//! Clusters that `tender init` sets up, and those that were set up by hand.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use super::assert_not_permitted;
use super::wire::Wire;
use crate::support::{Output, Process, User, assert_contains, scratch, tender, wait_until};

/// Outgoing connections take their ports on 127.0.0.1, so those of these addresses stay free.
fn free_ports(address: &str) -> [u16; 2] {
    let listeners = [(); 2].map(|()| TcpListener::bind((address, 0)).unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}

#[track_caller]
fn started(command: &mut Command, words: &str) -> Process {
    let mut process = Process::spawn(command.env_remove("TENDER_LOG"));
    wait_until(words, || {
        assert!(process.is_running());
        process.stderr().contains(words)
    });
    process
}

#[track_caller]
fn nats_server(config: &Path) -> Process {
    let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    started(Command::new("nats-server").env("PATH", path).arg("-c").arg(config), "Server is ready")
}

/// The folders of the hosts' configurations.
fn init(dir: &Path, addresses: &[&str], options: &[&str]) -> Vec<PathBuf> {
    let hosts: Vec<_> = addresses.iter().map(|address| (address, free_ports(address))).collect();
    let list: Vec<_> =
        hosts.iter().map(|(at, [port, route])| format!("{at}:{port}:{route}")).collect();
    let mut command = tender(&["init", "--tls", "--nats", &list.join(",")]);
    command.args(options).arg("--dir").arg(dir).arg("--store-dir").arg(dir.join("data"));
    Output::of(&mut command).success();
    hosts.iter().map(|(at, [port, _])| dir.join(format!("nats/{at}-{port}"))).collect()
}

fn login(dir: &Path, name: &str) -> User {
    User::with(&fs::read_to_string(dir.join(name).join("env")).unwrap())
}

#[test]
fn init_sets_up_an_encrypted_cluster_and_can_be_repeated() {
    let folder = scratch();
    let dir = folder.path().join("cluster");
    let host = init(&dir, &["127.44.1.1"], &["--admin", "boss"]).remove(0);
    let _nats = nats_server(&host.join("nats.conf"));
    let server_login = login(&dir, "servers/default");
    let _server =
        started(&mut server_login.command(&["server", "--http", "127.0.0.1:0"]), "is ready");
    assert_eq!(login(&dir, "users/boss").json(&["whoami"])["admin"], true);
    assert_eq!(server_login.json(&["whoami"])["admin"], true);

    let added = Output::of(tender(&["user", "add", "ann", "--dir"]).arg(&dir));
    assert!(!added.stderr.contains("SIGHUP"), "{added:?}");
    let ann = User::with(&added.success());
    assert_not_permitted(ann.run(&["role", "set", "ann", "--weight", "2"]));

    fs::write(host.join("local.conf"), "# mine").unwrap();
    let secrets = ["cluster.json", "users/boss/env", "users/ann/env"].map(|file| dir.join(file));
    let hosts_files = ["users.conf", "key.pem", "nats.conf", "local.conf"].map(|it| host.join(it));
    let read = || -> Vec<_> {
        secrets.iter().chain(&hosts_files).map(|it| fs::read(it).unwrap()).collect()
    };
    let before = read();
    fs::remove_dir_all(dir.join("users/boss")).unwrap();
    Output::of(tender(&["init", "--dir"]).arg(&dir)).success();
    assert_eq!(read(), before);
    for file in secrets.iter().chain(&hosts_files) {
        assert_eq!(fs::metadata(file).unwrap().mode() & 0o077, 0, "{}", file.display());
    }

    let moved = folder.path().join("elsewhere");
    fs::rename(dir.join("users/ann"), &moved).unwrap();
    let whoami = || {
        let mut command = tender(&["whoami"]);
        command.env("TENDER_ENV_FILE", moved.join("env"));
        command
    };
    assert_contains(&Output::of(&mut whoami()).success(), "ann");
    let stranger = folder.path().join("stranger");
    init(&stranger, &["127.44.1.1"], &[]);
    let refused = Output::of(whoami().env("NATS_CA", stranger.join("users/admin/ca.pem")));
    assert_contains(&refused.stderr, "certificate");
}

#[test]
fn a_change_reaches_the_nats_servers_here_and_names_the_others() {
    let folder = scratch();
    let dir = folder.path();
    let hosts = init(dir, &["127.44.2.1", "127.44.2.2", "127.44.2.3"], &[]);
    let _running = [0, 1].map(|host| nats_server(&hosts[host].join("nats.conf")));
    let added = Output::of(tender(&["user", "add", "second", "--server", "--dir"]).arg(dir));
    assert_eq!(added.stderr.matches("SIGHUP").count(), 1, "{added:?}");
    assert_contains(&added.stderr, &format!("copy {} to", hosts[2].display()));

    let connection = User::with(&added.success()).connection();
    let [first, second] = [0, 1].map(|host| {
        let mut one = connection.clone();
        one.url = connection.url.split(',').nth(host).unwrap().into();
        Wire::connect(&one)
    });
    second.subscribe("across");
    wait_until("a message to take the route", || {
        first.publish("across", None, "");
        second.has_heard("across")
    });
    Output::of(tender(&["user", "remove", "second", "--server", "--dir"]).arg(dir)).success();
    [first, second].iter().for_each(|wire| wire.await_error("disconnected"));
}

#[test]
fn a_cluster_set_up_by_hand_is_open_until_it_has_an_administrator() {
    let (folder, key) = (scratch(), nkeys::KeyPair::new_user());
    let (seed, config) = (folder.path().join("seed"), folder.path().join("nats.conf"));
    fs::write(&seed, key.seed().unwrap()).unwrap();
    let address = format!("127.44.3.1:{}", free_ports("127.44.3.1")[0]);
    let own = ["tender.v1.api.bob.>"];
    let users = json!([
        {"nkey": key.public_key()},
        {"user": "ann", "password": "a"},
        {"user": "bob", "password": "b", "permissions": {"publish": own, "subscribe": own}},
    ]);
    let settings = json!({
        "listen": address, "jetstream": {"store_dir": folder.path()}, "authorization": {"users": users}
    });
    fs::write(&config, format!("{settings:#}")).unwrap();
    let _nats = nats_server(&config);
    let with = |lines: &str| User::with(&format!("NATS_URL={address}\n{lines}"));
    let boss = with(&format!("NATS_NKEY={}\nTENDER_USER=boss", seed.display()));
    let server = started(&mut boss.command(&["server", "--http", "127.0.0.1:0"]), "is ready");
    assert_contains(&server.stderr(), "this cluster is open");
    assert_not_permitted(with("NATS_USER=bob\nNATS_PASSWORD=b").run(&["jobs"]));

    let ann = with("NATS_USER=ann\nNATS_PASSWORD=a");
    assert_contains(&ann.run(&["whoami"]).stderr, "this cluster is open");
    ann.run(&["role", "set", "lab", "--weight", "2"]).success();
    ann.run(&["submit", "--role", "lab", "--", "true"]).success();
    let wire = Wire::connect(&ann.connection());
    wire.subscribe("_INBOX.1");
    wire.publish("tender.v1.api.ann.job.list", Some("_INBOX.1"), "");
    wire.await_message("_INBOX.1");

    boss.run(&["user", "set", "boss", "--admin", "true"]).success();
    assert_not_permitted(ann.run(&["role", "set", "lab", "--weight", "3"]));
    assert_not_permitted(ann.run(&["submit", "--role", "lab", "--", "true"]));
    boss.run(&["user", "set", "ann", "--new", "--open", "lab"]).success();
    ann.run(&["submit", "--role", "lab", "--", "true"]).success();
    assert_contains(&boss.run(&["user", "remove", "ann"]).stderr, "NATS still lets them in");
    assert_not_permitted(ann.run(&["jobs"]));
}

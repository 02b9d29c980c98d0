//! A lab that is set up by `init`, `invite` and `join`, and whose people have no credentials.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Lab, Process, assert_contains, repository, wait_until};

#[track_caller]
pub fn start(lab: &Lab, host: &str, command: &str, words: &str) -> Process {
    let mut process = lab.spawn(&format!("root@{host}"), &format!("exec tender {command}"));
    process.await_saying(words);
    process
}

#[track_caller]
pub fn start_nats(lab: &Lab, host: &str) -> Process {
    let nats = format!("nats-server -c /etc/tender/cluster/nats/{host}/nats.conf");
    start(lab, host, &nats, "Listening for client")
}

pub fn start_head(lab: &Lab) -> Vec<Process> {
    let mut all = vec![start_nats(lab, "head")];
    all.extend(["server", "keeper", "login-service"].map(|it| start(lab, "head", it, "is ready")));
    all
}

#[track_caller]
pub fn assert_refused(lab: &Lab, who: &str, line: &str, words: &str) {
    let output = lab.run(who, line);
    assert_ne!(output.code, 0, "{output:?}");
    assert_contains(&output.stderr, words);
}

#[test]
fn machines_join_by_tokens_until_those_expire_or_are_revoked() {
    let Some(lab) = Lab::up("--empty --agents n1,n2,n3") else { return };
    let root = |line: &str| lab.run("root@head", line).success().trim().to_owned();
    root("tender init --admin bob --group ann");
    assert_contains(&lab.run("root@head", "tender doctor").stdout, "no machine can join");
    assert_refused(&lab, "root@head", "tender invite", "does not run here");
    let _head = start_head(&lab);
    let [token, brief, server] =
        ["", "--valid 1s", "--server"].map(|options| root(&format!("tender invite {options}")));
    let join = |token: &str| format!("tender join {token}");

    lab.run("root@n1", &join(&token)).success();
    lab.run("root@n2", &format!("echo {token} | fold | tender join -")).success();
    let _agents = ["n1", "n2"].map(|host| start(&lab, host, "agent", "has registered"));
    lab.run("root@n1", &join(&token)).success();
    let hosts = lab.run("ann@head", "tender run --gang 2 --spread --mem 64M -- hostname").success();
    assert!(hosts.contains("n1.lab.test") && hosts.contains("n2.lab.test"), "{hosts}");
    assert_contains(&root("tender invite --list"), "n1,n2");
    // An administrator needs no group, and no folder to remove someone whole.
    lab.run("bob@head", "tender user remove ann").success();
    wait_until("the login to go", || !root("ls /etc/tender/cluster/users").contains("ann"));
    assert_refused(&lab, "ann@head", "tender jobs", "was removed");
    root("tender user add ann");
    lab.run("ann@head", "tender jobs").success();

    let as_n1 = format!("unshare --uts sh -c 'hostname n1; {}'", join(&token));
    assert_refused(&lab, "root@n3", &as_n1, "is named n1");
    assert_refused(&lab, "root@n3", &join(&token[..token.len() - 1]), "not a whole token");
    wait_until("a token to expire", || !root("tender invite --list").contains(&brief[6..14]));
    assert_refused(&lab, "root@n3", &join(&brief), "expired");
    root(&format!("tender invite --revoke {}", &token[6..14]));
    assert_refused(&lab, "root@n3", &join(&token), "revoked");

    lab.run("root@n3", &join(&server)).success();
    assert_refused(&lab, "root@n2", &join(&server), "has been used");
    assert_contains(&root("tender invite --list"), "server  no longer valid      n3");
    let _second = start(&lab, "n3", "server", "is ready");
    assert_eq!(lab.run("root@n3", "ls /etc/tender/cluster").success(), "servers\n");
}

#[test]
fn an_account_in_an_allowed_group_is_itself_and_nobody_else() {
    let users = "ann,bob,eve,first.last,first_last";
    let Some(lab) = Lab::up(&format!("--empty --agents n1,n2 --users {users}")) else { return };
    let root = |line: &str| lab.run("root@head", line).success().trim().to_owned();
    for host in ["root@head", "root@n2"] {
        lab.run(host, "echo lab:x:30000:admin,ann,bob,first.last,first_last >>/etc/group")
            .success();
    }
    root("tender init --group lab");
    let mut head = start_head(&lab);
    lab.run("root@n1", &format!("tender join {}", root("tender invite"))).success();
    lab.run("root@n2", &format!("tender join {}", root("tender invite --login"))).success();
    let _others =
        [start(&lab, "n1", "agent", "has registered"), start(&lab, "n2", "login-service", "ready")];
    let whoami = |who: &str| -> Value {
        serde_json::from_str(&lab.run(who, "TENDER_USER=admin tender whoami --json").success())
            .unwrap()
    };

    assert_eq!(whoami("root@head")["admin"], true);
    lab.run("ann@n2", "tender doctor").success();
    for (who, name) in [("ann@head", "ann"), ("ann@n2", "ann"), ("first.last@n2", "first_last")] {
        assert_eq!((&whoami(who)["name"], &whoami(who)["admin"]), (&name.into(), &false.into()));
    }
    assert_eq!(lab.run("first.last@n2", "srun --mem 64M id -un").success(), "first.last\n");
    let held = "sbatch --hold --parsable --wrap true >/dev/null; squeue -h -u $USER -o %u";
    assert_eq!(lab.run("first.last@n2", held).success(), "first_last\n");
    assert_refused(&lab, "first_last@n2", "tender jobs", "has another account");
    assert_refused(&lab, "eve@head", "tender jobs", "in no group");
    assert_refused(&lab, "admin@n2", "tender jobs", "no person");
    assert_refused(&lab, "ann@head", "tender user add eve", "not permitted");

    // What the service hands out speaks for no other user, and is void once its owner is removed.
    let connection = repository().join("clients/python/src/tender");
    std::fs::create_dir(lab.home("bob").join("tender")).unwrap();
    for file in ["connection.py", "errors.py"] {
        std::fs::copy(connection.join(file), lab.home("bob").join("tender").join(file)).unwrap();
    }
    let save = "python3 -c 'import tender.connection as it; print(it._log_in(90), file=open(\"env\", \"w\")); \
                print(it.Connection.from_env().speaker())'";
    assert_eq!(lab.run("bob@n2", save).success(), "bob\n");
    lab.run("bob@n2", "TENDER_ENV_FILE=env tender jobs").success();
    assert_refused(
        &lab,
        "bob@n2",
        "TENDER_ENV_FILE=env TENDER_USER=ann tender jobs",
        "not permitted",
    );
    root("tender user set bob --account eve");
    wait_until("the pass to be void", || {
        lab.run("bob@n2", "TENDER_ENV_FILE=env tender jobs")
            .stderr
            .contains("login is not permitted")
    });
    assert_refused(&lab, "bob@n2", "tender jobs", "has another account");
    root("tender user remove first_last");
    assert_refused(&lab, "first.last@n2", "tender jobs", "was removed");
    assert_refused(&lab, "first_last@head", "tender jobs", "was removed");

    head[2].stop(Signal::SIGTERM);
    assert_eq!(whoami("ann@n2")["name"], "ann");
    root("tender user remove n2 --login");
    assert_ne!(lab.run("ann@n2", "tender jobs").code, 0);
    lab.run("ann@head", "tender jobs").success();
}

#[test]
fn a_change_of_logins_reaches_every_nats_host_even_one_that_was_down() {
    let Some(lab) = Lab::up("--bare --nats head,head-2,head-3 --agents n1") else { return };
    let start_nats = |host| {
        let mut nats = lab.start(host, "nats", &[]);
        nats.await_saying("Listening for client");
        nats
    };
    let mut nats = ["head", "head-2", "head-3"].map(start_nats);
    let _head = ["server", "keeper"].map(|it| start(&lab, "head", it, "is ready"));
    let added = lab.run("root@head", "tender user add second --server >/home/second");
    assert!(added.code == 0 && !added.stderr.contains("does not have"), "{added:?}");
    let lets_in = |host: &str| {
        let line = format!(
            "TENDER_ENV_FILE=/home/second NATS_URL=tls://{host}.lab.test:4222 tender whoami"
        );
        !lab.run("root@n1", &line).stderr.contains("login is not permitted")
    };
    assert!(["head", "head-2", "head-3"].into_iter().all(lets_in));

    nats[2].stop(Signal::SIGKILL);
    let removed = lab.run("root@head", "tender user remove second --server").stderr;
    assert_eq!(removed.matches("does not have").count(), 1, "{removed}");
    assert!(!lets_in("head") && !lets_in("head-2"));
    nats[2] = start_nats("head-3");
    wait_until("the host to catch up", || !lets_in("head-3"));
}

#[test]
fn a_reload_of_nats_turns_nobody_away() {
    let Some(lab) = Lab::up("--empty --agents n1") else { return };
    lab.run("root@head", "tender init").success();
    let _head = start_head(&lab);
    let mut commands =
        lab.spawn("root@head", "for _ in $(seq 100); do tender whoami || exit; done");
    // As when people log in for the first time, one after another.
    while commands.is_running() {
        lab.run("root@head", "tender user add ann && tender user remove ann").success();
    }
    commands.wait().success();
}

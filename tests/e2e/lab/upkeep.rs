//! Growing NATS and rotating secrets in a lab that was set up by tokens, while it works.

use std::fs;

use nix::sys::signal::Signal;

use super::joining::{assert_refused, start, start_head, start_nats};
use crate::support::{Lab, Process, assert_contains, wait_until};

const TASKS: usize = 1000;

/// `n1` and `n2` run jobs, `n1` is a second server and `n2` a login node.
struct Site {
    /// NATS, the server, the keeper and the login service.
    head: Vec<Process>,
    agents: [Process; 2],
    others: [Process; 2],
    lab: Lab,
}

impl Site {
    fn up() -> Option<Self> {
        let lab = Lab::up("--empty --agents n1,n2,n3")?;
        lab.run("root@head", "tender init --group ann --group bob").success();
        let head = start_head(&lab);
        for (host, kind) in [("n1", ""), ("n2", ""), ("n1", "--server"), ("n2", "--login")] {
            join(&lab, host, kind);
        }
        let agent = |host| start(&lab, host, "agent --resources cpus=2", "has registered");
        let others = [("n1", "server"), ("n2", "login-service")];
        let others = others.map(|(host, service)| start(&lab, host, service, "is ready"));
        Some(Self { head, agents: ["n1", "n2"].map(agent), others, lab })
    }

    /// All that it says.
    #[track_caller]
    fn root(&self, line: &str) -> String {
        self.lab.run("root@head", &format!("{line} 2>&1")).success()
    }

    /// Returns the new hosts' servers.
    fn grow(&mut self) -> [Process; 2] {
        let new = ["n2", "n3"].map(|host| {
            assert_refused(&self.lab, "root@head", "tender grow", "two machines must join");
            join(&self.lab, host, "--nats");
            start_nats(&self.lab, host)
        });
        let mut grow = self.lab.spawn("root@head", "exec tender grow");
        grow.await_saying("start it yourself now");
        self.head[0].wait();
        self.head[0] = start_nats(&self.lab, "head");
        grow.await_saying("every machine has its new credentials");
        new
    }

    /// Tasks that each note their index, and that go on for as long as there is a file `slow`.
    fn start_flow(&self) -> Process {
        self.lab.run("ann@n2", "touch slow ran").success();
        let task = "echo $TENDER_TASK_INDEX >>ran; [ ! -e slow ] || sleep 1";
        let run = format!("tender run --array 1-{TASKS} --cpus 1 --mem 32M -- sh -c '{task}'");
        let flow = self.lab.spawn("ann@n2", &format!("exec {run}"));
        self.await_progress();
        flow
    }

    fn ran(&self) -> Vec<usize> {
        let text = fs::read_to_string(self.lab.home("ann").join("ran")).unwrap();
        text.lines().map(|line| line.parse().unwrap()).collect()
    }

    #[track_caller]
    fn await_progress(&self) {
        let before = self.ran().len();
        wait_until("more tasks to run", || self.ran().len() > before + 4);
    }

    #[track_caller]
    fn finish_flow(&self, mut flow: Process) {
        self.await_progress();
        fs::remove_file(self.lab.home("ann").join("slow")).unwrap();
        while self.ran().len() + 5 < TASKS {
            self.await_progress();
        }
        flow.wait().success();
        let mut ran = self.ran();
        ran.sort();
        assert_eq!(ran, Vec::from_iter(1..=TASKS));
    }
}

#[track_caller]
fn join(lab: &Lab, host: &str, kind: &str) {
    let token = lab.run("root@head", &format!("tender invite {kind}")).success();
    lab.run(&format!("root@{host}"), &format!("umask 077; tender join {token}")).success();
    assert_eq!(
        lab.run(&format!("root@{host}"), "stat -c %a /etc/tender/cluster").success(),
        "755\n"
    );
}

#[test]
fn one_nats_host_becomes_three_under_load_and_can_then_be_lost() {
    let Some(mut site) = Site::up() else { return };
    site.root("tender role set lab --weight 7");
    let held = site.lab.run("ann@n2", "tender submit --hold --mem 32M -- true").success();
    site.lab.run("bob@n2", "tender whoami").success();
    let flow = site.start_flow();
    let new = site.grow();
    site.others[0].await_saying("starts again");
    assert_contains(&site.root("tender doctor || true"), "every record is on 3 NATS host(s)");
    site.finish_flow(flow);
    assert!(new.iter().all(|it| !it.stderr().contains("failed to verify certificate")));

    // A restart must not take its new data for the old.
    site.head[0].stop(Signal::SIGINT);
    site.head[0] = start_nats(&site.lab, "head");
    assert_eq!(
        site.root("cd /var/lib/tender-nats/head*; ls -d jet*"),
        "jetstream\njetstream-alone\n"
    );
    site.head[0].stop(Signal::SIGKILL);
    site.head[1].stop(Signal::SIGKILL);
    wait_until("the other hosts to serve", || {
        site.lab.run("ann@n2", &format!("tender release {held}")).code == 0
    });
    site.lab.run("ann@n2", &format!("tender wait {held}")).success();
    // He has not logged in since there was one host.
    site.lab.run("bob@n2", "tender whoami").success();
    site.lab.run("ann@n2", "tender run --gang 2 --spread --mem 32M -- true").success();
    assert_contains(&site.root("tender roles --json"), "7");
    assert_contains(&site.root("tender doctor || true"), "has 2 of 3 copies");
}

#[test]
fn everything_is_rotated_while_tasks_flow_and_the_old_secrets_are_then_refused() {
    let Some(mut site) = Site::up() else { return };
    let mut new = site.grow();
    site.root("tender user add bob >/dev/null");
    site.lab.run("ann@n2", "tender whoami").success();
    let token = site.lab.run("root@head", "tender invite").success();
    let flow = site.start_flow();
    site.root("cp -r /etc/tender/cluster /home/old");
    let said = site.root("tender rotate");
    assert_contains(&said, "every machine has its new credentials");
    site.root("cp -r /etc/tender/cluster /home/new");
    let lets_in = |file: &str, settings: &str| {
        let line = format!("{settings} TENDER_ENV_FILE=/home/{file}/env tender whoami");
        let output = site.lab.run("root@n3", &line);
        !output.stderr.contains("cannot connect")
    };
    assert!(lets_in("old/users/bob", "") && lets_in("new/users/bob", ""));
    assert_refused(&site.lab, "root@n3", &format!("tender join {token}"), "revoked");
    assert_contains(&site.root("tender doctor || true"), "tender rotate --finish");
    site.await_progress();

    assert_contains(&site.root("tender rotate --finish"), "every machine has its new credentials");
    assert_contains(&site.root("tender rotate --finish"), "the last one is in force");
    site.finish_flow(flow);
    let new_ca = "NATS_CA=/home/new/ca.pem";
    for host in ["head", "n2", "n3"].map(|it| format!("NATS_URL=tls://{it}.lab.test:4222")) {
        assert!(lets_in("new/users/bob", &host));
        let stale = format!(
            "{host} NATS_CA=/home/old/ca.pem TENDER_ENV_FILE=/home/new/users/bob/env tender jobs"
        );
        assert_refused(&site.lab, "root@n3", &stale, "were rotated");
        for login in ["users/bob", "users/admin", "servers/default", "agents/n1", "login-nodes/n2"]
        {
            assert!(!lets_in(&format!("old/{login}"), &format!("{host} {new_ca}")), "{login}");
        }
    }
    // No machine keeps an old password or key, or trusts the old authority.
    let passwords = "grep -Eoh '[0-9a-f]{32}$' /home/old/*/*/env";
    let keys = "sed -sn 3p /home/old/nats/*/key.pem; tail -n 3 /home/old/ca.pem | head -n 1";
    site.root(&format!("({passwords}; {keys}) >/home/secrets"));
    for host in ["head", "n1", "n2", "n3"] {
        let found = site.lab.run(&format!("root@{host}"), "grep -rlFf /home/secrets /etc/tender");
        assert_eq!((found.code, &*found.stdout), (1, ""), "{host}");
    }

    // An agent that is away holds the next one up, and a NATS host that misses its end catches up.
    site.agents[0].stop(Signal::SIGTERM);
    assert_contains(
        &site.root("tender rotate"),
        "1 machine(s) lack their newest credentials (n1 --agent)",
    );
    assert_refused(&site.lab, "root@head", "tender rotate --finish", "n1 --agent");
    site.agents[0] = start(&site.lab, "n1", "agent", "has its newest credentials");
    new[1].stop(Signal::SIGKILL);
    assert_refused(&site.lab, "root@head", "tender rotate --finish", "n3.lab.test");
    site.lab.run("root@head", "tender rotate --finish --force");
    new[1] = start_nats(&site.lab, "n3");
    wait_until("the host to catch up", || {
        site.root("tender doctor || true").contains("is on 3 NATS")
    });
    site.lab.run("ann@n2", "tender run --gang 2 --spread --mem 32M -- true").success();
}

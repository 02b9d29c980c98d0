//! A cluster that the last release has set up and run, taken over by this build.

use std::fs;

use nix::sys::signal::Signal;

use super::hosts::Hosts;
use super::weight_of;
use crate::support::*;

const ANNS_PROGRAM: &str = "
import asyncio, tender
from tender.messages import JobSpec, Resources

async def main():
    async with await tender.connect() as client:
        spec = JobSpec(command=['echo', 'from Python'], resources=Resources(cpus=1, mem_mib=64))
        job = await client.submit(spec)
        async for output in client.logs(job, follow=True):
            print(output.data.decode(), end='')
        print((await client.wait(job)).job.state, len(await client.jobs()))

asyncio.run(main())
";

#[test]
fn what_the_last_release_stored_opens_whole_and_its_clients_go_on_working() {
    let released = repository().join("target/test-tools/released");
    if !released.join("tender").exists() {
        return cannot_run("it needs the last release, which tests/tools/released builds");
    }
    let options = format!("--bare --agents a --binary {}", released.join("tender").display());
    let Some(lab) = Lab::up(&options) else { return };
    let mut hosts = Hosts { nats: Vec::new(), lab };
    // The last release ran on Debian 12's own nats-server.
    let old_nats = "exec /usr/sbin/nats-server -c /etc/tender/cluster/nats/head.lab.test/nats.conf";
    let mut nats = hosts.lab.spawn("root@head", old_nats);
    let (mut server, mut agent) = (hosts.server(&[]), hosts.agent("a", 2));
    let add = "export TENDER_ENV_FILE=/etc/tender/cluster/users/admin/env
        tender user add ann --open lab && tender user add bob --account nobody
        for it in ann bob; do
            cp -r /etc/tender/cluster/users/$it /home/$it/.tender; chown -R $it /home/$it; done";
    hosts.lab.run("root@head", add).success();
    hosts.run(&["role", "set", "lab", "--weight", "2", "--limit", "cpus=8"]).success();
    let ann = |hosts: &Hosts, line: &str| hosts.lab.run("ann@head", line);
    let jobs = "set -e; submit='tender submit --mem 64M --role lab'
        tender wait $($submit -- sh -c 'echo ended; exit 4') || true
        $submit -- sh -c 'echo began; touch began; until [ -e go ]; do sleep 0.1; done; echo done'
        echo 'command = [\"printenv\", \"WORD\"]' > job.toml; WORD=queued $submit --after 2 job.toml";
    ann(&hosts, jobs).success();
    wait_until("a job to run", || hosts.lab.home("ann").join("began").exists());
    let settings = |hosts: &Hosts| (hosts.lab.list("user list"), weight_of(hosts, "lab"));
    let before = settings(&hosts);
    [&mut agent, &mut server, &mut nats].into_iter().for_each(|it| drop(it.stop(Signal::SIGTERM)));

    // The steps of CHANGELOG.md.
    let programs = hosts.lab.home("../local/bin");
    fs::rename(programs.join("tender"), programs.join("old-tender")).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_tender"), programs.join("tender")).unwrap();
    hosts.lab.run("root@head", "tender init --no-tls").success();
    hosts.nats = vec![hosts.start_nats(0)];
    let _daemons = (hosts.server(&[]), hosts.agent("a", 2));

    assert_eq!(settings(&hosts), before);
    fs::write(hosts.lab.home("ann").join("go"), "").unwrap();
    for tender in ["tender", "old-tender"] {
        let logs =
            ann(&hosts, &format!("set -e; for job in 1 2 3; do {tender} logs -f $job; done"));
        assert_eq!(logs.success(), "ended\nbegan\ndone\nqueued\n");
        assert_eq!(ann(&hosts, &format!("{tender} wait 1")).code, 4);
        let bobs = hosts.lab.run("bob@head", &format!("cd /; {tender} run --mem 64M -- id -un"));
        assert_eq!(bobs.success(), "nobody\n");
    }
    let old = "set -e -o pipefail; old-tender usage --json | grep -q lab
        for it in jobs 'tasks --all' agents gpus roles frameworks whoami 'why 3'; do
            old-tender $it >&2; done
        old-tender cancel $(old-tender submit --mem 64M -- sleep 600) >&2
        old-tender run --mem 64M --cpus 0.5 --gang 2 -- true
        echo piped | old-tender run --mem 64M -- cat";
    assert_eq!(ann(&hosts, old).success(), "piped\n");

    let library = hosts.lab.home("ann");
    let copy = format!(
        "cp -r {0}/python/tender {0}/../venv/lib/*/site-packages/nats {1}",
        released.display(),
        library.display()
    );
    Output::of(std::process::Command::new("sh").args(["-c", &copy])).success();
    fs::write(library.join("main.py"), ANNS_PROGRAM).unwrap();
    assert_eq!(ann(&hosts, "python3 main.py").success(), "from Python\nfinished 9\n");
}

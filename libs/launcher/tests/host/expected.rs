//! Cgroups that are made ahead of their launches.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use tender_host::cgroup::Limits;
use tender_launcher::{Event, LaunchSpec, Outcome};

use crate::support::{LIMITS, Rig, SUCCESS, id, roots_of, shell, sigkill, wait_until};

fn cgroup(rig: &Rig, name: &str) -> PathBuf {
    rig.root_with("pids.max").unwrap().join(format!("task-{name}"))
}

fn expect(rig: &mut Rig, spec: &LaunchSpec) {
    rig.connection.sender.expect(spec.id.clone(), spec.confinement()).unwrap();
}

/// Requests are handled in order, so an answer shows that those before it were.
fn catch_up(rig: &mut Rig) {
    rig.kill("nothing", Default::default());
    assert_eq!(rig.event(), Event::NotFound { id: id("nothing") });
}

fn is_gone(rig: &Rig, name: &str) -> bool {
    roots_of(&rig.connection).iter().all(|root| !root.join(format!("task-{name}")).exists())
}

#[test]
fn an_expected_launch_runs_in_the_cgroup_that_was_made_for_it() {
    let Some(mut rig) = Rig::start() else { return };
    let mut tries = 0;
    // A test that is held up for a second finds it expired.
    wait_until("one is used", || {
        tries += 1;
        let name = format!("try{tries}");
        let own = cgroup(&rig, &name);
        let look = "grep -qx $$ cgroup.procs && ! mknod $OLDPWD/gpu c 195 0 && stat -c %i .";
        let spec = shell(&name, &format!("cd {}; {look}", own.display()));
        expect(&mut rig, &spec);
        catch_up(&mut rig);
        let made = fs::metadata(own).map(|it| it.ino().to_string()).ok();
        assert_eq!(rig.run(spec).outcome, SUCCESS);
        made == Some(rig.first_line(&name))
    });
}

#[test]
fn a_launch_gets_the_limits_that_it_asks_for_whatever_was_expected() {
    let Some(mut rig) = Rig::start() else { return };
    let spec = shell("task", &format!("cat {}/pids.max", cgroup(&rig, "task").display()));
    expect(&mut rig, &spec);
    rig.run(LaunchSpec { limits: Limits { max_pids: 9, ..LIMITS }, ..spec });
    assert_eq!(rig.stdout("task"), "9\n");

    let spec = LaunchSpec { gpu_minors: vec![255], ..shell("refused", "true") };
    expect(&mut rig, &spec);
    let Outcome::SetupFailed(error) = rig.refused(spec) else { panic!("it was not refused") };
    assert!(error.to_string().contains("no GPU has this minor"), "{error}");
}

#[test]
fn expecting_a_launch_that_runs_leaves_its_cgroup_alone() {
    let Some(mut rig) = Rig::start() else { return };
    let spec = shell("task", "until [ -e go ]; do sleep 0.01; done");
    rig.begin(spec.clone());
    expect(&mut rig, &LaunchSpec { gpu_minors: vec![255], ..spec });
    catch_up(&mut rig);
    assert_eq!(fs::read_to_string(cgroup(&rig, "task").join("pids.max")).unwrap(), "64\n");
    fs::write(rig.files("task").sandbox.join("go"), "").unwrap();
    assert_eq!(rig.ending("task").outcome, SUCCESS);
}

#[test]
fn a_cgroup_whose_launch_never_comes_is_removed() {
    let Some(mut rig) = Rig::start() else { return };
    expect(&mut rig, &shell("late", "true"));
    catch_up(&mut rig);
    wait_until("it expires", || is_gone(&rig, "late"));

    expect(&mut rig, &shell("orphan", "true"));
    catch_up(&mut rig);
    sigkill(rig.connection.snapshot.launcher_pid);
    rig.reconnect();
    assert_eq!(rig.connection.snapshot.launches, []);
    assert!(is_gone(&rig, "orphan"));

    // The rig checks that the shutdown leaves nothing.
    expect(&mut rig, &shell("last", "true"));
}

//! Each way to install Tender, used from outside the checkout.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::libraries::{cargo, complete, python_with, target_dir};
use crate::support::{
    Output, Process, assert_contains, can_isolate, cannot_run, repository, scratch, tender,
    wait_until,
};

const MAIN_JOB: &str = "tender run --local --array 1-8 -- sh -c 'echo task $TENDER_TASK_INDEX'";

/// The same through the Python library.
const MAIN_JOB_IN_PYTHON: &str = r#"
import asyncio, sys, tender
async def main():
    job = tender.job(["sh", "-c", "echo task $TENDER_TASK_INDEX"], array=range(1, 9))
    async with await tender.connect() as client:
        id = await client.submit(job)
        async for output in client.logs(id, follow=True):
            sys.stdout.buffer.write(output.data)
        assert (await client.wait(id)).job.exit_code == 0
asyncio.run(main())
"#;

/// The build that tests/run-release has installed. It takes the place of the debug builds.
fn release() -> Option<PathBuf> {
    std::env::var_os("TENDER_TEST_RELEASE").map(Into::into)
}

fn binary() -> PathBuf {
    release().unwrap_or(env!("CARGO_BIN_EXE_tender").into())
}

/// A shell in `home`, set up as for the binary under test, with only `path` to find programs in.
fn outside(mut shell: Command, home: &Path, path: &str) -> Command {
    for (name, value) in tender(&[]).get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    // As for a user, nats-server has to be found or fetched.
    shell.env_remove("TENDER_NATS_SERVER");
    shell.current_dir(home).env("HOME", home).env("PATH", path);
    shell
}

#[track_caller]
fn assert_main_job_ran(stdout: &str) {
    let mut lines: Vec<&str> = stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, (1..=8).map(|index| format!("task {index}")).collect::<Vec<_>>());
}

#[test]
fn the_main_job_runs_from_the_installed_deb() {
    if !can_isolate() {
        return;
    }
    let home = scratch();
    let mut build = Command::new(repository().join("packaging/deb"));
    build.arg("--binary").arg(binary()).arg("--out").arg(home.path());
    let packages = complete(build.env("DPKG_DEB_COMPRESSOR_TYPE", "none"));
    let (package, links) = packages.trim().split_once('\n').unwrap();
    let field = |name| complete(Command::new("dpkg-deb").args(["--field", package, name]));
    assert_contains(&field("Depends"), "libc6 (>= ");
    assert!(!field("Depends").contains("nats"));
    assert_eq!(field("Recommends"), "runc\n");

    // In a mount namespace of its own, where what dpkg writes goes to memory and the checkout is gone.
    let script = format!(
        r#"mkdir layers; mount -t tmpfs tmpfs layers
        for folder in /etc /usr /var; do
            layer=$PWD/layers$folder; mkdir $layer $layer.work
            mount -t overlay -o lowerdir=$folder,upperdir=$layer,workdir=$layer.work overlay $folder
        done
        for hidden in "$2" /run/systemd; do [ ! -d "$hidden" ] || mount -t tmpfs tmpfs "$hidden"; done
        cp /var/lib/dpkg/info/nats-server.postinst .
        dpkg --purge nats-server >&2
        sed -i '/^nats:/d; /^tender-server:/d' /etc/passwd /etc/shadow /etc/group /etc/gshadow
        dpkg --path-include='/usr/share/*' --install "$1" >&2
        accounts=$(id nats; id tender-server)
        DPKG_MAINTSCRIPT_PACKAGE=nats-server ./nats-server.postinst configure >&2
        [ "$(id nats && id tender-server)" = "$accounts" ]
        [ ! -e /usr/bin/sbatch ]
        dpkg --install "$3" >&2
        srun --version | grep -q tender
        dpkg --listfiles tender > files
        dpkg --verify tender > damaged
        find /etc/systemd -name 'tender*' > enabled
        bash -c '. /usr/share/bash-completion/completions/tender; complete -p tender' >&2
        [ "$(command -v tender)" = /usr/bin/tender ]
        [ ! -d /run/systemd ] || umount /run/systemd
        {MAIN_JOB}
        [ ! -d /run/systemd ] || mount -t tmpfs tmpfs /run/systemd
        dpkg --purge tender-slurm tender >&2
        [ ! -e /usr/bin/tender ] && [ ! -L /usr/bin/sbatch ]"#
    );
    let mut shell = outside(Command::new("unshare"), home.path(), "/usr/bin:/usr/sbin");
    shell.args(["--mount", "sh", "-ec", &script, "sh", package]).arg(repository()).arg(links);
    assert_main_job_ran(&Output::of(&mut shell).success());

    let read = |name| fs::read_to_string(home.path().join(name)).unwrap();
    assert_eq!((read("damaged"), read("enabled")), Default::default());
    let units = ["system/tender-agent.service", "system/tender-server.service"];
    let settings = ["system/tenderd.slice", "service.d/tender.conf", "logind.conf.d/tender.conf"];
    let others = [
        "vendor-completions/_tender",
        "tender.fish",
        "man1/tender-role-set.1.gz",
        "/etc/tender/agent.toml",
        "doc/tender/copyright",
    ];
    for file in [&units[..], &settings, &others].concat() {
        assert_contains(&read("files"), file);
    }
}

/// A repository of the working tree's tracked files. Its path, and its commit while they are
/// unchanged, are the same in each run, so Cargo's builds of it are reused.
struct Snapshot(PathBuf);

impl Snapshot {
    fn take() -> Self {
        let mut hasher = DefaultHasher::new();
        repository().hash(&mut hasher);
        let snapshot = Self(std::env::temp_dir().join(format!("tender-{:x}", hasher.finish())));
        snapshot.remove();
        fs::create_dir(&snapshot.0).unwrap();
        let script = r#"git -C "$1" ls-files -z | tar -C "$1" --null --ignore-failed-read -cT - | tar -x
            git init --quiet; git add --force .
            git -c user.name=test -c user.email=test@localhost commit --quiet --message Snapshot
            git rev-parse HEAD >.git/commit"#;
        let mut shell = Command::new("bash");
        shell.args(["-eo", "pipefail", "-c", script, "bash"]).arg(repository());
        shell.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|it| (it, "2000-01-01T00:00Z")));
        complete(shell.env("GIT_CONFIG_GLOBAL", "/dev/null").current_dir(&snapshot.0));
        snapshot
    }

    fn remove(&self) {
        if self.0.exists() {
            fs::remove_dir_all(&self.0).unwrap();
        }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        self.remove();
    }
}

fn install_debug_build(home: &Path) -> PathBuf {
    let snapshot = Snapshot::take();
    let mut install = cargo();
    install.args(["install", "--locked", "--debug", "tender", "--git"]);
    install.arg(format!("file://{}", snapshot.0.display())).arg("--root").arg(home);
    // Cargo takes a checkout's files never to change, so it would reuse the crates of an earlier snapshot.
    // The path of this wrapper, which does nothing, is part of those crates' names.
    let commit = fs::read_to_string(snapshot.0.join(".git/commit")).unwrap();
    let wrapper = snapshot.0.join(".git").join(commit.trim()).join("env");
    fs::create_dir(wrapper.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink("/usr/bin/env", &wrapper).unwrap();
    install.env("RUSTC_WORKSPACE_WRAPPER", wrapper);
    // It reuses the dependencies that are built, but must not replace the binary under test.
    install.arg("--target-dir").arg(home.join("target"));
    install.env("CARGO_BUILD_BUILD_DIR", target_dir()).env("CARGO_INCREMENTAL", "0");
    // Only the simulator needs this crate optimised, which is slow to compile.
    install.args(["--config", "profile.dev.package.tender-allocator.opt-level=0"]);
    complete(install.current_dir(home));
    home.join("bin/tender")
}

#[test]
fn the_main_job_runs_after_cargo_install_from_a_git_url() {
    let home = scratch();
    let installed = release().unwrap_or_else(|| install_debug_build(home.path()));
    let path = format!("{}:/usr/bin:/usr/sbin", installed.parent().unwrap().display());
    let mut shell = outside(Command::new("sh"), home.path(), &path);
    assert_main_job_ran(&Output::of(shell.args(["-c", MAIN_JOB])).success());
}

#[test]
fn the_main_job_and_the_python_example_run_from_the_wheel_in_a_new_virtual_environment() {
    let Some(mut python) = python_with("pip, venv") else { return };
    let wheels = repository().join("target/test-tools/packages/wheels");
    if !wheels.exists() {
        return cannot_run("it needs the wheels that tests/tools/packages downloads");
    }
    let offline = [("PIP_NO_INDEX", Path::new("1")), ("PIP_FIND_LINKS", &wheels)];
    let folder = scratch();
    let (home, venv) = (folder.path(), folder.path().join("venv"));
    let mut build = Command::new(repository().join("packaging/wheel"));
    build.arg("--out").arg(home).env("PYTHON", python.get_program()).envs(offline);
    let wheel = complete(&mut build);
    let mut pip = Command::new(python.get_program());
    complete(python.args(["-m", "venv", "--without-pip"]).arg(&venv));
    pip.args(["-m", "pip", "--python"]).arg(venv.join("bin/python"));
    complete(pip.args(["install", "--no-compile", wheel.trim()]).envs(offline));
    fs::copy(repository().join("clients/python/examples/sweep.py"), home.join("sweep.py")).unwrap();

    let mut dev = outside(Command::new(binary()), home, "/usr/bin");
    dev.args("dev --dir dev --port 0 --http-port 0 --resources cpus=4,mem=8G,gpus=0".split(' '));
    let _dev = Process::spawn(&mut dev);
    wait_until("tender dev to be ready", || home.join("dev/env").exists());
    let python = |args: &[&str]| {
        let mut python = outside(Command::new(venv.join("bin/python")), home, "/usr/bin");
        Output::of(python.env("TENDER_ENV_FILE", home.join("dev/env")).arg("-I").args(args))
            .success()
    };
    assert_main_job_ran(&python(&["-c", MAIN_JOB_IN_PYTHON]));
    let stdout = python(&["sweep.py", "3", "true"]);
    (0..3).for_each(|seed| assert_contains(&stdout, &format!("seed-{seed} finished")));
    python(&["-c", "import tender; open(tender.__path__[0] + '/py.typed')"]);
}

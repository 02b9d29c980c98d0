//! The launcher process itself: its start-up and its exit.

mod allocation;
mod child;
mod container;
mod handshake;
mod hosts;
mod launches;
mod namespace;
mod neighbours;
mod peer;
mod plan;
mod program;
mod provisions;
mod relay;
mod script;
mod server;
mod setup;
mod sibling;
mod slots;
mod soft_limits;
mod stdio;
mod step;
mod sys;
mod template;
mod tmpdir;

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::ExitCode;

use nix::sys::stat::{Mode, umask};
use tender_host::HostError;
use tender_host::cgroup::Root;
use tender_host::error::{During, if_present};

use self::launches::Launches;
use self::plan::Inheritance;
use self::server::{Owner, Server};
use super::wire::{self, Startup};
use super::{Config, files};

/// The whole launcher process. Call it before any thread exists, with no descriptor open that
/// matters: it closes all but the standard three, and takes its settings from stdin.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("launcher: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), HostError> {
    sys::close_all_but(Vec::new()).during("close inherited descriptors")?;
    let action = "read the launcher's settings from the agent that starts it";
    let mut spawner = File::from(io::stdin().as_fd().try_clone_to_owned().during(action)?);
    let config = wire::read(&mut spawner).during(action)?;
    let config: Config = config.ok_or_else(|| HostError::new(action, "there were none"))?;

    let mut answer = |startup: &Startup| {
        let action = "answer the agent that started the launcher";
        spawner.write_all(&wire::encode(startup).during(action)?).during(action)
    };
    match start(config) {
        Ok((_lock, mut server)) => {
            // Even if the agent has died meanwhile, there may be tasks to watch and cgroups to remove.
            if let Err(error) = answer(&Startup::Listening) {
                server.warn(error);
            }
            server.serve()
        }
        Err(refusal) => answer(&refusal),
    }
}

fn start(config: Config) -> Result<(File, Server), Startup> {
    detach()?;
    let signals = server::take_signals()?;
    let lock = lock(&config.dir)?.ok_or(Startup::AlreadyRunning)?;
    files::ensure_searchable(&config.tasks_dir)?;
    let inheritance = Inheritance::capture()?;
    let owner = config.exit_with_pid.map(Owner::new).transpose()?;
    let listener = listen(&config.dir)?;
    let isolated = Root::isolate(&config.dir, config.device_control, config.allow_unisolated);
    let (isolation, root) = isolated.map_err(Startup::cannot_isolate)?;
    let socket = config.dir.join(wire::SOCKET_NAME);
    let launches = Launches::adopting(config, root, inheritance)?;
    Ok((lock, Server::new(listener, socket, signals, owner, isolation, launches)))
}

fn detach() -> Result<(), HostError> {
    let action = "set up the launcher process";
    let threads = fs::read_dir("/proc/self/task").during_at(action, "/proc/self/task")?.count();
    if threads != 1 {
        return Err(HostError::new(action, format!("it has {threads} threads, so it cannot fork")));
    }
    // A Ctrl-C or a kill of the agent's process group must not reach us.
    nix::unistd::setsid().during(action)?;
    // Orphans come to us, so no zombie depends on a container having a real init.
    nix::sys::prctl::set_child_subreaper(true).during(action)?;
    umask(Mode::from_bits_truncate(0o022));
    std::env::set_current_dir("/").during(action)
}

/// `None` means that another launcher has this folder.
fn lock(dir: &Path) -> Result<Option<File>, HostError> {
    let (action, path) = ("lock the launcher's folder", dir.join("launcher.lock"));
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
    let file = file.during_at(action, &path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(HostError::os(action, error).at(path)),
    }
}

fn listen(dir: &Path) -> Result<UnixListener, HostError> {
    let (action, path) = ("listen on the launcher's socket", dir.join(wire::SOCKET_NAME));
    if_present(fs::remove_file(&path).during_at(action, &path))?;
    // Connecting needs write permission, which our umask already keeps from everyone else.
    let listener = wire::with_socket_path(action, dir, wire::SOCKET_NAME, UnixListener::bind)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600)).during_at(action, &path)?;
    listener.set_nonblocking(true).during_at(action, &path)?;
    Ok(listener)
}

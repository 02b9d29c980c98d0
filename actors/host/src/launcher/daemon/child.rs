//! Creates a process of a task, and is everything that it does between fork and exec.

use std::fs::{self, File, OpenOptions};
use std::os::fd::AsFd;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::SigSet;
use nix::unistd::{self, AccessFlags, Gid, Uid};

use super::handshake::{self, Handshake};
use super::plan::{Inheritance, OOM_SCORE, OPEN_OUTPUT, Plan};
use super::stdio::ProcessEnds;
use super::sys::{self, Fork};
use crate::StepError;
use crate::cgroup::TaskCgroup;
use crate::error::During;
use crate::launcher::Outcome;
use crate::machine::Account;
use crate::rights::as_user;
use crate::steps::Stopwatch;

const PIPE_FD: i32 = 3;

pub(super) struct Child<'a> {
    pub plan: &'a Plan,
    pub stdio: &'a ProcessEnds,
    pub cgroup: Option<&'a TaskCgroup>,
    pub inheritance: &'a Inheritance,
}

impl Child<'_> {
    /// Returns at once. Whatever might hang, such as entering a folder on NFS, happens in the child.
    pub fn spawn(&self) -> Result<(u32, Handshake), StepError> {
        let step = "create the task's process in its cgroup";
        let watch = Stopwatch::start(self.plan.timed);
        let unified = self.cgroup.and_then(TaskCgroup::unified);
        let unified = unified.map(|dir| File::open(dir).during_at(step, dir)).transpose()?;
        let (handshake, pipe) = Handshake::new()?;
        match sys::fork_into(unified.as_ref().map(File::as_fd)).during(step)? {
            Fork::Parent { child } => Ok((child, handshake)),
            Fork::Child { in_cgroup } => self.become_task(in_cgroup, pipe.into(), watch),
        }
    }

    fn become_task(&self, in_unified: bool, mut pipe: File, mut watch: Stopwatch) -> ! {
        let birth = if self.cgroup.is_some() { "cgroup.join" } else { "process.create" };
        let prepared = watch.lap(birth, self.join_cgroups(in_unified)).and_then(|()| {
            let settled = self
                .replace_descriptors(&mut pipe)
                .and_then(|()| self.shed_the_launcher())
                .and_then(|()| self.settle_in());
            watch.lap("process.prepare", settled)
        });
        let step = "report to the launcher";
        let prepared = prepared
            .and(handshake::announce_steps(&pipe, &watch.steps).during(step))
            .and_then(|()| handshake::announce_exec(&pipe).during(step));
        let failure = match prepared {
            Ok(()) => self.exec(),
            Err(error) => Outcome::SetupFailed(error),
        };
        // If the launcher cannot be told why, the code at least says that the command never ran.
        sys::exit_now(if handshake::announce_failure(&pipe, &failure).is_ok() { 127 } else { 126 })
    }

    fn join_cgroups(&self, in_unified: bool) -> Result<(), StepError> {
        let Some(cgroup) = self.cgroup else {
            // Its orphans then stay beneath it, where they cannot be taken for an ended task's.
            return prctl::set_child_subreaper(true).during("keep the task's processes together");
        };
        let unified = cgroup.unified().filter(|_| !in_unified).map(|dir| dir.join("cgroup.procs"));
        for door in cgroup.v1_doors().into_iter().chain(unified) {
            fs::write(&door, "0").during_at("join the task's cgroup", &door)?;
        }
        Ok(())
    }

    /// Closing now, not at exec, keeps a child that hangs from holding the launcher's lock and sockets.
    fn replace_descriptors(&self, pipe: &mut File) -> Result<(), StepError> {
        let step = "set up the task's stdin, stdout and stderr";
        unistd::dup2_stdin(&self.stdio.stdin).during(step)?;
        unistd::dup2_stdout(&self.stdio.stdout).during(step)?;
        unistd::dup2_stderr(&self.stdio.stderr).during(step)?;
        // The pipe's other end got a lower number, so this one is not there already.
        *pipe = sys::duplicate_to(pipe.as_fd(), PIPE_FD).during(step)?.into();
        sys::close_all_but(vec![PIPE_FD]).during("close the launcher's descriptors")
    }

    fn shed_the_launcher(&self) -> Result<(), StepError> {
        unistd::setsid().during("start the task's session")?;
        if self.stdio.is_terminal {
            sys::take_terminal().during("make stdin the task's terminal")?;
        }
        nix::sys::stat::umask(self.plan.umask);
        self.plan.locked_memory.apply()?;
        sys::default_signal_actions().during("reset the task's signals")?;
        SigSet::empty().thread_set_mask().during("reset the task's signals")?;
        let (soft, hard) = self.inheritance.open_files;
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard).during("restore the limit on open files")?;
        if self.inheritance.oom_shielded {
            fs::write(OOM_SCORE, "0").during_at("expose the task to the OOM killer", OOM_SCORE)?;
        }
        Ok(())
    }

    fn settle_in(&self) -> Result<(), StepError> {
        let Some(container) = &self.plan.container else {
            return self
                .drop_privileges()
                .and_then(|()| self.enter_folders())
                .and_then(|()| self.open_output());
        };
        // The output file is the host's, and only root can enter a container.
        let user = self.plan.user.as_ref();
        as_user(user, || self.open_output()).during("switch to the task's user")??;
        container.enter(user, self.stdio.is_terminal)?;
        self.drop_privileges().and_then(|()| self.enter_folders())
    }

    fn drop_privileges(&self) -> Result<(), StepError> {
        if let Some(user) = &self.plan.user {
            let refusal = |errno| StepError::os("switch to the task's user", errno);
            switch_to(user)
                .map_err(|errno| refusal(errno).with_value(format!("{:.80}", user.name)))?;
        }
        sys::clear_ambient_capabilities().during("drop the launcher's capabilities")?;
        if !self.plan.allow_new_privileges {
            prctl::set_no_new_privs().during("forbid the task new privileges")?;
        }
        Ok(())
    }

    /// After the switch of user, so that permissions are the user's, even on root-squashed NFS.
    fn enter_folders(&self) -> Result<(), StepError> {
        let Plan { sandbox, workdir, .. } = self.plan;
        unistd::access(sandbox, AccessFlags::X_OK).map_err(|errno| unreachable(sandbox, errno))?;
        unistd::chdir(workdir).during_at("enter the working folder", workdir)
    }

    /// As the user too. Both streams share one description, so their order is kept.
    fn open_output(&self) -> Result<(), StepError> {
        let Some(path) = &self.plan.output else { return Ok(()) };
        let file = OpenOptions::new().append(true).create(true).open(path);
        let file = file.during_at(OPEN_OUTPUT, path)?;
        // This is all that those who ask for the captured output will see.
        let note = format!("tender: the output is in {path:?}\n");
        unistd::write(std::io::stderr(), note.as_bytes()).during("say where the output is")?;
        unistd::dup2_stdout(&file).and(unistd::dup2_stderr(&file)).during_at(OPEN_OUTPUT, path)
    }

    /// Searches as a shell does: a refusal does not end the search, but beats "not found".
    fn exec(&self) -> Outcome {
        let Plan { program, candidates, argv, env, .. } = self.plan;
        let mut failure = Outcome::ExecFailed { errno: libc::ENOENT, path: program.clone() };
        for candidate in candidates {
            let Err(errno) = unistd::execve(candidate, argv, env);
            if matches!(errno, Errno::ENOENT | Errno::ENOTDIR) {
                continue;
            }
            let path = format!("{:.4096}", candidate.to_string_lossy());
            // A folder on PATH that the user cannot search also gives EACCES.
            if errno == Errno::EACCES && candidates.len() > 1 && !Path::new(&path).exists() {
                continue;
            }
            failure = Outcome::ExecFailed { errno: errno as i32, path: path.into() };
            if errno != Errno::EACCES {
                break;
            }
        }
        failure
    }
}

/// The uid goes last, because changing it gives up the right to change the others.
pub(super) fn switch_to(user: &Account) -> Result<(), Errno> {
    unistd::setgroups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    unistd::setgid(Gid::from_raw(user.gid))?;
    unistd::setuid(Uid::from_raw(user.uid))
}

fn unreachable(sandbox: &Path, errno: Errno) -> StepError {
    let mut error = StepError::os("reach the sandbox as the task's user", errno).at(sandbox);
    let closed = |dir: &&Path| unistd::access(*dir, AccessFlags::X_OK) == Err(Errno::EACCES);
    if let Some(dir) = sandbox.ancestors().take_while(closed).last() {
        error.cause = format!(
            "the user may not pass through {}; `chmod o+x` it, or keep tasks in another folder",
            dir.display()
        );
    }
    error
}

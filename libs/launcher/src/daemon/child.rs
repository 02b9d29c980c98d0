//! Creates the process of a step, and is everything that it does between fork and exec.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::SigSet;
use nix::unistd::{self, AccessFlags, Gid, Uid};
use tender_host::cgroup::{StepCgroup, TaskCgroup};
use tender_host::error::{Concern, During};
use tender_host::machine::Account;
use tender_host::rights::as_user;
use tender_host::timings::Stopwatch;
use tender_host::{HostError, open_for_output};

use super::handshake::{self, Handshake};
use super::namespace::{self, NamespaceKeeper};
use super::plan::{Inheritance, OPEN_OUTPUT, Plan};
use super::program::Head;
use super::stdio::ProcessEnds;
use super::sys::{self, Fork};
use super::template::Template;
use super::{sibling, soft_limits};
use crate::{Flaw, Outcome};

const OOM_SCORE: &str = "/proc/self/oom_score_adj";
const CREATE: &str = "create the task's process in its cgroup";

pub(super) struct Child<'a> {
    pub plan: &'a Plan,
    pub cgroup: Option<&'a TaskCgroup>,
    pub step_cgroup: Option<&'a StepCgroup>,
    /// `None` if it stays in the host's mount namespace.
    pub keeper: Option<&'a NamespaceKeeper>,
    pub template: Option<&'a Template>,
    pub inheritance: &'a Inheritance,
}

impl Child<'_> {
    /// Returns its pid. These two are the only places that create a process for a task.
    pub fn spawn(&self, stdio: &ProcessEnds) -> Result<(u32, Handshake), HostError> {
        let (watch, unified) = (Stopwatch::start(self.plan.timed), self.open_unified()?);
        let (handshake, pipe) = Handshake::new()?;
        match sys::fork_into(unified.as_ref().map(File::as_fd)).during(CREATE)? {
            Fork::Parent { child } => Ok((child, handshake)),
            Fork::Child { in_cgroup } => self.become_step(in_cgroup, stdio, &pipe.into(), watch),
        }
    }

    /// From a relay, with the pipe of a handshake that the launcher made. It blocks until exec.
    pub fn spawn_for_launcher(&self, stdio: &ProcessEnds, pipe: &File) -> Result<u32, HostError> {
        let (watch, unified) = (Stopwatch::start(self.plan.timed), self.open_unified()?);
        let body = |in_cgroup| {
            if handshake::announce_birth(pipe).is_ok() {
                self.become_step(in_cgroup, stdio, pipe, watch.clone())
            }
        };
        sibling::start(unified.as_ref().map(File::as_fd), &body).during(CREATE)
    }

    fn open_unified(&self) -> Result<Option<File>, HostError> {
        self.unified().map(|dir| File::open(dir).during_at(CREATE, dir)).transpose()
    }

    fn unified(&self) -> Option<&Path> {
        let own = self.step_cgroup.and_then(StepCgroup::unified);
        own.or(self.cgroup.and_then(TaskCgroup::unified))
    }

    fn become_step(
        &self,
        in_unified: bool,
        stdio: &ProcessEnds,
        pipe: &File,
        mut watch: Stopwatch,
    ) -> ! {
        let birth = if self.cgroup.is_some() { "cgroup.join" } else { "process.create" };
        let prepared = watch.lap(birth, self.join_cgroups(in_unified)).and_then(|()| {
            let settled = self
                .replace_descriptors(stdio, pipe)
                .and_then(|()| self.shed_the_launcher(stdio))
                .and_then(|()| self.settle_in(stdio));
            watch.lap("process.prepare", settled)
        });
        let action = "report to the launcher";
        let prepared = prepared
            .and_then(|plan| {
                handshake::announce_timings(pipe, &watch.timings).during(action).and(Ok(plan))
            })
            .and_then(|plan| handshake::announce_exec(pipe).during(action).and(Ok(plan)));
        let failure = match prepared {
            Ok(plan) => exec(plan),
            Err(error) => Outcome::SetupFailed(error),
        };
        // If the launcher cannot be told why, the code at least says that the command never ran.
        sibling::exit(if handshake::announce_failure(pipe, &failure).is_ok() { 127 } else { 126 })
    }

    fn join_cgroups(&self, in_unified: bool) -> Result<(), HostError> {
        let Some(cgroup) = self.cgroup else {
            // Its orphans then stay beneath it, where they cannot be taken for an ended task's.
            return prctl::set_child_subreaper(true).during("keep the task's processes together");
        };
        let unified = self.unified().filter(|_| !in_unified).map(|dir| dir.join("cgroup.procs"));
        let own = self.step_cgroup.and_then(StepCgroup::v1_door);
        for door in cgroup.v1_doors().into_iter().chain(own).chain(unified) {
            fs::write(&door, "0").during_at("join the task's cgroup", &door)?;
        }
        Ok(())
    }

    /// Closing now, not at exec, keeps a child that hangs from holding the launcher's lock and sockets.
    fn replace_descriptors(&self, stdio: &ProcessEnds, pipe: &File) -> Result<(), HostError> {
        let action = Concern::Agent.action("set up the task's stdin, stdout and stderr");
        unistd::dup2_stdin(&stdio.stdin).during(action)?;
        unistd::dup2_stdout(&stdio.stdout).during(action)?;
        unistd::dup2_stderr(&stdio.stderr).during(action)?;
        let kept = self
            .keeper
            .into_iter()
            .flat_map(NamespaceKeeper::descriptors)
            .chain([pipe.as_raw_fd()]);
        let kept = kept.chain(self.template.map(Template::descriptor));
        let kept = kept.chain(stdio.output_slot.as_ref().map(AsRawFd::as_raw_fd));
        if let Some((socket, place)) = &stdio.channel {
            sys::copy_over(socket.as_fd(), *place).during(action)?;
        }
        let kept = kept.chain(stdio.channel.as_ref().map(|(_, place)| *place));
        sys::close_all_but(kept.collect()).during("close the launcher's descriptors")
    }

    fn shed_the_launcher(&self, stdio: &ProcessEnds) -> Result<(), HostError> {
        unistd::setsid().during("start the task's session")?;
        if stdio.is_terminal {
            sys::take_terminal().during(Concern::Agent.action("make stdin the task's terminal"))?;
        }
        nix::sys::stat::umask(self.plan.umask);
        self.plan.locked_memory.apply()?;
        // The launcher gave every signal its default action, and only blocks some.
        SigSet::empty().thread_set_mask().during("reset the task's signals")?;
        let (soft, hard) = self.inheritance.open_files;
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard).during("restore the limit on open files")?;
        soft_limits::apply(self.plan.soft_limits)?;
        // Tender's own processes are shielded, which would void the task's memory limit.
        let action = "expose the task to the OOM killer";
        if fs::read(OOM_SCORE).during_at(action, OOM_SCORE)?.starts_with(b"-") {
            fs::write(OOM_SCORE, "0").during_at(action, OOM_SCORE)?;
        }
        Ok(())
    }

    /// Returns the plan to execute, which is another if the script's file has gone.
    fn settle_in(&self, stdio: &ProcessEnds) -> Result<&Plan, HostError> {
        let Plan { user, container, output, .. } = self.plan;
        // The output file is the host's, so it is opened first if the namespace would hide it.
        let is_hidden = container.is_some() || output.as_deref().is_some_and(namespace::is_in_shm);
        if is_hidden {
            as_user(user.as_ref(), || self.open_output(stdio))
                .during(Concern::Account.action("switch to the task's user"))??;
        }
        match self.keeper {
            Some(keeper) => keeper.enter(self.plan, stdio.is_terminal, self.template)?,
            None if container.is_some() => {
                return Err(HostError::new(
                    Concern::Container.action("create the container"),
                    "tasks are not isolated here",
                ));
            }
            None => {}
        }
        let plan = match &self.plan.script {
            Some(script) if !script.put_in_place(self.plan, self.keeper.is_some())? => {
                &script.with_the_copy
            }
            _ => self.plan,
        };
        self.drop_privileges()?;
        self.enter_folders()?;
        if !is_hidden {
            self.open_output(stdio)?;
        }
        Ok(plan)
    }

    fn drop_privileges(&self) -> Result<(), HostError> {
        if let Some(user) = &self.plan.user {
            let refusal =
                |errno| HostError::os(Concern::Account.action("switch to the task's user"), errno);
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
    fn enter_folders(&self) -> Result<(), HostError> {
        let Plan { sandbox, workdir, .. } = self.plan;
        unistd::access(sandbox, AccessFlags::X_OK).map_err(|errno| unreachable(sandbox, errno))?;
        unistd::chdir(workdir)
            .during_at(Concern::Workdir.action("enter the working folder"), workdir)
    }

    /// As the user too. Both streams share one description, so their order is kept.
    fn open_output(&self, stdio: &ProcessEnds) -> Result<(), HostError> {
        for (path, replace) in
            self.plan.own_files.iter().zip([unistd::dup2_stdout, unistd::dup2_stderr])
        {
            let Some(path) = path else { continue };
            let file = open_for_output(path, self.plan.truncates).during_at(OPEN_OUTPUT, path)?;
            replace(file).during_at(OPEN_OUTPUT, path)?;
        }
        let Some(path) = &self.plan.output else { return Ok(()) };
        let file = open_for_output(path, false).during_at(OPEN_OUTPUT, path)?;
        // This is all that those who ask for the captured output will see.
        let note = format!("tender: the output is in {path:?}\n");
        unistd::write(std::io::stderr(), note.as_bytes())
            .during(Concern::Agent.action("say where the output is"))?;
        let is_plain = file.metadata().during_at(OPEN_OUTPUT, path)?.is_file();
        let joined = match stdio.output_slot.as_ref().filter(|_| is_plain) {
            // The relay writes it, since `echo >/dev/stderr` would open it again and empty it.
            Some(slot) => sys::send_with(slot.as_fd(), b"\n", &[file.as_raw_fd()]),
            None => unistd::dup2_stdout(&file),
        };
        joined.and_then(|()| unistd::dup2_stderr(std::io::stdout())).during_at(OPEN_OUTPUT, path)
    }
}

/// Searches as a shell does: a refusal does not end the search, but beats "not found".
fn exec(Plan { program, candidates, argv, env, .. }: &Plan) -> Outcome {
    let mut failure = None;
    for candidate in candidates {
        let path = Path::new(OsStr::from_bytes(candidate.to_bytes()));
        let head = Head::of(path);
        if head.as_ref().is_some_and(Head::is_spoilt_by_cr) {
            return exec_failed(Errno::ENOEXEC, path, Some(Flaw::CarriageReturn));
        }
        let errno = sibling::exec(candidate, argv, env);
        let is_missing = matches!(errno, Errno::ENOENT | Errno::ENOTDIR);
        // A folder on PATH that the user cannot search also gives EACCES.
        let is_out_of_reach = errno == Errno::EACCES && candidates.len() > 1 && !path.exists();
        if head.is_none() && is_missing || is_out_of_reach {
            continue;
        }
        failure = Some((errno, path, head));
        if errno != Errno::EACCES && !is_missing {
            break;
        }
    }
    match failure {
        Some((errno, path, head)) => exec_failed(errno, path, head.and_then(|it| it.flaw(errno))),
        None => exec_failed(Errno::ENOENT, program, None),
    }
}

fn exec_failed(errno: Errno, path: &Path, flaw: Option<Flaw>) -> Outcome {
    let path = format!("{:.4096}", path.to_string_lossy());
    Outcome::ExecFailed { errno: errno as i32, path: path.into(), flaw }
}

/// The uid goes last, because changing it gives up the right to change the others.
fn switch_to(user: &Account) -> Result<(), Errno> {
    unistd::setgroups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    unistd::setgid(Gid::from_raw(user.gid))?;
    unistd::setuid(Uid::from_raw(user.uid))
}

fn unreachable(sandbox: &Path, errno: Errno) -> HostError {
    let mut error =
        HostError::os(Concern::Agent.action("reach the sandbox as the task's user"), errno)
            .at(sandbox);
    let closed = |dir: &&Path| unistd::access(*dir, AccessFlags::X_OK) == Err(Errno::EACCES);
    if let Some(dir) = sandbox.ancestors().take_while(closed).last() {
        error.cause = format!(
            "the user may not pass through {}; `chmod o+x` it, or keep tasks in another folder",
            dir.display()
        );
    }
    error
}

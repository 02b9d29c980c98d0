//! What to run.

use crate::limits::BYTES_PER_TEXT;
use crate::quote;
use crate::v1::container_problem;

// A server refuses a field that it does not know, so give a new one `skip_serializing_if`.
macro_rules! process_fields {
    ($($user:tt)*) => { shared_fields! {
        [$($user)*]
        /// It goes from a job to its tasks, to their launches, and to the launcher.
        pub struct ProcessSpec (process, set_process) {
            command: Vec<String>,
            ;
            env: std::collections::BTreeMap<String, String>,
            /// An absolute path. The task's sandbox if left out.
            workdir: Option<String>,
            /// Up to 0o777; 0o022 if left out.
            umask: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            soft_limits: Option<crate::v1::SoftLimits>,
            /// A file to append stdout and stderr to, which is opened as the task's user and never capped.
            /// A task's is an absolute path. A job's may be relative to `workdir`, and in it `%j` or `%A`
            /// is the job's id, `%a` the index and `%%` a percent sign.
            output: Option<String>,
            script: Option<crate::v1::Script>,
            /// Does nothing without a time limit, the task's own or its role's.
            warning: Option<crate::v1::Warning>,
            /// Its stdin stays open for its owner to write to. Otherwise it is empty. A job may have this
            /// only if it has one task.
            stdin: bool,
            /// Its owner reads its logs with `live` as it runs. What its agent cannot store then waits
            /// for that reader, and so does the task.
            live_output: bool,
            /// It runs on a terminal of this size, which its owner can type on and resize. All that the
            /// terminal shows is captured as stdout. A job may have this only if it has one task.
            pty: Option<crate::v1::TerminalSize>,
            /// A registry reference, `docker-archive:FILE` or `oci-archive:FILE`. A task that leaves it
            /// out has that of its offer's want.
            #[serde(skip_serializing_if = "Option::is_none")]
            image: Option<String>,
            /// Replaces the image's entrypoint, and drops the image's command. Empty means none.
            #[serde(skip_serializing_if = "Option::is_none")]
            entrypoint: Option<Vec<String>>,
            /// What the container sees of the agent's files, beside `workdir` and the sandbox.
            #[serde(skip_serializing_if = "Vec::is_empty")]
            volumes: Vec<crate::v1::Volume>,
            #[serde(skip_serializing_if = "Option::is_none")]
            registry_auth: Option<crate::v1::RegistryAuth>,
        }
    } };
}

process_fields!(define);

impl ProcessSpec {
    /// What is wrong with it, be it a job's or a task's.
    pub fn problem(&self) -> Option<String> {
        // Every field is named, so that a new option does not compile until it is dealt with.
        let Self {
            command,
            env,
            workdir,
            umask,
            output,
            pty,
            image,
            entrypoint,
            volumes,
            registry_auth,
            // Any value of these will do.
            soft_limits: _,
            script: _,
            warning: _,
            stdin: _,
            live_output: _,
        } = self;
        let of_container = container_problem(
            image.as_deref(),
            entrypoint.as_deref(),
            volumes,
            registry_auth.as_ref(),
        );
        if of_container.is_some() {
            return of_container;
        }
        if image.is_none() && command.first().is_none_or(String::is_empty) {
            let example = r#"["sleep", "5"]"#;
            return Some(format!(
                "the command is empty: give a program and its arguments, as in {example}"
            ));
        }
        if let Some((name, _)) = env.iter().find(|(name, value)| !is_variable(name, value)) {
            return Some(format!(
                "the variable {} cannot be set: it needs a name with no `=`, and no NUL",
                quote(name)
            ));
        }
        let mut texts = command.iter().chain(workdir).chain(output);
        if let Some(text) = texts.find(|text| text.contains('\0')) {
            return Some(format!(
                "{} holds a NUL byte, which no program can be given",
                quote(text)
            ));
        }
        if let Some(path) = workdir.as_ref().filter(|path| !path.starts_with('/')) {
            return Some(format!("the working folder {} is not an absolute path", quote(path)));
        }
        if let Some(umask) = umask.filter(|&umask| umask > 0o777) {
            return Some(format!("the umask {umask} is over 511, which is 777 in octal"));
        }
        if output.is_some() && pty.is_some() {
            return Some(
                "output goes to a terminal (`pty`) or to a file (`output`), not both".into(),
            );
        }
        None
    }

    /// Makes it a process that only keeps its allocation, with these settings, for steps.
    pub fn make_idle(&mut self) {
        // Signals and a `pkill sleep` that are meant for the steps must not end it.
        let line = "trap '' HUP INT QUIT USR1 USR2 ALRM; \
                    while sleep 86400 || [ $? -gt 128 ]; do :; done; exit 1";
        self.command = ["/bin/sh", "-c", line].map(String::from).into();
        self.entrypoint = self.image.as_ref().map(|_| Vec::new());
        (self.script, self.output, self.pty) = (None, None, None);
        (self.stdin, self.live_output) = (false, false);
        self.warning.take_if(|warning| warning.to == Some(crate::v1::Recipients::Command));
    }

    /// How many texts its lists hold. In memory each takes [`BYTES_PER_TEXT`] more than its letters.
    pub fn text_count(&self) -> usize {
        self.texts().count()
    }

    /// About the memory that its lists and texts take.
    pub fn bulk(&self) -> usize {
        let script = self.script.as_ref().map_or(0, |script| script.text.len());
        script + self.texts().map(|text| text.len() + BYTES_PER_TEXT).sum::<usize>()
    }

    fn texts(&self) -> impl Iterator<Item = &String> {
        let variables = self.env.iter().flat_map(|(name, value)| [name, value]);
        let mounts = self.volumes.iter().flat_map(|it| it.target.iter().chain([&it.source]));
        let words = self.command.iter().chain(self.entrypoint.iter().flatten());
        words.chain(variables).chain(mounts).chain(&self.workdir).chain(&self.output)
    }
}

fn is_variable(name: &str, value: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
}

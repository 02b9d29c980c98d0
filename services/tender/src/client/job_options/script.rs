//! Sends a job's script along with it, so that an edit while it waits changes nothing.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use bus_schema::v1::{JobSpec, Script};

use crate::client::terminal::say;

/// With an environment beside it, this fits a job.
const MAX_BYTES: u64 = 128 << 10;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ksh", "zsh"];
const PYTHONS: [&str; 4] = ["python", "torchrun", "accelerate", "deepspeed"];
const OTHER_INTERPRETERS: [&str; 5] = ["perl", "ruby", "julia", "node", "Rscript"];
/// A command follows among their arguments.
const WRAPPERS: [&str; 12] = [
    "env", "exec", "nice", "nohup", "time", "timeout", "uv", "conda", "pixi", "poetry", "mpirun",
    "mpiexec",
];
/// What is installed there belongs to each machine.
const SYSTEM_FOLDERS: [&str; 2] = ["/usr", "/opt"];

pub async fn of(spec: &JobSpec) -> Result<Option<Script>> {
    let Some(folder) = &spec.workdir else { return Ok(None) };
    let is_file = |word: &str| Path::new(folder).join(word).is_file();
    let Some((word, is_interpreted)) = find(&spec.command, &is_file) else { return Ok(None) };
    let (word, path) = (&word, Path::new(folder).join(&word));
    let real = path.canonicalize().with_context(|| format!("cannot find the script {word}"))?;
    let is_installed = SYSTEM_FOLDERS.iter().any(|it| real.starts_with(it));
    // In an image, an absolute path names a file of the image.
    let is_in_image = spec.image.is_some() && word.starts_with('/');
    if is_in_image || (is_installed && (folder == "/" || !real.starts_with(folder))) {
        return Ok(None);
    }
    let script = match read(&path, word) {
        // A program may be executable and not readable, or readable only to the job's account.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
        other => other.with_context(|| format!("cannot read the script {word}"))?,
    };
    if !is_interpreted && !script.text.starts_with(b"#!") {
        return Ok(None);
    }
    if script.text.len() as u64 > MAX_BYTES {
        let most = MAX_BYTES >> 10;
        say(format!("{word} has over {most} KiB, so it is not sent with the job: do not edit it"))
            .await;
        return Ok(None);
    }
    Ok(Some(script))
}

/// The word that names the file which the command runs, and whether an interpreter is given that file.
fn find(command: &[String], is_file: &impl Fn(&str) -> bool) -> Option<(String, bool)> {
    let (program, args) = command.split_first()?;
    let name = name_of(program);
    // After one of these options, the words are code and data.
    let code_options: &[char] = match name {
        _ if WRAPPERS.contains(&name) => {
            let command = wrapped(args, is_file)?;
            let is_python = command[0].ends_with(".py") && is_file(&command[0]);
            return if is_python {
                Some((command[0].clone(), true))
            } else {
                find(command, is_file)
            };
        }
        "node" => &['e', 'p', '-'],
        _ if OTHER_INTERPRETERS.contains(&name) => &['e', 'E', '-'],
        _ if SHELLS.contains(&name) => &['c', 's', '-'],
        _ if PYTHONS.contains(&name) => &['c', 'm', '-'],
        _ => return (program.contains('/') && is_file(program)).then(|| (program.clone(), false)),
    };
    let is_code_option = |word: &str| match word.strip_prefix("--") {
        Some(long) => ["module", "eval"].contains(&long),
        None => word.starts_with('-') && word.ends_with(code_options),
    };
    // The launchers of Python scripts may be given a file of settings first.
    let is_launcher = PYTHONS[1..].contains(&name);
    let is_script = |word: &str| is_file(word) && (!is_launcher || word.ends_with(".py"));
    let at = args.iter().position(|word| is_code_option(word) || is_script(word))?;
    match args.get(at + 1) {
        _ if is_script(&args[at]) => Some((args[at].clone(), true)),
        Some(line) if SHELLS.contains(&name) && args[at].ends_with('c') => {
            let words = plain_command(line)?;
            find(&words[words.iter().position(|word| !word.contains('='))?..], is_file)
        }
        _ => None,
    }
}

/// The words of a line of shell, if that is one command.
fn plain_command(line: &str) -> Option<Vec<String>> {
    let redirected = line.trim().replace(">&", ">").replace("&>", ">");
    let words = shlex::split(line).filter(|_| !redirected.contains([';', '&', '|', '\n']))?;
    let expand = |word: String| {
        let rest = ["~/", "$HOME/", "${HOME}/"].iter().find_map(|home| word.strip_prefix(home));
        let home = std::env::var("HOME").ok();
        home.zip(rest).map(|(home, rest)| format!("{home}/{rest}")).unwrap_or(word)
    };
    Some(words.into_iter().map(expand).collect())
}

/// What follows a wrapper's own options, their values and its settings.
fn wrapped<'a>(args: &'a [String], is_file: &impl Fn(&str) -> bool) -> Option<&'a [String]> {
    let is_own = |at: usize| {
        let (word, before) = (&args[at], args[..at].last());
        let is_value = before.is_some_and(|it| it.starts_with('-') && !it.contains('='));
        let is_runnable = word.starts_with("./") || word.ends_with(".py");
        let is_command = is_interpreter(word) || (is_runnable && is_file(word));
        let is_setting = word.starts_with(|c: char| c == '-' || c.is_ascii_digit());
        !is_command && (is_value || is_setting || word.contains('=') || word == "run")
    };
    (0..args.len()).find(|&at| !is_own(at)).map(|at| &args[at..])
}

/// With no folder and no version.
fn name_of(program: &str) -> &str {
    let name = program.rsplit('/').next().unwrap_or_default();
    name.trim_end_matches(|c| matches!(c, '0'..='9' | '.'))
}

fn is_interpreter(word: &str) -> bool {
    SHELLS.iter().chain(&PYTHONS).chain(&OTHER_INTERPRETERS).any(|name| *name == name_of(word))
}

fn read(path: &Path, word: &str) -> io::Result<Script> {
    let (file, mut text) = (File::open(path)?, Vec::new());
    let mode = file.metadata()?.permissions().mode() & 0o777;
    file.take(MAX_BYTES + 1).read_to_end(&mut text)?;
    Ok(Script::new(word.into(), text, mode))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_is_the_file_that_runs_and_never_a_file_of_data() {
        for (line, script) in [
            ("./job.sh out.csv", Some("./job.sh")),
            ("bash -e job.sh out.csv", Some("job.sh")),
            ("/usr/bin/python3.11 -u /opt/tool.py out.csv", Some("/opt/tool.py")),
            ("accelerate launch --config_file a.yaml train.py", Some("train.py")),
            ("uv run train.py out.csv", Some("train.py")),
            ("env A=b timeout 5 python train.py", Some("train.py")),
            ("sh -ec 'A=b ./job.sh > out.csv 2>&1'", Some("./job.sh")),
            ("sh -c './job.sh; sed -i s/a/b/ ./job.sh'", None),
            ("python -m tool out.csv", None),
            ("perl -pi -e s/a/b/ out.csv", None),
            ("timeout 1h conda run -n lab ./job.sh", Some("./job.sh")),
            ("julia -p 4 train.jl", Some("train.jl")),
            ("nice cp train.py backup.py", None),
            ("uv run black train.py", None),
            ("bash -s out.csv", None),
            ("python - out.csv", None),
            ("chmod +x ./job.sh", None),
        ] {
            let is_file = |word: &str| word.contains('.') && !word.contains(' ');
            let found = find(&shlex::split(line).unwrap(), &is_file);
            assert_eq!(found.map(|(word, _)| word).as_deref(), script, "{line}");
        }
    }
}

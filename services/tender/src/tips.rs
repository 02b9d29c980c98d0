//! Names Tender's option when a job is given one of Slurm's.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};

const FROM_SLURM: [(&[&str], &str); 12] = [
    (&["--gres", "-G", "--gpus-per-task", "--gpus-per-node"], "--gpus N, and --gpu-model MODEL"),
    (&["-c", "--cpus-per-task"], "--cpus N"),
    (&["--mem-per-cpu", "--mem-per-gpu"], "--mem SIZE, which is for a whole task"),
    (&["-t"], "--time DURATION"),
    (&["-J", "--job-name"], "--name NAME"),
    (&["-a"], "--array INDEXES"),
    (&["-o"], "--output FILE"),
    (&["-N", "--nodes", "-n", "--ntasks"], "--gang N, for tasks that start together"),
    (&["-d", "--dependency"], "--after JOB"),
    (&["-D", "--chdir"], "--workdir DIR"),
    (&["-p", "--partition", "-C"], "--constraint KEY==VALUE"),
    (&["-A", "--account"], "--role ROLE"),
];

pub fn improve(mut error: clap::Error, arguments: &[OsString]) -> clap::Error {
    let is_job = arguments.get(1).is_some_and(|verb| verb == "run" || verb == "submit");
    if is_job
        && error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(written)) = error.get(ContextKind::InvalidArg)
        && let Some((_, ours)) = FROM_SLURM.iter().find(|it| it.0.contains(&written.as_str()))
    {
        let tips = [
            format!("for Slurm's {written}, Tender has {ours}").into(),
            "the program and its own options go after `--`".into(),
        ];
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips.into()));
    }
    error
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn refusal(line: &str) -> String {
        let arguments: Vec<OsString> = line.split(' ').map(Into::into).collect();
        improve(crate::Command::try_parse_from(&arguments).err().unwrap(), &arguments).to_string()
    }

    #[test]
    fn slurms_options_get_a_tip_that_names_ours() {
        for (line, tip) in [
            ("tender run --gres=gpu:2 -- true", "Tender has --gpus N"),
            ("tender submit --gres gpu:2 -- true", "Tender has --gpus N"),
            ("tender run -c 4 -- true", "Tender has --cpus N"),
            ("tender run -c4 -- true", "Tender has --cpus N"),
        ] {
            let said = refusal(line);
            assert!(said.contains(tip) && !said.contains("similar"), "{said}");
        }
        assert!(!refusal("tender agent -c 4").contains("Slurm"));
    }
}

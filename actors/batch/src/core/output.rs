//! The names of the files that a job's tasks write to.

use std::path::Path;

use bus_schema::quote;
use bus_schema::v1::{JobId, JobSpec};

/// With the job's id and index filled in, a longer name could pass Linux's limit.
const MAX_PATTERN_BYTES: usize = 4000;

fn expand(spec: &JobSpec, pattern: &str, job: JobId, index: u32) -> Result<String, String> {
    let (mut name, mut letters) = (String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        match (letter == '%').then(|| letters.next()) {
            None => name.push(letter),
            Some(Some('%')) => name.push('%'),
            Some(Some('j' | 'A')) => name += &job.to_string(),
            Some(Some('x')) => {
                name += &spec.name.as_deref().unwrap_or("").replace(['/', '\0'], "_")
            }
            Some(Some('a')) => name += &index.to_string(),
            Some(other) => return Err(std::iter::once('%').chain(other).collect()),
        }
    }
    Ok(name)
}

/// For a job that has been admitted.
pub fn path(spec: &JobSpec, job: JobId, index: u32) -> Option<String> {
    let name = expand(spec, spec.output.as_ref()?, job, index).ok()?;
    Some(Path::new(spec.workdir.as_deref().unwrap_or("/")).join(name).to_string_lossy().into())
}

/// The most that [`path`] adds to a task beyond what its job holds.
pub fn extra_bytes(spec: &JobSpec) -> usize {
    super::spec::json_bytes(&path(spec, JobId(u64::MAX), u32::MAX))
}

/// The most that a gang's member adds to its accept, where the folder that all share is left out.
pub fn own_bytes(spec: &JobSpec) -> usize {
    let [first, last] =
        [0, 9999].map(|index| path(spec, JobId(u64::MAX), index).unwrap_or_default());
    let folder = Path::new(&first).parent().unwrap_or(Path::new(""));
    Path::new(&last).strip_prefix(folder).map_or(last.len(), |name| name.as_os_str().len())
}

pub fn mistake_in(spec: &JobSpec) -> Option<String> {
    let pattern = spec.output.as_ref()?;
    let name = |index| expand(spec, pattern, JobId(1), index);
    let why = if pattern.is_empty() || pattern.len() > MAX_PATTERN_BYTES || pattern.contains('\0') {
        format!("is no file's name, which has 1 to {MAX_PATTERN_BYTES} bytes and no NUL")
    } else if let Err(unknown) = name(0) {
        format!(
            "holds {}: write %j for the job's id, %x for its name, %a for the index or %% for %",
            quote(&unknown)
        )
    } else if spec.workdir.is_none() && !Path::new(pattern).is_absolute() {
        "is relative, and the job has no working folder".into()
    } else if super::spec::has_several_tasks(spec) && name(0) == name(1) && pattern != "/dev/null" {
        "would be shared by all of the job's tasks: put %a in it for the index, as in out-%j-%a.log"
            .into()
    } else {
        return None;
    };
    Some(format!("the output file {} {why}", quote(pattern)))
}

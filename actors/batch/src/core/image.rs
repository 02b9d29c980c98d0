//! Keeps all tasks of a job on one image, though its tag may move.

use bus_schema::internal::JobImage;
use bus_schema::v1::{Code, Problem, Reply};

use super::job::Job;
use super::{Answer, Change, Core, Effect};

/// That of a SHA-512 digest with its prefix.
const MAX_DIGEST_BYTES: usize = 135;

impl Job {
    /// The image that its tasks are launched with.
    pub fn image(&self) -> Option<String> {
        let named = self.submission.spec.image.as_ref()?;
        Some(self.image_digest.as_ref().map_or(named.clone(), |digest| format!("{named}@{digest}")))
    }
}

impl<C> Core<C> {
    pub(super) fn on_image_proposed(&mut self, reply: C, proposal: JobImage) {
        let agreed = self.agree(proposal).map(|it| Reply::new(Answer::Image(it), Vec::new()));
        self.effects.push(Effect::Answer(reply, agreed));
    }

    fn agree(&mut self, JobImage { job, digest }: JobImage) -> Result<JobImage, Problem> {
        let is_plain = digest.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b':');
        if !is_plain || !digest.starts_with("sha") || digest.len() > MAX_DIGEST_BYTES {
            return Err(Problem::new(Code::BadRequest, "that is not an image's digest"));
        }
        // A task that its job no longer counts on has nobody to agree with.
        let running = self.queue.get(&job).filter(|job| !job.live.is_empty());
        match running.map(|job| job.image_digest.clone()) {
            Some(Some(digest)) => return Ok(JobImage { job, digest }),
            Some(None) => self.record(job, Change::ImagePinned { digest: digest.clone() }),
            None => {}
        }
        Ok(JobImage { job, digest })
    }
}

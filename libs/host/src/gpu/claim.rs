//! Keeps two agents on one machine from offering the same GPU.
//!
//! Each GPU has a file that every user can open. A live agent holds its lock. The file also says where
//! that agent's tasks are, so the GPU stays taken while they outlive it. Anyone can delete or spoil the
//! file, so each task's relay also holds an abstract socket, whose name says the same.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Tasks;

const FOLDER_VARIABLE: &str = "TENDER_GPU_CLAIMS";
/// On every distribution, all users can write here and a reboot empties it.
const USUAL_FOLDER: &str = "/dev/shm";
const MAX_RECORD_BYTES: u64 = 16 * 1024;
const LOCK_TRIES: u32 = 3;

/// The content of a claim's file. Other releases read it, so it only ever gains optional fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claimant {
    pub agent: String,
    /// The same in every life of the agent.
    pub identity: u64,
    pub tasks: Tasks,
}

/// Dropping it lets go of the lock.
#[derive(Debug)]
pub struct GpuClaim {
    path: PathBuf,
    claimant: Claimant,
    held: Option<File>,
}

impl GpuClaim {
    /// Takes nothing yet.
    pub fn new(uuid: &str, claimant: Claimant) -> Self {
        Self { path: path_of(uuid), claimant, held: None }
    }

    /// The name of the socket that shows a task of this agent to be on the GPU.
    pub fn mark(uuid: &str, identity: u64, launch: &str) -> String {
        format!("{}{identity:x}/{:.60}", marks_of(&path_of(uuid)), launch)
    }

    fn has_mark_of_another(&self) -> io::Result<bool> {
        let sockets = fs::read("/proc/net/unix")?;
        let (any, own) =
            (format!(" @{}", marks_of(&self.path)), format!("{:x}/", self.claimant.identity));
        Ok(String::from_utf8_lossy(&sockets)
            .split(&any)
            .skip(1)
            .any(|rest| !rest.starts_with(&own)))
    }

    /// Takes the GPU or makes sure that it is still ours. Returns why it is not, if it is not.
    pub fn obstacle(&mut self) -> Option<String> {
        self.take().unwrap_or_else(|error| {
            Some(format!(
                "it cannot be claimed in {}: {error}; mend that, or give all agents of the machine \
                 another folder in {FOLDER_VARIABLE}",
                self.path.display()
            ))
        })
    }

    fn take(&mut self) -> io::Result<Option<String>> {
        // Something may have tidied the folder, and a lock on a deleted file stops nobody.
        if let Some(file) = self.held.take()
            && file.metadata()?.nlink() > 0
        {
            self.held = Some(file);
            return Ok(None);
        }
        let file = self.open()?;
        let locked = lock(&file)?;
        let mut text = Vec::new();
        (&file).take(MAX_RECORD_BYTES).read_to_end(&mut text)?;
        let other = serde_json::from_slice::<Claimant>(&text).ok();
        let other = other.filter(|other| other.identity != self.claimant.identity);
        let name =
            |other: &Claimant| format!("agent {:.64}", other.agent.replace(char::is_control, " "));
        // The same words with or without the lock, which another agent that waits may have just now.
        let has_tasks = other.as_ref().is_some_and(|other| other.tasks.any_runs());
        if !locked || has_tasks || self.has_mark_of_another()? {
            let owner = other.as_ref().map_or("another agent".into(), name);
            return Ok(Some(format!(
                "it belongs to {owner} on the same machine, until that has stopped and its tasks \
                 have ended"
            )));
        }
        let record = serde_json::to_vec(&self.claimant)?;
        file.write_all_at(&record, 0)?;
        file.set_len(record.len() as u64)?;
        self.held = Some(file);
        Ok(None)
    }

    /// The folder is everyone's, so whatever is not a plain file with one name is refused.
    fn open(&self) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        // In a sticky folder, the kernel may refuse O_CREAT on another user's file.
        let file = match options.open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.create(&options)?,
            other => other?,
        };
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.nlink() != 1 {
            return Err(io::Error::other("it is not a plain file with one name"));
        }
        Ok(file)
    }

    fn create(&self, options: &OpenOptions) -> io::Result<File> {
        self.path.parent().map(fs::create_dir_all).transpose()?;
        match options.clone().create_new(true).open(&self.path) {
            Ok(file) => file.set_permissions(Permissions::from_mode(0o666)).map(|()| file),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => options.open(&self.path),
            Err(error) => Err(error),
        }
    }
}

fn path_of(uuid: &str) -> PathBuf {
    let folder = std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty());
    let name = uuid.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    PathBuf::from(folder.unwrap_or(USUAL_FOLDER.into())).join(format!("tender-{name}"))
}

/// How the names of a claim's sockets begin. A name has room for 107 bytes.
fn marks_of(claim: &Path) -> String {
    let hash = siphasher::sip::SipHasher::new().hash(claim.as_os_str().as_encoded_bytes());
    format!("tender-gpu/{hash:x}/")
}

/// An agent that waits for the GPU holds the lock for a moment each time that it looks.
fn lock(file: &File) -> io::Result<bool> {
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(path: &Path, identity: u64) -> GpuClaim {
        let claimant =
            Claimant { agent: format!("a{identity}"), identity, tasks: Tasks::default() };
        GpuClaim { path: path.to_owned(), claimant, held: None }
    }

    #[test]
    fn a_claim_whose_file_was_deleted_or_damaged_is_made_again() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("gpu");
        fs::write(&path, [0xff; 100_000]).unwrap();
        let (mut first, mut second) = (claim(&path, 1), claim(&path, 2));
        assert_eq!(first.obstacle(), None);
        fs::remove_file(&path).unwrap();
        assert_eq!(first.obstacle(), None);
        assert!(second.obstacle().unwrap().contains("belongs to agent a1"));
        drop(first);
        assert_eq!(second.obstacle(), None);
    }

    #[test]
    fn nothing_is_written_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let [target, soft, hard] = ["target", "soft", "hard"].map(|name| folder.path().join(name));
        fs::write(&target, "kept").unwrap();
        std::os::unix::fs::symlink(&target, &soft).unwrap();
        assert!(claim(&soft, 1).obstacle().unwrap().contains("cannot be claimed"));
        fs::hard_link(&target, &hard).unwrap();
        assert!(claim(&hard, 1).obstacle().unwrap().contains("cannot be claimed"));
        assert_eq!(fs::read_to_string(target).unwrap(), "kept");
    }
}

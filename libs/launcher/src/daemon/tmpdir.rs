//! Each task's `TMPDIR`: a private folder in `/tmp`, from its start to its end.
//!
//! Its name is made from a secret in the agent's folder. So no user can take a name first, and after
//! a crash or a reboot a launcher can tell its own leftovers from other agents' folders.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{getegid, geteuid};
use siphasher::sip::SipHasher;
use tender_host::error::{Concern, During, if_present};
use tender_host::machine::Account;
use tender_host::{HostError, remove_tree};

use super::sys;
use crate::{LaunchId, LaunchSpec, Volume};

const PARENT: &str = "/tmp";
const VARIABLE: &str = "TMPDIR";
const REMOVE: &str = "remove a task's temporary folder";
/// A task's end is reported after so long even if its folder is still being emptied.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct TempFolders(SipHasher);

impl TempFolders {
    pub fn open(dir: &Path) -> Result<Self, HostError> {
        let (action, path) =
            ("keep the secret that names temporary folders", dir.join("launcher.key"));
        let known = if_present(fs::read(&path).during_at(action, &path))?;
        if let Some(key) = known.and_then(|key| key.try_into().ok()) {
            return Ok(Self(SipHasher::new_with_key(&key)));
        }
        let mut key = [0; 16];
        fs::File::open("/dev/urandom").and_then(|mut it| it.read_exact(&mut key)).during(action)?;
        let mut options = OpenOptions::new();
        let file = options.write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&key).and_then(|()| file.sync_all()))
            .during_at(action, &path)?;
        Ok(Self(SipHasher::new_with_key(&key)))
    }

    /// Eight letters and digits.
    fn word(&self, text: &str) -> String {
        let hash = self.0.hash(text.as_bytes());
        let digit = |place| char::from_digit((hash / 36_u64.pow(place) % 36) as u32, 36);
        (0..8).filter_map(digit).collect()
    }

    fn prefix(&self) -> String {
        format!("tender-{}", self.word(""))
    }

    /// It has 28 bytes, which leaves most of a socket's address to the program.
    pub fn path(&self, id: &LaunchId) -> PathBuf {
        Path::new(PARENT).join(self.prefix() + &self.word(id.as_str()))
    }

    /// Makes the folder and names it in the task's environment, unless that names one already.
    pub fn provide(&self, spec: &mut LaunchSpec, spare: Option<Spare>) -> Result<(), HostError> {
        let LaunchSpec { allocation, process } = spec;
        if process.env.contains_key(VARIABLE) {
            return Ok(());
        }
        let (action, path) = (
            Concern::Agent.action("create the task's temporary folder"),
            self.path(&allocation.id),
        );
        if !spare.is_some_and(|spare| spare.becomes(&path)) {
            DirBuilder::new().mode(0o700).create(&path).during_at(action, &path)?;
            // A launcher that is not root refuses a task of another user later, in better words.
            let user = allocation.user.as_ref().filter(|_| geteuid().is_root());
            let (uid, gid) = user.map(|user| (user.uid, user.gid)).unzip();
            user.map_or(Ok(()), |_| lchown(&path, uid, gid)).during_at(action, &path)?;
        }
        let mut volume = Volume::in_place(path, false);
        if let Some(container) = &mut allocation.container {
            // A mount point would be left behind in a folder of the user's, or be refused there.
            if container.volumes.iter().any(|it| it.target == Path::new(PARENT)) {
                volume.target = "/tender-tmp".into();
            }
            container.own_places.push(volume.target.clone());
            container.volumes.push(volume.clone());
        }
        process.env.insert(VARIABLE.into(), volume.target.display().to_string());
        Ok(())
    }

    /// Our folders that belong to none of `live`.
    pub fn leftovers<'a>(
        &self,
        live: impl Iterator<Item = &'a LaunchId>,
    ) -> Result<Vec<PathBuf>, HostError> {
        let action = "look for old temporary folders";
        let (prefix, live) = (self.prefix(), live.map(|id| self.path(id)).collect::<BTreeSet<_>>());
        let mut leftovers = Vec::new();
        for entry in fs::read_dir(PARENT).during_at(action, PARENT)? {
            let entry = entry.during_at(action, PARENT)?;
            let is_ours = entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes());
            leftovers.extend(Some(entry.path()).filter(|path| is_ours && !live.contains(path)));
        }
        Ok(leftovers)
    }
}

/// An ended task's folder that is as new, for the next task of its user. Renaming costs less than
/// removing and making do. Dropping it removes the folder.
pub(super) struct Spare(Option<PathBuf>);

impl Spare {
    pub fn of(folder: &Path, user: Option<&Account>) -> Option<Self> {
        let found = fs::symlink_metadata(folder).ok()?;
        let ours = || (geteuid().as_raw(), getegid().as_raw());
        let owner = user.map_or_else(ours, |user| (user.uid, user.gid));
        let is_as_made =
            found.is_dir() && (found.mode() & 0o7777, (found.uid(), found.gid())) == (0o700, owner);
        (is_as_made
            && !sys::has_attributes(folder).ok()?
            && fs::read_dir(folder).ok()?.next().is_none())
        .then(|| Self(Some(folder.into())))
    }

    fn becomes(mut self, path: &Path) -> bool {
        self.0.take_if(|old| fs::rename(old, path).is_ok()).is_some()
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        let removal =
            self.0.as_ref().map(|it| if_present(fs::remove_dir(it).during_at(REMOVE, it)));
        removal.and_then(Result::err).into_iter().for_each(sys::log);
    }
}

/// Tries them all, and returns the first failure.
pub(super) fn remove(folders: &[PathBuf]) -> Result<(), HostError> {
    let removals = folders.iter().map(|folder| remove_tree(folder).during_at(REMOVE, folder));
    removals.collect::<Vec<_>>().into_iter().collect()
}

/// Has a child do it, since a large tree would hold up every other task. Returns the child's pid.
pub(super) fn remove_in_background(folders: &[PathBuf]) -> Result<u32, HostError> {
    sys::fork_helper(c"tmp-remover", Vec::new(), || remove(folders)).during(REMOVE)
}

/// How far the removal of an ended task's folder is.
#[derive(Default)]
pub(super) enum Removal {
    #[default]
    NotBegun,
    By {
        child: u32,
    },
    Over,
}

impl Removal {
    /// It never blocks. What an error leaves goes when a launcher next starts or stops.
    pub fn is_over(&mut self, folder: &Path, waited: Duration) -> Result<bool, HostError> {
        *self = match std::mem::replace(self, Self::Over) {
            Self::NotBegun => match if_present(fs::remove_dir(folder).during(REMOVE)) {
                Ok(_) => Self::Over,
                Err(_) => Self::By { child: remove_in_background(&[folder.into()])? },
            },
            Self::By { child }
                if waited < PATIENCE && sys::is_unreaped(child).during(REMOVE)? =>
            {
                Self::By { child }
            }
            Self::By { .. } | Self::Over => Self::Over,
        };
        Ok(matches!(self, Self::Over))
    }
}

//! Finds the cgroups that this process is in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{file, scope};
use crate::HostError;
use crate::error::if_present;

/// Our own cgroup in one hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    mount: PathBuf,
    pub dir: PathBuf,
}

impl Place {
    /// Our cgroup and those above it that we can see.
    fn lineage(&self) -> impl Iterator<Item = &Path> {
        self.dir.ancestors().take_while(|dir| dir.starts_with(&self.mount))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// By controller name.
    pub v1: BTreeMap<String, Place>,
    pub unified: Option<Place>,
}

impl Layout {
    pub fn detect() -> Result<Self, HostError> {
        let read = |path: &str| {
            let bytes = std::fs::read(path);
            let bytes = bytes.map_err(|error| HostError::os("find our cgroups", error).at(path))?;
            Ok::<_, HostError>(String::from_utf8_lossy(&bytes).into_owned())
        };
        let memberships = if_present(read("/proc/self/cgroup"))?.unwrap_or_default();
        Ok(Self::parse(&memberships, &read("/proc/self/mountinfo")?))
    }

    pub fn parse(memberships: &str, mountinfo: &str) -> Self {
        let mut layout = Self::default();
        for line in memberships.lines() {
            let mut fields = line.splitn(3, ':').skip(1);
            let (Some(controllers), Some(path)) = (fields.next(), fields.next()) else { continue };
            for controller in controllers.split(',') {
                // A later mount hides an earlier one at the same place.
                let place =
                    mountinfo.lines().rev().find_map(|mount| locate(mount, controller, path));
                match place {
                    Some(place) if controller.is_empty() => layout.unified = Some(place),
                    Some(place) => drop(layout.v1.insert(controller.into(), place)),
                    None => {}
                }
            }
        }
        layout
    }

    /// Whether limits are set through v2. On a hybrid host they are set through v1.
    pub fn is_v2(&self) -> bool {
        self.unified.is_some() && !self.v1.contains_key("memory")
    }

    pub fn describe(&self) -> &'static str {
        match (self.is_v2(), &self.unified) {
            (true, _) => "cgroup v2",
            (false, Some(_)) => "hybrid cgroups (limits through v1)",
            (false, None) if self.v1.is_empty() => "no cgroups",
            (false, None) => "cgroup v1",
        }
    }

    /// The v2 cgroup that we were started in, even if we have since stepped into its leaf.
    pub fn unified_base(&self) -> Option<&Path> {
        let dir = &self.unified.as_ref()?.dir;
        if dir.ends_with(scope::LEAF) { dir.parent() } else { Some(dir) }
    }

    fn lineage_of(&self, controller: &str) -> impl Iterator<Item = &Path> {
        let place = self.v1.get(controller).or(self.unified.as_ref());
        place.into_iter().flat_map(Place::lineage)
    }

    /// The tightest CPU quota on us, in thousandths of a CPU.
    pub fn cpu_ceiling_millis(&self) -> Result<Option<u64>, HostError> {
        let action = "read the CPU quota of our cgroup";
        let mut ceilings = Vec::new();
        for dir in self.lineage_of("cpu") {
            let read = |name| if_present(file::read(action, &dir.join(name)));
            let pair = match (read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?) {
                (Some(quota), Some(period)) => format!("{quota} {period}"),
                _ => read("cpu.max")?.unwrap_or_default(),
            };
            if let Some((quota, period)) = pair.split_once(' ')
                && !matches!(quota, "max" | "-1")
            {
                let quota = file::parse(action, dir, quota)?.saturating_mul(1000);
                ceilings.extend(quota.checked_div(file::parse(action, dir, period)?));
            }
        }
        Ok(ceilings.into_iter().min())
    }

    /// The tightest memory limit on us.
    pub fn memory_ceiling_bytes(&self) -> Result<Option<u64>, HostError> {
        let action = "read the memory limit of our cgroup";
        let name = if self.is_v2() { "memory.max" } else { "memory.limit_in_bytes" };
        self.tightest(action, "memory", name)
    }

    /// The tightest limit on our processes and threads.
    pub fn pids_ceiling(&self) -> Result<Option<u64>, HostError> {
        self.tightest("read the process limit of our cgroup", "pids", "pids.max")
    }

    fn tightest(
        &self,
        action: &str,
        controller: &str,
        name: &str,
    ) -> Result<Option<u64>, HostError> {
        let mut ceilings = Vec::new();
        for path in self.lineage_of(controller).map(|dir| dir.join(name)) {
            if let Some(text) = if_present(file::read(action, &path))?.filter(|text| text != "max")
            {
                ceilings.push(file::parse(action, &path, &text)?);
            }
        }
        Ok(ceilings.into_iter().min())
    }
}

/// Where a line of mountinfo shows the cgroup `path`. An empty `controller` means v2.
fn locate(mount: &str, controller: &str, path: &str) -> Option<Place> {
    let (location, filesystem) = mount.split_once(" - ")?;
    let mut filesystem = filesystem.split(' ');
    let fits = match (filesystem.next()?, filesystem.nth(1)?) {
        ("cgroup2", _) => controller.is_empty(),
        ("cgroup", options) => options.split(',').any(|option| option == controller),
        _ => false,
    };
    let mut location = location.split(' ').skip(3).map(unescape);
    // In a container the mount shows only part of the hierarchy.
    let (shown, mount) = (location.next()?, location.next()?);
    let inside = Path::new(path).strip_prefix(shown);
    match inside {
        Ok(inside) if fits && !inside.starts_with("..") => {
            Some(Place { dir: mount.components().chain(inside.components()).collect(), mount })
        }
        _ => None,
    }
}

fn unescape(field: &str) -> PathBuf {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_sees_its_own_part_of_a_shared_v1_hierarchy() {
        let layout = Layout::parse(
            "4:cpu,cpuacct:/docker/a/job\n3:memory:/docker/a\n0::/\nnonsense",
            "1 0 0:1 /docker/a /cg/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n\
             2 0 0:2 /docker/a /cg/my\\040memory rw - cgroup cgroup rw,memory\n - ",
        );
        assert_eq!(layout.v1["cpuacct"].dir, Path::new("/cg/cpu,cpuacct/job"));
        assert_eq!(layout.v1["memory"].dir, Path::new("/cg/my memory"));
        assert_eq!(layout.v1["cpu"].lineage().count(), 2);
        assert_eq!(layout.describe(), "cgroup v1");
    }

    #[test]
    fn the_leaf_is_not_the_base() {
        let mounts = "1 0 0:1 / /cg rw - cgroup2 cgroup2 rw,nsdelegate";
        let layout = Layout::parse("0::/a.scope/tender.self", mounts);
        assert!(layout.is_v2());
        assert_eq!(layout.unified_base(), Some(Path::new("/cg/a.scope")));
    }
}

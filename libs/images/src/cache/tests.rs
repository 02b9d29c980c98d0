use nix::unistd::{getegid, geteuid};

use super::*;
use crate::Kind;

const MIB: u64 = 1 << 20;

pub fn owner(user: &str) -> Owner {
    Owner { user: user.into(), uid: geteuid().as_raw(), gid: getegid().as_raw() }
}

/// Asks for an image of 4 MiB, and tells whether it had to be built.
fn get(cache: &Cache, user: &str, name: &str) -> Result<(Image, bool), Error> {
    let mut was_built = false;
    let image = cache.get_or_build(&owner(user), name, &Watch::default(), |draft| {
        was_built = true;
        draft.charge(4 * MIB).map(|()| Defaults::default())
    })?;
    Ok((image, was_built))
}

#[test]
fn the_least_recently_used_goes_and_one_in_use_never() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::open(folder.path(), 9 * MIB, |_| true).unwrap();
    let built = |name| get(&cache, "ann", name).unwrap().1;
    assert_eq!(["a", "b", "a", "c", "a", "b"].map(built), [true, true, false, true, false, true]);
    let held = ["a", "b"].map(|name| get(&cache, "ann", name).unwrap().0);
    assert_eq!(get(&cache, "ann", "c").unwrap_err().kind, Kind::TooLarge);
    assert!(held.iter().all(|image| image.rootfs().is_dir()));
    assert_eq!(list(&folder.path().join("work")).unwrap(), []);
}

#[test]
fn users_share_nothing_and_one_user_builds_once() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::open(folder.path(), 99 * MIB, |_| true).unwrap();
    let builds = std::thread::scope(|scope| {
        let askers = [(); 8].map(|()| scope.spawn(|| get(&cache, "ann", "a").unwrap().1));
        askers.into_iter().map(|asker| u32::from(asker.join().unwrap())).sum::<u32>()
    });
    assert_eq!(builds, 1);
    assert!(get(&cache, "bob", "a").unwrap().1);
}

#[test]
fn a_crash_keeps_whole_images_and_live_pins_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::open(folder.path(), 9 * MIB, |_| true).unwrap();
    for name in ["live", "ended"] {
        cache.pin(name, &get(&cache, "ann", name).unwrap().0).unwrap();
    }
    fs::create_dir_all(folder.path().join("work/half/rootfs")).unwrap();
    let cache = Cache::open(folder.path(), 9 * MIB, |name| name == "live").unwrap();
    assert_eq!(list(&folder.path().join("work")).unwrap(), []);
    let built = |name| get(&cache, "ann", name).unwrap().1;
    assert_eq!(["ended", "x", "y", "live"].map(built), [false, true, true, false]);
}

use std::fs;
use std::os::unix::fs::MetadataExt;

use tar::EntryType::{Char, Directory, GNULongName, Link, Regular, Symlink};
use tempfile::TempDir;

use super::*;
use crate::cache::tests::owner;
use crate::{Cache, Defaults, Image};

/// A kind, a name, and content or a link's target.
type Item<'a> = (EntryType, &'a str, &'a str);

/// Writes names as they are, which `tar`'s own setters would refuse.
fn layer(items: &[Item]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in items {
        let mut header = tar::Header::new_gnu();
        let (link, content) = if matches!(kind, Link | Symlink) { (text, "") } else { ("", text) };
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o6755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Into a cache of 4 MiB.
fn unpack(layers: &[&[Item]]) -> (TempDir, Result<Image, Error>) {
    let (folder, watch) = (tempfile::tempdir().unwrap(), Watch::default());
    let cache = Cache::open(folder.path(), 4 << 20, |_| true).unwrap();
    let image = cache.get_or_build(&owner("ann"), "image", &watch, |draft| {
        for bytes in layers.iter().map(|items| layer(items)) {
            apply_layer("the layer", &bytes[..], &Digest::of(&bytes), draft, &watch)?;
        }
        Ok(Defaults::default())
    });
    assert_eq!(fs::read_dir(folder.path().join("work")).unwrap().count(), 0);
    (folder, image)
}

fn names(folder: &Path) -> Vec<String> {
    let name = |entry: io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(name).collect();
    names.sort();
    names
}

#[test]
fn whiteouts_and_opaque_folders_hide_only_earlier_layers() {
    let first = ["gone", "kept", "d/old", "d/sub/old", "tree/a/b"].map(|name| (Regular, name, "1"));
    let second = [
        (Regular, ".wh.gone", ""),
        (Regular, "./.wh.tree", ""),
        (Regular, "d/sub/new", "2"),
        (Regular, "d/.wh..wh..opq", ""),
        (Link, "d/same", "kept"),
        (Regular, "kept", "2"),
    ];
    let (_folder, image) = unpack(&[&first, &second]);
    let root = image.unwrap().rootfs().to_owned();
    assert_eq!(names(&root), ["d", "kept"]);
    assert_eq!(names(&root.join("d")), ["same", "sub"]);
    assert_eq!(names(&root.join("d/sub")), ["new"]);
    assert_eq!(fs::read(root.join("d/same")).unwrap(), b"1");
}

#[test]
fn a_layer_cannot_reach_outside_its_root() {
    let outside = tempfile::tempdir().unwrap();
    let (there, file) = (outside.path().to_str().unwrap(), outside.path().join("file"));
    fs::write(&file, "mine").unwrap();
    let (file, before) = (file.to_str().unwrap(), fs::metadata(&file).unwrap());
    let (climb, up) = (format!("../../../../../..{file}"), format!("../../../../../..{there}"));
    let cases: [(&[Item], bool); 12] = [
        (&[(Regular, &climb, "x")], false),
        (&[(Regular, file, "x")], true),
        (&[(Symlink, "s", there), (Regular, "s/file", "x")], true),
        (&[(Symlink, "s", &up), (Regular, "s/new", "x")], true),
        (&[(Symlink, "s", file), (Regular, "s", "x")], true),
        (&[(Symlink, "s", there), (Directory, "s", "")], true),
        (
            &[(Symlink, "s", there), (Regular, "s/.wh.file", ""), (Regular, "s/.wh..wh..opq", "")],
            true,
        ),
        (
            &[
                (Directory, "d", ""),
                (Regular, "d/a", ""),
                (Symlink, "d", there),
                (Regular, "d/file", "x"),
            ],
            true,
        ),
        (&[(Link, "h", file)], false),
        (&[(Symlink, "s", there), (Link, "h", "s/file")], false),
        (&[(Regular, ".wh...", "")], false),
        (&[(Symlink, "s", "s"), (Regular, "s/file", "x")], false),
    ];
    for (items, is_contained) in cases {
        let refusal = unpack(&[items]).1.err().map(|error| error.kind);
        assert_eq!(refusal, (!is_contained).then_some(Kind::Corrupt), "{items:?}");
        assert_eq!(names(outside.path()), ["file"], "{items:?}");
        let now = fs::metadata(file).unwrap();
        assert_eq!((now.ctime_nsec(), now.len()), (before.ctime_nsec(), 4), "{items:?}");
    }
}

#[test]
fn a_layer_makes_no_device_and_nothing_setuid() {
    let (_folder, image) = unpack(&[&[(Char, "mem", ""), (Regular, "su", "x")]]);
    let root = image.unwrap().rootfs().to_owned();
    assert_eq!(names(&root), ["su"]);
    assert_eq!(fs::metadata(root.join("su")).unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn a_layer_cannot_take_more_bytes_inodes_or_memory_than_it_may() {
    let refusal = |items: &[Item]| unpack(&[items]).1.unwrap_err();
    assert_eq!(refusal(&[(Regular, "big", &"0".repeat(5 << 20))]).kind, Kind::TooLarge);
    let many: Vec<_> = (0..1100).map(|number| number.to_string()).collect();
    let empty: Vec<_> = many.iter().map(|name| (Regular, name.as_str(), "")).collect();
    assert_eq!(refusal(&empty).kind, Kind::TooLarge);
    let long = refusal(&[(GNULongName, "@", &"a".repeat(2 << 20)), (Regular, "a", "")]);
    assert!(long.message.contains("a header is over 1 MiB"), "{long}");
    let deep = refusal(&[(GNULongName, "@", &"a/".repeat(200)), (Regular, "a", "")]);
    assert!(deep.message.contains("nested too deeply"), "{deep}");
}

#[test]
fn a_tree_is_refused_long_before_removing_it_could_overflow_the_stack() {
    let (deepest, too_deep) = ("a/".repeat(128) + "file", "a/".repeat(20_000));
    let deepest = [(GNULongName, "@", deepest.as_str()), (Regular, "a", "")];
    // A link to the bottom is no way to go on from there.
    let through_link = [
        (Symlink, "s", &"a/".repeat(50)[..]),
        (Symlink, "t", "s"),
        (GNULongName, "@", &format!("t/{too_deep}")),
        (Regular, "a", ""),
    ];
    for deep in [&through_link[..], &[(GNULongName, "@", &too_deep), (Directory, "a", "")]] {
        let error = unpack(&[&deepest, deep]).1.unwrap_err();
        assert!(error.message.contains("nested too deeply"), "{error}");
    }
    let (_folder, image) = unpack(&[
        &deepest,
        &[deepest[0], deepest[1], (Regular, ".wh..wh..opq", "")],
        &[(Regular, ".wh.a", "")],
    ]);
    assert_eq!(names(image.unwrap().rootfs()), [""; 0]);
}

//! What is found wrong with a program that is there and cannot be executed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use tender_launcher::{Flaw, LaunchSpec, Outcome};

use crate::support::{Rig, SUCCESS, command};

/// The program is on the task's `PATH`.
fn program(rig: &Rig, name: &str, content: &[u8]) -> LaunchSpec {
    let path = rig.folder.path().join(name);
    // Were we to write it, a child that another test forks meanwhile could keep it busy.
    fs::write(path.with_extension("draft"), content).unwrap();
    let mut copy = std::process::Command::new("cp");
    assert!(copy.arg(path.with_extension("draft")).arg(&path).status().unwrap().success());
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    let mut spec = command(name, &[name]);
    spec.process
        .env
        .insert("PATH".into(), format!("{}:/usr/bin:/bin", rig.folder.path().display()));
    spec
}

#[test]
fn each_flaw_of_a_script_or_a_binary_is_named() {
    let Some(mut rig) = Rig::start() else { return };
    let binary = fs::read("/bin/true").unwrap();
    let at = binary.windows(8).position(|part| part == b"ld-linux").unwrap();
    let (mut musl, mut foreign) = (binary.clone(), binary);
    musl[at..][..8].copy_from_slice(b"ld-other");
    // The machine that it is for: a VAX.
    foreign[18] = 75;
    let interpreter = |path: &str| Flaw::Interpreter { path: path.into() };
    for (name, content, expected) in [
        ("cr", &b"#!/bin/sh\r\ntrue\r\n"[..], Flaw::CarriageReturn),
        ("cr-env", b"#!/usr/bin/env sh\r\ntrue\r\n", Flaw::CarriageReturn),
        ("cr-option", b"#!/bin/sh -e\r\ntrue\r\n", Flaw::CarriageReturn),
        ("bom", b"\xef\xbb\xbf#!/bin/sh\ntrue\n", Flaw::ByteOrderMark),
        ("bare", b"true\n", Flaw::NoShebang),
        ("empty", b"", Flaw::NoShebang),
        ("gone", b"#! /no/python -u\n", interpreter("/no/python")),
        ("data", b"#!/etc/passwd\n", interpreter("/etc/passwd")),
        ("foreign", &foreign, Flaw::ForeignBinary),
    ] {
        let outcome = rig.refused(program(&rig, name, content));
        let Outcome::ExecFailed { flaw, path, .. } = outcome else { panic!("{name}: {outcome:?}") };
        assert_eq!((flaw, path), (Some(expected), rig.folder.path().join(name)));
    }
    let outcome = rig.refused(program(&rig, "musl", &musl));
    let Outcome::ExecFailed { flaw: Some(Flaw::Loader { path: Some(path) }), .. } = outcome else {
        panic!("{outcome:?}")
    };
    assert!(path.starts_with("/lib") && path.contains("ld-other"), "{path}");

    let tolerated = program(&rig, "split", b"#!/usr/bin/env -S true\r\n");
    assert_eq!(rig.run(tolerated).outcome, SUCCESS);
}

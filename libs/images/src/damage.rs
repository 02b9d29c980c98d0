//! Images' names, documents and layers, damaged.

use std::io::{self, Read, Write};

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::json;
use tender_damage::Damage;

use crate::compression::decompress;
use crate::digest::Digest;
use crate::manifest::{Config, Manifest};
use crate::registry::parse_reference;

#[test]
fn references() {
    let pinned = format!("lab.example:5000/team/sweep:3@{}", Digest::of(b""));
    Damage::allowing(16 << 20).seeds(300).text(&["ubuntu:24.04", &pinned], |text| {
        parse_reference(text).is_ok_and(|it| {
            it.digest().is_none_or(|digest| Digest::try_from(digest.to_owned()).is_ok())
        })
    });
}

#[test]
fn manifests_and_configurations() {
    let digest = Digest::of(b"");
    let blob = json!({"digest": digest.as_str(), "size": 12});
    let manifest = json!({"config": blob, "layers": [blob]}).to_string();
    let listed = json!({"digest": Digest::of(manifest.as_bytes()).as_str(), "size": 1});
    let index = json!({"manifests": [listed]}).to_string();
    Damage::default().bytes(&[&manifest, &index], |bytes| {
        Manifest::find(bytes.into(), |_| Ok(manifest.clone().into())).is_ok()
    });
    let defaults = json!({"Env": ["A=1"], "Entrypoint": ["sh"], "Cmd": ["-c"], "WorkingDir": "/a"});
    let config = json!({"config": defaults, "rootfs": {"diff_ids": [digest.as_str()]}});
    Damage::default()
        .bytes(&[config.to_string()], |bytes| Config::read(bytes, &Digest::of(bytes), 1).is_ok());
}

#[test]
fn compressed_layers() {
    let text = (0..300).map(|it| format!("line {}\n", it * it)).collect::<String>();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    let zstd = compress_to_vec(text.as_bytes(), CompressionLevel::Fastest);
    // A zstd frame names its own window, which may be of 100 MiB.
    Damage::allowing(256 << 20).bytes(&[gzip.finish().unwrap(), zstd], |bytes| {
        decompress(bytes).and_then(|it| io::copy(&mut it.take(1 << 20), &mut io::sink())).is_ok()
    });
}

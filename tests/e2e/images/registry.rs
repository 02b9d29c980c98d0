//! Debian's docker-registry, on loopback.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Image, shell, tool};
use crate::support::*;

pub const PASSWORD: &str = "open-sesame";

pub struct Registry {
    process: Process,
    pub address: String,
    folder: TempDir,
}

impl Registry {
    pub fn open() -> Self {
        Self::start(false)
    }

    /// Only for `ann` with [`PASSWORD`].
    pub fn private() -> Self {
        Self::start(true)
    }

    fn start(is_private: bool) -> Self {
        let folder = scratch();
        let mut config = json!({
            "version": "0.1",
            "http": {"addr": "127.0.0.1:0"},
            "storage": {"filesystem": {"rootdirectory": folder.path()}},
        });
        if is_private {
            shell(folder.path(), &format!("htpasswd -Bbc users ann {PASSWORD}"));
            config["auth"] =
                json!({"htpasswd": {"realm": "test", "path": folder.path().join("users")}});
        }
        let path = folder.path().join("config.yml");
        fs::write(&path, config.to_string()).unwrap();
        let mut process =
            Process::spawn(Command::new(tool("usr/bin/docker-registry")).arg("serve").arg(path));
        let address = wait_for("the registry to listen", || {
            assert!(process.is_running(), "the registry has ended");
            Some(process.stderr().split_once("listening on ")?.1.split_once('"')?.0.to_owned())
        });
        Self { process, address, folder }
    }

    /// Pushes it as `NAME:latest`, and returns that reference and the digest of its index.
    pub fn push(&self, name: &str, image: &Image, settings: Value) -> (String, String) {
        let manifests = image.finish(settings);
        let (curl, url) = (
            format!("curl -fsS --noproxy '*' -u ann:{PASSWORD}"),
            format!("http://{}/v2/{name}", self.address),
        );
        let mut script = format!(
            r#"for blob in *; do
                   place=$({curl} -X POST -w '%header{{location}}' {url}/blobs/uploads/)
                   {curl} -T $blob "$place&digest=sha256:$blob"
               done"#
        );
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        for (manifest, tag) in manifests.iter().zip(["other", "ours", "latest"]) {
            let (kind, blob) = (text(&manifest["mediaType"]), text(&manifest["digest"]));
            script += &format!(
                "\n{curl} -H 'Content-Type: {kind}' -T {} {url}/manifests/{tag}",
                &blob[7..]
            );
        }
        shell(&image.blobs(), &script);
        (format!("{}/{name}:latest", self.address), text(&manifests[2]["digest"]))
    }

    /// By its access log.
    pub fn downloads_of(&self, layer: &Value) -> usize {
        let (log, digest) = (self.process.stdout(), layer["digest"].as_str().unwrap());
        log.lines().filter(|line| line.contains("\"GET ") && line.contains(digest)).count()
    }

    pub fn stored(&self, layer: &Value) -> PathBuf {
        let hex = &layer["digest"].as_str().unwrap()[7..];
        self.folder.path().join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }
}

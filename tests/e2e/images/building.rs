//! Images made with `tar`, as OCI layouts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::tool;
use crate::support::*;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

#[track_caller]
pub fn shell(folder: &Path, script: &str) -> String {
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", script]).current_dir(folder);
    Output::of(bash.env("BUSYBOX", tool("bin/busybox"))).success()
}

pub struct Image {
    folder: TempDir,
    pub layers: Vec<Value>,
    diff_ids: Vec<String>,
}

impl Image {
    pub const BUSYBOX: &str = "mkdir bin; cp $BUSYBOX bin
        for name in $(bin/busybox --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done";

    pub fn busybox() -> Self {
        let image = Self { folder: scratch(), layers: Vec::new(), diff_ids: Vec::new() };
        fs::create_dir_all(image.blobs()).unwrap();
        image.layer(Self::BUSYBOX, "gzip")
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder.path().join("blobs/sha256")
    }

    /// A layer of what the script makes, compressed by `gzip`, `zstd` or `cat`.
    pub fn layer(self, script: &str, compressor: &str) -> Self {
        self.tar_layer(script, "", compressor)
    }

    pub fn tar_layer(mut self, script: &str, tar_options: &str, compressor: &str) -> Self {
        let digest = shell(
            self.folder.path(),
            &format!(
                "mkdir files; (cd files; {script}); tar -C files {tar_options} -cf tar .; rm -r files
                 sha256sum tar; {compressor} <tar >draft; rm tar"
            ),
        );
        self.diff_ids.push(format!("sha256:{}", &digest[..64]));
        let layer =
            self.keep_draft(&format!("application/vnd.oci.image.layer.v1.tar+{compressor}"));
        self.layers.push(layer);
        self
    }

    fn keep_draft(&self, kind: &str) -> Value {
        let draft = self.folder.path().join("draft");
        let (hex, size) =
            (shell(self.folder.path(), "sha256sum draft"), draft.metadata().unwrap().len());
        fs::rename(draft, self.blobs().join(&hex[..64])).unwrap();
        json!({"mediaType": kind, "digest": format!("sha256:{}", &hex[..64]), "size": size})
    }

    fn document(&self, kind: &str, document: Value) -> Value {
        fs::write(self.folder.path().join("draft"), document.to_string()).unwrap();
        self.keep_draft(kind)
    }

    /// The descriptors of a manifest for another platform, of ours, and of an index of both.
    pub fn finish(&self, settings: Value) -> [Value; 3] {
        let manifest = |architecture: &str, count: usize| {
            let rootfs = json!({"type": "layers", "diff_ids": self.diff_ids[..count]});
            let config = json!({"os": "linux", "architecture": architecture, "config": settings, "rootfs": rootfs});
            let config = self.document("application/vnd.oci.image.config.v1+json", config);
            let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": self.layers[..count]});
            let mut descriptor = self.document(MANIFEST, manifest);
            descriptor["platform"] = json!({"os": "linux", "architecture": architecture});
            descriptor
        };
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let (other, ours) = (manifest("s390x", 0), manifest(architecture, self.layers.len()));
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": [other, ours]});
        [other, ours, self.document(INDEX, index)]
    }

    /// Writes it as an archive, and returns its name for `--image`.
    pub fn archive(&self, path: &Path, settings: Value) -> String {
        let [.., index] = self.finish(settings);
        let index = json!({"schemaVersion": 2, "manifests": [index]});
        fs::write(self.folder.path().join("index.json"), index.to_string()).unwrap();
        let layout = r#"echo '{"imageLayoutVersion": "1.0.0"}' >oci-layout"#;
        shell(self.folder.path(), &format!("{layout}; tar -cf {} .", path.display()));
        format!("oci-archive:{}", path.display())
    }
}

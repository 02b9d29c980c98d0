//! The parts of indexes, manifests and configurations that matter here. OCI's and Docker's agree on them.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::{Error, Kind};

pub(crate) const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
const MAX_INDEX_DEPTH: usize = 4;
const MAX_LAYERS: usize = 512;
/// The defaults of every cached image stay in memory. No program can be given many more.
const MAX_DEFAULTS_BYTES: usize = 1 << 20;

/// How an image wants to be run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Defaults {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
}

impl Defaults {
    /// As Docker has it: a command replaces the image's, and an entrypoint drops the image's command too.
    pub fn argv(&self, entrypoint: Option<&[String]>, command: &[String]) -> Vec<String> {
        let own_command =
            self.cmd.as_deref().filter(|_| entrypoint.is_none() && command.is_empty());
        let entrypoint = entrypoint.or(self.entrypoint.as_deref()).unwrap_or_default();
        // `[""]` is how Docker spells none.
        let entrypoint = if entrypoint == [""] { &[] } else { entrypoint };
        [entrypoint, own_command.unwrap_or(command)].concat()
    }

    fn bytes(&self) -> usize {
        let lists = [&self.entrypoint, &self.cmd, &self.env].into_iter().flatten();
        lists.flatten().chain(&self.working_dir).map(|word| size_of::<String>() + word.len()).sum()
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        pairs.filter(|(name, _)| !name.is_empty())
    }
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    fn ours() -> &'static str {
        match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "powerpc64" => "ppc64le",
            other => other,
        }
    }

    fn runs_here(&self) -> bool {
        ["", "linux"].contains(&self.os.as_str())
            && ["", Self::ours()].contains(&self.architecture.as_str())
    }

    fn refusal<'a>(offered: impl Iterator<Item = &'a Self>) -> Error {
        let names: Vec<_> = offered.map(|it| format!("{}/{}", it.os, it.architecture)).collect();
        let (ours, names) = (Self::ours(), names.join(", "));
        let message = format!("it is not built for linux/{ours}, only for [{names}]");
        Error::new(Kind::NotFound, message)
    }
}

/// An index or a manifest.
#[derive(Deserialize)]
struct Listing {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub(crate) struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Manifest {
    /// Follows indexes from `top` to this platform's manifest. What `read` returns is verified here.
    pub fn find(
        mut top: Vec<u8>,
        mut read: impl FnMut(&Digest) -> Result<Vec<u8>, Error>,
    ) -> Result<Self, Error> {
        for _ in 0..MAX_INDEX_DEPTH {
            let listed = match parse("its manifest", &top)? {
                Listing { manifests: Some(listed), .. } => listed,
                Listing { config: Some(config), layers, .. } => {
                    return Ok(Self { config, layers: layers.unwrap_or_default() });
                }
                _ => {
                    return Err(Error::corrupt(
                        "its manifest is neither OCI's nor Docker's second",
                    ));
                }
            };
            let ours =
                listed.iter().find(|it| it.platform.as_ref().is_none_or(Platform::runs_here));
            let ours =
                ours.ok_or_else(|| Platform::refusal(listed.iter().flat_map(|it| &it.platform)))?;
            top = read(&ours.digest)?;
            ours.digest.verify_bytes("its manifest", &top)?;
        }
        Err(Error::corrupt(format!("its indexes are nested more than {MAX_INDEX_DEPTH} deep")))
    }
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    pub config: Option<Defaults>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    /// Of each layer once it is decompressed.
    #[serde(default)]
    pub diff_ids: Vec<Digest>,
}

impl Config {
    pub fn read(bytes: &[u8], digest: &Digest, layers: usize) -> Result<Self, Error> {
        digest.verify_bytes("its configuration", bytes)?;
        let config: Self = parse("its configuration", bytes)?;
        let platform =
            Platform { os: config.os.clone(), architecture: config.architecture.clone() };
        if !platform.runs_here() {
            return Err(Platform::refusal([&platform].into_iter()));
        }
        if config.config.as_ref().is_some_and(|it| it.bytes() > MAX_DEFAULTS_BYTES) {
            return Err(Error::corrupt("its command and environment take over 1 MiB"));
        }
        match config.rootfs.diff_ids.len() {
            _ if layers > MAX_LAYERS => {
                let message = format!("it has {layers} layers and may have {MAX_LAYERS}");
                Err(Error::new(Kind::TooLarge, message))
            }
            named if named != layers => Err(Error::corrupt(format!(
                "it has {layers} layers and its configuration names {named}"
            ))),
            _ => Ok(config),
        }
    }
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes)
        .map_err(|cause| Error::corrupt(format!("{what} is malformed: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_and_an_entrypoint_combine_as_in_docker() {
        let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        let (entrypoint, cmd) = (Some(words("init -v")), Some(words("serve")));
        let image = Defaults { entrypoint, cmd, ..Defaults::default() };
        assert_eq!(image.argv(None, &[]), words("init -v serve"));
        assert_eq!(image.argv(None, &words("train")), words("init -v train"));
        assert_eq!(image.argv(Some(&words("sh")), &[]), words("sh"));
        assert_eq!(image.argv(Some(&[]), &words("ls")), words("ls"));
        assert_eq!(image.argv(Some(&[String::new()]), &words("ls")), words("ls"));
    }

    #[test]
    fn indexes_may_not_nest_deeply_nor_defaults_be_huge() {
        let mut documents = vec![b"{}".to_vec()];
        for _ in 0..100 {
            let inner = serde_json::json!({"digest": Digest::of(&documents[documents.len() - 1]), "size": 0});
            documents.push(serde_json::json!({"manifests": [inner]}).to_string().into());
        }
        let error = Manifest::find(documents.pop().unwrap(), |_| Ok(documents.pop().unwrap()));
        assert!(error.err().unwrap().message.contains("nested more than 4 deep"));

        let config =
            serde_json::json!({"config": {"Env": vec![""; 100_000]}, "rootfs": {}}).to_string();
        let error = Config::read(config.as_bytes(), &Digest::of(config.as_bytes()), 0);
        assert!(error.err().unwrap().message.contains("over 1 MiB"));
    }

    #[test]
    fn an_image_for_another_platform_is_refused_by_name() {
        let platform = serde_json::json!({"os": "windows", "architecture": "amd64"});
        let entry = serde_json::json!({"digest": Digest::of(b"").as_str(), "size": 0, "platform": platform});
        let index = serde_json::json!({"manifests": [entry]}).to_string();
        let error = Manifest::find(index.into(), |_| unreachable!()).err().unwrap();
        assert!(error.kind == Kind::NotFound && error.message.contains("[windows/amd64]"));
    }
}

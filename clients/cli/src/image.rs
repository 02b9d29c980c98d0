//! The options of a job in a container image.

use std::path::{Path, absolute};

use anyhow::{Context, Result, anyhow};
use bus_schema::v1::{JobSpec, RegistryAuth, Secret, Volume, split_archive};
use docker_credential::{CredentialRetrievalError as Failure, DockerCredential, get_credential};

use crate::inherited::split_home;
use crate::terminal::say;

/// The rest of the submitter's environment describes a system that the container does not have.
pub const INHERITED: [&str; 4] = ["COLORTERM", "TERM", "TRACEPARENT", "TZ"];
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// `SOURCE`, then `:TARGET` and `:ro` or `:rw` if wanted.
pub fn volume(text: &str) -> Result<Volume, &'static str> {
    let mut parts: Vec<_> = text.split(':').collect();
    let has_mode = parts.len() > 1;
    let mode = parts.pop_if(|last| has_mode && ["ro", "rw"].contains(last));
    let target = match parts[..] {
        [source] if !source.is_empty() => None,
        [source, target] if !source.is_empty() && target.starts_with('/') => Some(target.into()),
        _ => {
            return Err(
                "expected SOURCE[:TARGET][:ro] with an absolute TARGET, as in data:/data:ro",
            );
        }
    };
    let mut volume = Volume::new(parts[0].into());
    volume.target = target;
    volume.read_only = mode == Some("ro");
    Ok(volume)
}

fn whole_path(path: &str) -> Result<String> {
    let path = split_home(path).map_or(path.into(), |(home, rest)| home + rest);
    let whole =
        absolute(Path::new(&path)).with_context(|| format!("cannot tell where {path:?} is"))?;
    whole.into_os_string().into_string().map_err(|path| anyhow!("{path:?} is not UTF-8"))
}

/// Makes the job's paths whole, and adds the user's login to its registry.
pub async fn complete(spec: &mut JobSpec, workdir_was_given: bool) -> Result<()> {
    let Some(image) = &mut spec.image else { return Ok(()) };
    match split_archive(image) {
        Some((kind, path)) => *image = format!("{kind}{}", whole_path(path)?),
        None => spec.registry_auth = stored_login(registry_of(image)).await,
    }
    for volume in &mut spec.volumes {
        volume.source = whole_path(&volume.source)?;
    }
    // The image's own command expects the image's own folder.
    let is_the_images = spec.command.is_empty() && spec.entrypoint.is_none() && !workdir_was_given;
    if let Some(folder) = spec.workdir.take_if(|_| is_the_images) {
        if let Some(output) = spec.output.as_mut().filter(|output| !output.starts_with('/')) {
            *output = format!("{}/{output}", folder.replace('%', "%%"));
        }
        let is_named = |it: &Volume| *it.target.as_ref().unwrap_or(&it.source) == folder;
        if folder != "/" && !spec.volumes.iter().any(is_named) {
            spec.volumes.push(Volume::new(folder));
        }
    }
    Ok(())
}

/// As `docker login` names it.
fn registry_of(reference: &str) -> &str {
    match reference.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => DOCKER_HUB,
        Some((host, _)) if host == "localhost" || host.contains(['.', ':']) => host,
        _ => DOCKER_HUB,
    }
}

async fn stored_login(registry: &str) -> Option<RegistryAuth> {
    let problem = match get_credential(registry) {
        Ok(DockerCredential::UsernamePassword(username, password)) => {
            return Some(RegistryAuth::new(username, Secret(password)));
        }
        Ok(DockerCredential::IdentityToken(_)) => {
            "it is an identity token; log in with a password or an access token".into()
        }
        Err(Failure::NoCredentialConfigured | Failure::ConfigNotFound) => return None,
        Err(Failure::ConfigReadError) if !has_docker_config() => return None,
        Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("not found") => return None,
        Err(Failure::HelperFailure { helper, .. }) => format!("{helper} failed"),
        Err(failure) => failure.to_string(),
    };
    say(format!("your Docker login to {registry} is not used: {problem}")).await;
    None
}

fn has_docker_config() -> bool {
    let folder = std::env::var_os("DOCKER_CONFIG").map(Into::into);
    let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".docker")));
    folder.is_some_and(|folder| folder.join("config.json").exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volumes_and_registries_are_read_as_docker_reads_them() {
        let read = |text| volume(text).map(|it| (it.source, it.target, it.read_only));
        assert_eq!(read("ro"), Ok(("ro".into(), None, false)));
        assert_eq!(read("/a:ro"), Ok(("/a".into(), None, true)));
        assert_eq!(read("a:/b:rw"), Ok(("a".into(), Some("/b".into()), false)));
        assert!(["", ":/b", "a:b", "a:/b:z"].iter().all(|text| volume(text).is_err()));
        let registries = ["ubuntu:24.04", "lab/train", "localhost/a", "lab.example:5000/a/b"];
        let expected = [DOCKER_HUB, DOCKER_HUB, "localhost", "lab.example:5000"];
        assert_eq!(registries.map(registry_of), expected);
    }
}

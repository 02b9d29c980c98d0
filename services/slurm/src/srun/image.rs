//! Pyxis' options, which run a step in a container image.

use anyhow::{Context, Result, ensure};
use bus_schema::Resources;
use bus_schema::v1::{JobSpec, StartStep, image_problem};
use tender_cli::image;

use crate::getopt::Given;
use crate::variable;

/// Pyxis writes `[docker://][REGISTRY#]IMAGE[:TAG]`.
fn reference(text: &str) -> Result<String> {
    ensure!(
        !text.ends_with(".sqsh") && !text.ends_with(".squashfs") && !text.starts_with(['/', '.']),
        "Tender does not support SquashFS images: name one in a registry, or docker-archive:FILE"
    );
    Ok(text.trim_start_matches("docker://").replacen('#', "/", 1))
}

pub fn check(given: &Given) -> Result<()> {
    let Some(image) = given.parsed("container-image", reference)? else {
        let needs_image =
            given.last_of(&["container-mounts", "container-workdir", "container-name"]);
        return needs_image
            .map_or(Ok(()), |(name, _)| Err(anyhow::anyhow!("--{name} needs --container-image")));
    };
    let problem = image_problem(&image).filter(|_| !image.contains("-archive:"));
    problem.map_or(Ok(()), |problem| Err(anyhow::anyhow!(problem)))
}

/// What has `srun` run a batch script in its image.
pub fn options_for_script(given: &Given) -> Vec<String> {
    let own = given.options.iter().filter(|(name, _)| name.contains("container"));
    let word = |(name, value): &(&str, String)| {
        format!("--{name}{}{value}", if value.is_empty() { "" } else { "=" })
    };
    let plain =
        ["--overlap", "--nodes=1", "--ntasks=1", "--preserve-env", "--export=ALL", "--quiet"];
    plain.map(String::from).into_iter().chain(own.map(word)).collect()
}

pub async fn apply(given: &Given, step: &mut StartStep) -> Result<()> {
    let Some(reference) = given.parsed("container-image", reference)? else { return Ok(()) };
    let mut spec = JobSpec::new(step.command.clone(), Resources::default());
    spec.image = Some(reference);
    for mount in given.list("container-mounts") {
        spec.volumes.push(
            image::volume(mount)
                .map_err(anyhow::Error::msg)
                .context("Invalid --container-mounts")?,
        );
    }
    let mounts_home = given.last_of(&["container-mount-home", "no-container-mount-home"]);
    if let Some(home) =
        variable("HOME").filter(|_| mounts_home.is_none_or(|it| !it.0.starts_with("no-")))
    {
        let is_named =
            spec.volumes.iter().any(|it| *it.target.as_ref().unwrap_or(&it.source) == home);
        spec.volumes.extend((!is_named && home != "/").then(|| bus_schema::v1::Volume::new(home)));
    }
    image::complete(&mut spec, true).await?;
    (step.image, step.volumes, step.registry_auth) = (spec.image, spec.volumes, spec.registry_auth);
    step.workdir = given.get("container-workdir").map(String::from);
    Ok(())
}

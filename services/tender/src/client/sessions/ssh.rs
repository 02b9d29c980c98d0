//! `tender ssh-config`. OpenSSH reaches a job through `exec`, which starts an sshd for each connection.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bus_schema::v1::{GetJob, JobId};

use crate::client::terminal::print;
use crate::client::{connect, exec, running};

const SERVE: &str = include_str!("sshd.sh");
/// These say which cluster, and hold no secret. An editor that starts `ssh` may not have them.
const PASSED_ON: [&str; 4] =
    ["TENDER_ENV_FILE", "NATS_CONTEXT", "XDG_STATE_HOME", "XDG_CONFIG_HOME"];

#[derive(clap::Args)]
pub struct Args {
    job: JobId,
    /// Which task of an array or a gang [default: the lowest that is running]
    #[arg(long, value_name = "N")]
    index: Option<u32>,
    /// Be the connection for this public key's owner, as the printed ProxyCommand asks
    #[arg(long, hide = true, value_name = "FILE")]
    serve: Option<PathBuf>,
}

pub async fn run(Args { job, index, serve }: Args) -> Result<u8> {
    if let Some(path) = serve {
        let key =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let command = ["/bin/sh", "-c", SERVE, "sshd", key.trim()].map(String::from).into();
        return exec::run(exec::Args { job, index, pty: false, command }).await;
    }
    let client = &connect().await?;
    running::await_start(client, &client.status(&GetJob::new(job)).await?.job).await?;
    let account = exec::output_of(client, job, index, &["id", "-un"]).await?;
    let key = own_key()?;
    let text = |path: &Path| path.to_str().map(String::from).context("a path is not UTF-8");

    let settings = PASSED_ON.iter().filter_map(|name| Some((name, std::env::var(name).ok()?)));
    let mut words = vec!["env".to_owned()];
    for (name, value) in settings.filter(|(_, value)| !value.is_empty()) {
        let value =
            if *name == "NATS_CONTEXT" { value } else { text(&std::path::absolute(value)?)? };
        words.push(format!("{name}={value}"));
    }
    words.extend([text(&std::env::current_exe()?)?, "ssh-config".into(), job.to_string()]);
    words.extend(index.map(|index| format!("--index={index}")));
    words.push(format!("--serve={}.pub", text(&key)?));
    let proxy = shlex::try_join(words.iter().map(String::as_str))?.replace('%', "%%");
    let host = format!("tender-{job}{}", index.map(|it| format!("-{it}")).unwrap_or_default());
    // NATS has proved who is at the other end, and each connection has a new host key.
    let config = format!(
        "Host {host}\n  User {:?}\n  ProxyCommand {proxy}\n  IdentityFile {:?}\n  IdentitiesOnly yes\n  \
         StrictHostKeyChecking no\n  UserKnownHostsFile /dev/null\n  LogLevel ERROR",
        account.trim(),
        text(&key)?.replace('%', "%%"),
    );
    print(config).await.map(|()| 0)
}

/// A key that opens nothing but the connections that its owner makes to their own jobs.
fn own_key() -> Result<PathBuf> {
    let folder =
        std::env::home_dir().context("there is no home folder to keep a key in")?.join(".ssh");
    let key = folder.join("tender_ed25519");
    if !key.exists() {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.with_context(|| format!("cannot make {}", folder.display()))?;
        let mut keygen = Command::new("ssh-keygen");
        let status =
            keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", "tender", "-f"]).arg(&key).status();
        let status = status.context("cannot run ssh-keygen: install OpenSSH's client")?;
        ensure!(status.success(), "ssh-keygen could not make {}", key.display());
    }
    Ok(key)
}

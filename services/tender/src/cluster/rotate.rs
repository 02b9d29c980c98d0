//! `tender rotate`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tender_cli::moments::{now_ms, written};

use super::say;
use super::setup::{DEFAULT_DIR, Setup, State};

/// For the next machine to take its credentials.
const PATIENCE: Duration = Duration::from_secs(20);
const CHECK_EVERY: Duration = Duration::from_millis(250);
const NAMES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    /// End the overlap: from then on the old passwords and certificates are refused
    #[arg(long)]
    finish: bool,
    /// Finish although some machines lack the new ones, which are then locked out
    #[arg(long, requires = "finish")]
    force: bool,
    /// The folder of `tender init`
    #[arg(long, value_name = "D", default_value = DEFAULT_DIR)]
    dir: PathBuf,
}

pub async fn run(Options { finish, force, dir }: Options) -> Result<()> {
    let mut setup = Setup::open(&dir)?;
    setup.require_keeper()?;
    if finish {
        return end(setup, force, &dir).await;
    }
    match &setup.state.overlap {
        Some(it) => {
            say(format_args!("a rotation has been under way since {}", written(it.began_ms)))
        }
        None => setup.state.begin_rotation(now_ms())?,
    }
    setup.save_for_hosts()?;
    let hosts = setup.await_hosts(&setup.hosts_probe(false)).await?;
    setup.save()?;
    drop(setup);
    hosts.iter().for_each(say);
    say("every password and certificate has a successor, and every token is revoked");
    await_machines(&dir).await?;
    say(format_args!(
        "whoever has a password file needs their new one from {}. The old ones work until you run \
         `tender rotate --finish`",
        dir.join("users").display()
    ));
    Ok(())
}

async fn end(mut setup: Setup, force: bool, dir: &Path) -> Result<()> {
    ensure!(setup.state.generation > 0, "no rotation is under way: `tender rotate` begins one");
    // Without an overlap, an earlier run may have been cut short.
    let has_overlap = setup.state.overlap.is_some();
    let probe = setup.hosts_probe(has_overlap);
    if has_overlap {
        let mut gaps = setup.await_hosts(&setup.hosts_probe(false)).await?;
        gaps.extend(laggards(&setup.state));
        ensure!(
            force || gaps.is_empty(),
            "nothing was changed, since machines would be locked out, which --force accepts: {}",
            gaps.join(". ")
        );
        setup.state.finish_rotation();
    } else {
        say("no rotation is under way, so this only makes sure that the last one is in force");
    }
    setup.save_for_hosts()?;
    let hosts = setup.await_hosts(&probe).await?;
    setup.save()?;
    let has_tls = setup.state.ca().is_some();
    drop(setup);
    ensure!(hosts.is_empty(), "the rotation is finished, but {}", hosts.join(". "));
    await_machines(dir).await?;
    say(
        "the old passwords and certificates are refused. Earlier backups have only those, so take a new one",
    );
    if has_tls {
        say(format_args!(
            "password files still trust the old authority too, until they are copied once more from {}",
            dir.join("users").display()
        ));
    }
    Ok(())
}

/// Waits for as long as machines keep taking their new credentials, and names those that have not.
pub async fn await_machines(dir: &Path) -> Result<()> {
    let (mut left, mut since) = (usize::MAX, Instant::now());
    loop {
        let state = State::read(dir)?;
        if state.behind.len() < left {
            (left, since) = (state.behind.len(), Instant::now());
        }
        if left == 0 || since.elapsed() > PATIENCE {
            say(laggards(&state).unwrap_or("every machine has its new credentials".into()));
            return Ok(());
        }
        tokio::time::sleep(CHECK_EVERY).await;
    }
}

pub fn laggards(state: &State) -> Option<String> {
    let logins = state.behind.iter().filter_map(|user| state.logins.get(user));
    let names = logins.map(|it| format!("{} {}", it.name, it.kind.flag())).take(NAMES_SHOWN);
    (!state.behind.is_empty()).then(|| {
        format!(
            "{} machine(s) lack their newest credentials ({}). Each takes them while its service \
             runs, and logs why if it cannot. `tender user remove` is for one that is gone",
            state.behind.len(),
            Vec::from_iter(names).join(", ")
        )
    })
}

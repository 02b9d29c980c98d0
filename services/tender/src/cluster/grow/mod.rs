//! `tender grow`: from one NATS host to three, with the data.
//!
//! A lone server cannot become one of a cluster. So the two that have joined form one by themselves and are
//! given a copy, and then the first starts again as their third. Until that copy is whole, nothing has changed.

mod copy;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::jetstream::Context as JetStream;
use async_nats::jetstream::stream::Info;
use nix::sys::signal::{Signal, kill};
use tender_runtime::{Bus, Replicas, streams};

pub use self::copy::is_closed;
use super::server::storage::STREAMS;
use super::setup::{DEFAULT_DIR, Host, Setup, nats_config};
use super::signals::Stop;
use super::{connect, rotate, say, systemd};

const PATIENCE: Duration = Duration::from_secs(60);
/// For a person to start nats-server again, and for the copies to catch up.
const LONG_PATIENCE: Duration = Duration::from_secs(600);
const CHECK_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// The folder of `tender init`
    #[arg(long, value_name = "D", default_value = DEFAULT_DIR)]
    dir: PathBuf,
}

pub async fn run(Options { dir }: Options) -> Result<()> {
    let (stop, mut setup) = (Stop::on_signals()?, Setup::open(&dir)?);
    setup.require_keeper()?;
    let first = setup.state.hosts.first().context("the folder names no NATS host")?.clone();
    if setup.state.hosts.len() == 1 {
        hand_over(&mut setup, &first, &stop)
            .await
            .context("the cluster stays on its one NATS host")?;
    }
    setup.save().context("the work is not done: run this again")?;
    let finished =
        stop.unless(finish(&setup, &first)).await.unwrap_or(Err(anyhow!("it was interrupted")));
    finished.context("the data has been moved, but the work is not done: run this again")?;
    drop(setup);
    say("all three NATS hosts have the data. Earlier backups know only one, so take a new one");
    stop.unless(rotate::await_machines(&dir)).await.transpose()?;
    say(format_args!(
        "password files name only {} until they are copied again from {}",
        first.name,
        dir.join("users").display()
    ));
    Ok(())
}

async fn reach(setup: &Setup, hosts: &[Host]) -> Result<Bus> {
    let mut connection = setup.connection()?;
    connection.url = Vec::from_iter(hosts.iter().map(|it| format!("nats://{it}"))).join(",");
    connect::bus(&connection, "grow").await
}

async fn until<T>(patience: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(CHECK_EVERY).await,
            outcome => return outcome,
        }
    }
}

async fn hand_over(setup: &mut Setup, first: &Host, stop: &Stop) -> Result<()> {
    let (folder, count) = (setup.host_dir(first), setup.state.joining.len());
    ensure!(
        count == 2,
        "two machines must join by tokens of `tender invite --nats` first, and {count} did"
    );
    ensure!(
        setup.process_of(first)?.is_some(),
        "nats-server does not run from {} here",
        folder.display()
    );
    ensure!(
        nats_config::store_of(&folder)?.is_some_and(|store| nats_config::is_lone(&store)),
        "local.conf in {} must name the data's folder, with `store_dir` at the start of a line",
        folder.display()
    );
    let old = &reach(setup, &setup.state.hosts).await?.jetstream();
    let copied =
        stop.unless(copy_all(setup, old)).await.unwrap_or(Err(anyhow!("it was interrupted")));
    if let Err(error) = copied {
        for name in STREAMS {
            let opened = copy::set_closed(old, name, false).await;
            opened
                .with_context(|| format!("{error:#}. It takes no jobs until you run this again"))?;
        }
        return Err(error);
    }
    let joining = std::mem::take(&mut setup.state.joining);
    setup.state.hosts.extend(joining);
    setup.state.put_machines_behind();
    Ok(())
}

async fn copy_all(setup: &Setup, old: &JetStream) -> Result<()> {
    let lagging = setup.await_hosts(&setup.hosts_probe(false)).await?;
    ensure!(lagging.is_empty(), "tender-nats must run on both new hosts: {}", lagging.join(". "));
    let new = &reach(setup, &setup.state.joining).await?.jetstream();
    for name in STREAMS {
        let found = until(PATIENCE, async || Ok(streams::find(new, name).await?)).await;
        let remedy = "the new hosts form no cluster: tender-nats must run on both, and they must reach each other on port 6222";
        if let Some(stream) = found.context(remedy)? {
            // A closed one is from an earlier try.
            ensure!(
                is_closed(&stream.cached_info().config),
                "the new hosts have a cluster's data: move it away"
            );
            new.delete_stream(name).await?;
        }
    }
    say("copying the data: no job is submitted or started meanwhile");
    for name in STREAMS {
        copy::set_closed(old, name, true).await?;
    }
    for name in STREAMS {
        copy::copy(name, old, new).await.with_context(|| format!("cannot copy {name}"))?;
    }
    for name in STREAMS {
        copy::check(name, old, new).await?;
    }
    Ok(())
}

/// Each step can be repeated.
async fn finish(setup: &Setup, first: &Host) -> Result<()> {
    let new = &reach(setup, &setup.state.hosts[1..]).await?.jetstream();
    for name in STREAMS {
        until(PATIENCE, async || copy::set_closed(new, name, false).await).await?;
    }
    let folder = setup.host_dir(first);
    if let Some(store) = nats_config::store_of(&folder)?.filter(|store| nats_config::is_lone(store))
    {
        setup.process_of(first)?.map(|pid| kill(pid, Signal::SIGINT)).transpose()?;
        let kept = store.with_file_name(nats_config::LONE_STORE);
        say(format_args!(
            "nats-server restarts here, and leaves its old data in {}",
            kept.display()
        ));
        if !systemd::is_running() {
            let config = folder.join(nats_config::MAIN_FILE);
            say(format_args!(
                "systemd does not run here, so start it yourself now: tender nats-server -c {}",
                config.display()
            ));
        }
    }
    for name in STREAMS {
        let is_on_all = async || {
            let stream = new.get_stream(name).await?;
            streams::raise(new, &stream, Replicas::Auto).await?;
            let copies = current_copies(stream.cached_info());
            ensure!(copies >= 3, "only {copies} host(s) have {name}: see the logs of tender-nats");
            Ok(())
        };
        until(LONG_PATIENCE, is_on_all).await?;
    }
    Ok(())
}

/// How many NATS servers have the stream as it is now.
pub fn current_copies(info: &Info) -> usize {
    let followers = info.cluster.iter().flat_map(|cluster| &cluster.replicas);
    1 + followers.filter(|it| it.current && !it.offline).count()
}

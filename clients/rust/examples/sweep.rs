//! A whole framework: it runs a command once for each of N seeds, four at a time.
//!
//! ```sh
//! cargo run -p tender-client --example sweep -- 20 sh -c 'echo seed $SEED'
//! ```

use std::error::Error;

use tender_client::schema::v1::{Task, TaskState, Want};
use tender_client::schema::{Milli, Resources};
use tender_client::{Client, Connection, DriverSettings, Notice};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let seeds: u32 = arguments.next().ok_or("usage: sweep N COMMAND...")?.parse()?;
    let command: Vec<String> = arguments.collect();

    let mut want = Want::new("seeds".parse()?, Resources::new(Milli::ONE, 128));
    want.count = Some(4);
    let mut tasks = Vec::new();
    for seed in 0..seeds {
        let id = format!("seed-{seed}").parse()?;
        let mut task = Task::new(id, command.clone(), want.resources.clone());
        task.env.insert("SEED".into(), seed.to_string());
        tasks.push(task);
    }

    let client = Client::connect(&Connection::from_env()?).await?;
    let driver = client.driver("sweep".parse()?, DriverSettings::default()).await?;
    driver.queue(want, tasks).await?;
    let mut failures = 0;
    while driver.unfinished() > 0 {
        match driver.next().await? {
            Notice::Update(update) if update.is_final => {
                println!("{} {} {}", update.task, update.state, update.message);
                failures += u32::from(update.state != TaskState::Finished);
            }
            Notice::Update(_) => {}
            other => eprintln!("{other:?}"),
        }
    }
    driver.teardown().await?;
    if failures > 0 { Err(format!("{failures} tasks did not finish").into()) } else { Ok(()) }
}

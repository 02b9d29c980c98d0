//! `tender why`.

use anyhow::{Context, Result};
use bus_schema::ParseError;
use bus_schema::v1::{Explanation, JobId, WhyFramework};

use super::ports::Addresses;
use super::terminal::print;
use super::{connect, describe};

#[derive(clap::Args)]
#[group(id = "subject", required = true, multiple = false)]
pub struct Args {
    job: Option<JobId>,
    /// A framework of yours, or USER.NAME for another's
    #[arg(long, value_name = "NAME", value_parser = framework)]
    framework: Option<WhyFramework>,
}

fn framework(text: &str) -> Result<WhyFramework, ParseError> {
    let (user, name) = text.split_once('.').map_or((None, text), |(user, name)| (Some(user), name));
    let mut question = WhyFramework::new(name.parse()?);
    question.user = user.map(str::parse).transpose()?;
    Ok(question)
}

pub async fn run(args: Args) -> Result<()> {
    let client = connect().await?;
    let text = match args.framework {
        Some(question) => about_framework(&question, &client.why_framework(&question).await?),
        None => {
            let why = client.why(args.job.context("name a job")?).await?;
            let addresses = Addresses::new(&client).of_job(&why.job).await?;
            [vec![describe::explanation(&why)], addresses].concat().join("\n  ")
        }
    };
    print(text).await
}

fn about_framework(question: &WhyFramework, explanation: &Explanation) -> String {
    let name = &question.framework;
    let mut parts = Vec::new();
    if !explanation.causes.is_empty() {
        parts.push(format!("framework {name}{}", describe::findings(explanation.causes.iter())));
    }
    for standing in &explanation.wants {
        let want =
            standing.want.as_ref().map(|want| format!("want {want} of ")).unwrap_or_default();
        let causes = describe::findings(standing.causes.iter());
        parts.push(format!("{want}framework {name} asks for {}{causes}", standing.summary));
    }
    if parts.is_empty() { format!("framework {name} asks for nothing") } else { parts.join("\n") }
}

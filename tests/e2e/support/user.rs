//! Someone with credentials of their own.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::Value;
use tender_client::Connection;

use super::{Framework, Output, tender};

pub struct User {
    pub env: BTreeMap<String, String>,
}

impl User {
    /// From `KEY=value` lines.
    pub fn with(credentials: &str) -> Self {
        let pairs = credentials.lines().map(|line| line.split_once('=').unwrap());
        Self { env: pairs.map(|(name, value)| (name.into(), value.into())).collect() }
    }

    pub fn connection(&self) -> Connection {
        let mut connection = Connection::new(&self.env["NATS_URL"]);
        connection.ca = self.env.get("NATS_CA").map(Into::into);
        connection.inline_ca = self.env.get("TENDER_CA").cloned();
        connection.with_password(&self.env["NATS_USER"], &self.env["NATS_PASSWORD"])
    }

    /// `tender ARGS`, from a folder that every account may enter.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = tender(args);
        command.envs(&self.env).current_dir("/");
        command
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Output {
        Output::of(&mut self.command(args))
    }

    /// What a command prints with `--json`.
    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[args, &["--json"]].concat()).success()).unwrap()
    }

    /// A framework that has not subscribed yet.
    pub fn framework(&self, name: &str) -> Framework {
        Framework::connect(&self.connection(), name)
    }
}

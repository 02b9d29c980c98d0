//! Finds the Unix account that a task runs as.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bus_schema::internal::Launch;
use nix::unistd::geteuid;
use tender_host::machine::Account;

use crate::RunAs;

/// A look-up may ask a directory server, so a burst of launches shares one.
const ACCOUNT_KEPT_FOR: Duration = Duration::from_secs(5);
const MAX_ACCOUNTS_KEPT: usize = 1024;
/// These can read the credentials of the cluster's own services.
const SERVICE_ACCOUNTS: [&str; 2] = ["nats", "tender-server"];

#[derive(Default)]
pub(crate) struct Accounts(BTreeMap<String, (Instant, Account)>);

impl Accounts {
    /// The empty name is the agent's own account.
    fn named(&mut self, name: &str) -> Result<Account, String> {
        if let Some((at, account)) = self.0.get(name)
            && at.elapsed() < ACCOUNT_KEPT_FOR
        {
            return Ok(account.clone());
        }
        let found =
            if name.is_empty() { Account::current().map(Some) } else { Account::by_name(name) };
        let account = found.map_err(|error| error.to_string())?.ok_or_else(|| {
            format!(
                "there is no Unix account {name}; create it, name another with `tender user set \
                 --account`, or start the agent with --run-as"
            )
        })?;
        if self.0.len() >= MAX_ACCOUNTS_KEPT {
            self.0.clear();
        }
        self.0.insert(name.to_owned(), (Instant::now(), account.clone()));
        Ok(account)
    }

    pub(crate) fn for_task(&mut self, run_as: &RunAs, launch: &Launch) -> Result<Account, String> {
        let owner = &launch.allocation.owner;
        let mapped = launch.account.as_deref().filter(|name| !name.is_empty());
        let is_claimed = launch.owner_is_claimed;
        let allow_root = match run_as {
            RunAs::Account(name) => return self.named(name),
            // While that user has the only login, every name is theirs.
            RunAs::AgentFor(user) if user == owner || is_claimed => return self.named(""),
            RunAs::AgentFor(_) => mapped.is_some(),
            RunAs::Owner { .. } if is_claimed && geteuid().is_root() => {
                return Err(format!(
                    "the cluster is open, so anyone could have claimed to be {owner}; give it \
                     users, or start the agent with --run-as"
                ));
            }
            RunAs::Owner { allow_root } => *allow_root,
        };
        let account = self.named(mapped.unwrap_or(owner.as_str()))?;
        if (account.uid == 0 || SERVICE_ACCOUNTS.contains(&&*account.name)) && !allow_root {
            let name = if account.uid == 0 { "root" } else { &account.name };
            return Err(format!(
                "tasks of {owner} would run as {name}; use another user, or start the agent with \
                 --run-as or --allow-root"
            ));
        }
        Ok(account)
    }
}

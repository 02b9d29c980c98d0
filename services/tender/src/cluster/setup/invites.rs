//! Invitations: logins that can do nothing but ask for a new machine's credentials.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use bus_schema::UserName;
use serde::{Deserialize, Serialize};

use super::{Host, Kind, Login, State, new_password};

pub const INVITE_PREFIX: &str = "_tender-invite-";
const MAX_INVITES: usize = 256;
const MAX_AGENTS_PER_INVITE: usize = 5000;
/// NATS cuts the connection of a login that it loses, and the answer must arrive first.
const KEPT_AFTER_USE_MS: u64 = 60_000;

#[derive(Serialize, Deserialize)]
pub struct Invite {
    pub kind: Kind,
    pub password: String,
    pub expires_ms: u64,
    pub uses: usize,
}

impl Invite {
    pub fn is_spent(&self) -> bool {
        self.uses >= if self.kind == Kind::Agent { MAX_AGENTS_PER_INVITE } else { 1 }
    }

    fn spend(&mut self, now_ms: u64) -> Result<()> {
        ensure!(!self.is_spent(), "the token has been used");
        self.uses += 1;
        if self.is_spent() {
            self.expires_ms = self.expires_ms.min(now_ms + KEPT_AFTER_USE_MS);
        }
        Ok(())
    }
}

fn valid<'a>(
    all: &'a mut BTreeMap<String, Invite>,
    id: &str,
    now_ms: u64,
) -> Result<&'a mut Invite> {
    let invite = all.get_mut(id).filter(|invite| now_ms < invite.expires_ms);
    invite.context("the token has expired or was revoked")
}

impl State {
    /// Returns its id and its password.
    pub fn invite(&mut self, kind: Kind, expires_ms: u64) -> Result<(String, String)> {
        ensure!(self.invites.len() < MAX_INVITES, "there are {MAX_INVITES} tokens: revoke some");
        let (id, password) = (new_password()?[..8].to_owned(), new_password()?);
        let invite = Invite { kind, password: password.clone(), expires_ms, uses: 0 };
        self.invites.insert(id.clone(), invite);
        Ok((id, password))
    }

    /// A name that is taken is given only to whoever has its password already.
    pub fn join(
        &mut self,
        id: &str,
        name: UserName,
        held: Option<&str>,
        now_ms: u64,
    ) -> Result<Login> {
        let invite = valid(&mut self.invites, id, now_ms)?;
        let new = Login { token: Some(id.into()), ..Login::new(invite.kind, name.clone())? };
        if let Some(old) = self.logins.get(&new.nats_user()) {
            ensure!(
                held == Some(&old.password),
                "the cluster has a machine of this kind that is named {name}: give this one another \
                 hostname, or if it replaces that one, first run `tender user remove {name} {}` on \
                 the head node",
                invite.kind.flag()
            );
            return Ok(old.clone());
        }
        invite.spend(now_ms)?;
        self.logins.insert(new.nats_user(), new.clone());
        Ok(new)
    }

    /// A machine with the name of one of several hosts takes its place.
    pub fn join_nats(&mut self, id: &str, name: &str, now_ms: u64) -> Result<Host> {
        let new: Host = name.parse().map_err(|why| anyhow!("the hostname: {why}"))?;
        let known = self.all_hosts().find(|it| it.short_name() == new.short_name()).cloned();
        let is_alone = self.hosts.len() == 1;
        ensure!(
            !is_alone || known.as_ref() != self.hosts.first(),
            "the cluster's only NATS host is named {name}: give this machine another hostname"
        );
        ensure!(
            known.is_some() || (is_alone && self.joining.len() < 2),
            "the cluster has its NATS hosts, and only a machine with one of their names can join: {}",
            Vec::from_iter(self.all_hosts().map(|it| &*it.name)).join(", ")
        );
        let invite = valid(&mut self.invites, id, now_ms)?;
        ensure!(invite.kind == Kind::NatsHost, "the token is not for a NATS host");
        invite.spend(now_ms)?;
        self.joining.extend(known.is_none().then(|| new.clone()));
        Ok(known.unwrap_or(new))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(state: &mut State, id: &str, name: &str, held: Option<&str>, now_ms: u64) -> String {
        let joined = state.join(id, name.parse().unwrap(), held, now_ms);
        joined.map_or_else(|error| error.to_string(), |login| login.password)
    }

    #[test]
    fn a_token_serves_its_kind_until_it_expires_and_never_gives_away_a_taken_name() {
        let state = &mut State::new().unwrap();
        let [agents, login] =
            [Kind::Agent, Kind::LoginNode].map(|it| state.invite(it, 10).unwrap().0);
        let first = join(state, &agents, "a", None, 9);
        assert_eq!(join(state, &agents, "a", Some(&first), 9), first);
        for held in [None, Some("guess")] {
            assert!(join(state, &agents, "a", held, 9).contains("is named a"));
        }
        assert!(join(state, &agents, "b", None, 10).contains("expired"));
        join(state, &agents, "c", None, 9);
        join(state, &login, "a", None, 9);
        assert!(join(state, &login, "d", None, 9).contains("has been used"));
        let names = Vec::from_iter(state.logins.keys());
        assert_eq!(names, ["_tender-agent-a", "_tender-agent-c", "_tender-login-a"]);
    }

    #[test]
    fn only_a_token_for_a_nats_host_adds_one_and_only_two_can_be_added() {
        let state = &mut State::new().unwrap();
        state.hosts.push("head.lab".parse().unwrap());
        let mut join_nats = |kind, name| {
            let id = state.invite(kind, 10).unwrap().0;
            let outcome = state.join_nats(&id, name, 9);
            assert!(outcome.is_err() || state.join_nats(&id, name, 9).is_err());
            assert!(kind != Kind::NatsHost || join(state, &id, "n", None, 9).contains("NATS host"));
            outcome.map_or_else(|error| error.to_string(), |host| host.name)
        };
        assert!(join_nats(Kind::Agent, "b").contains("not for a NATS host"));
        assert!(join_nats(Kind::NatsHost, "head").contains("only NATS host"));
        let joined = ["b.lab", "c.lab", "b"].map(|name| join_nats(Kind::NatsHost, name));
        assert_eq!(joined, ["b.lab", "c.lab", "b.lab"]);
        assert!(join_nats(Kind::NatsHost, "d").contains("head.lab, b.lab, c.lab"));
    }
}

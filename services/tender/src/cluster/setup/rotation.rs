//! Replacing every password and the authority, with a time in which the old ones work too.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bus_schema::internal::with_generation;
use serde::{Deserialize, Serialize};

use super::{Kind, State, new_password};

#[derive(Serialize, Deserialize)]
pub struct Overlap {
    pub began_ms: u64,
    /// By the password that replaces each, so that it ends if that is revoked.
    old_passwords: BTreeMap<String, String>,
}

impl State {
    pub fn begin_rotation(&mut self, now_ms: u64) -> Result<()> {
        ensure!(self.overlap.is_none(), "a rotation is under way");
        let mut old_passwords = BTreeMap::new();
        let logins = self.logins.values_mut().map(|login| &mut login.password);
        let passes = self.passes.iter_mut().map(|pass| &mut pass.password);
        for password in logins.chain(passes).chain([&mut self.route_password]) {
            let new = new_password()?;
            old_passwords.insert(new.clone(), std::mem::replace(password, new));
        }
        self.tls.iter_mut().try_for_each(|authority| authority.begin_rotation())?;
        self.generation = self.generation.checked_add(1).context("too many rotations")?;
        self.overlap = Some(Overlap { began_ms: now_ms, old_passwords });
        self.invites.clear();
        self.put_machines_behind();
        Ok(())
    }

    pub fn finish_rotation(&mut self) {
        self.overlap = None;
        if let Some(authority) = &mut self.tls {
            authority.finish_rotation();
            // They must stop trusting the old authority.
            self.put_machines_behind();
        }
    }

    /// The keeper then tells each to fetch its credentials.
    pub fn put_machines_behind(&mut self) {
        let machines = self.logins.iter().filter(|(_, login)| !login.kind.is_person());
        self.behind = machines.map(|(user, _)| user.clone()).collect();
    }

    /// Ends the old passwords that no machine needs any more, so that a copy cannot fetch the new ones.
    /// Several servers may share a login. Tells whether there were any.
    pub fn retire_passwords(&mut self) -> bool {
        let Some(Overlap { old_passwords, .. }) = &mut self.overlap else { return false };
        let before = old_passwords.len();
        for (user, login) in &self.logins {
            if matches!(login.kind, Kind::Agent | Kind::LoginNode) && !self.behind.contains(user) {
                old_passwords.remove(&login.password);
            }
        }
        old_passwords.len() < before
    }

    pub fn old_password(&self, password: &str) -> Option<&str> {
        self.overlap.as_ref()?.old_passwords.get(password).map(String::as_str)
    }

    /// A route takes only one.
    pub fn routes_password(&self) -> &str {
        self.old_password(&self.route_password).unwrap_or(&self.route_password)
    }

    /// The NATS users of one login, with their passwords. A person's plain name has the oldest that works.
    pub(super) fn names_of<'a>(
        &'a self,
        login: &str,
        password: &'a str,
        is_person: bool,
    ) -> BTreeMap<String, &'a str> {
        let old = self.old_password(password);
        let mut names = BTreeMap::from([(self.nats_name(login), password)]);
        names.extend(
            old.map(|old| (with_generation(login, self.generation.saturating_sub(1)), old)),
        );
        names.extend(is_person.then(|| (login.into(), old.unwrap_or(password))));
        names
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use tender_client::Connection;

    use super::*;
    use crate::cluster::setup::Login;

    fn add(state: &mut State, kind: Kind, name: &str) {
        let login = Login::new(kind, name.parse().unwrap()).unwrap();
        state.logins.insert(login.nats_user(), login);
    }

    fn files(state: &State) -> Vec<Connection> {
        let texts = state.logins.values().map(|login| state.env_text(login, None).unwrap());
        texts.map(|text| Connection::from_env_text(&text, Path::new("env")).unwrap()).collect()
    }

    fn work(state: &State, files: &[Connection]) -> Vec<bool> {
        let taken = |it: &Connection| state.password_of(it.nats_user.as_ref().unwrap());
        files.iter().map(|it| taken(it) == it.password.as_deref()).collect()
    }

    fn cluster() -> State {
        let mut state = State::new().unwrap();
        state.hosts.push("head".parse().unwrap());
        add(&mut state, Kind::Agent, "a");
        add(&mut state, Kind::Server, "s");
        add(&mut state, Kind::User, "ann");
        state
    }

    #[test]
    fn a_file_works_until_the_end_of_the_next_rotation_and_names_the_same_user() {
        let state = &mut cluster();
        let mut old = files(state);
        for _ in 0..3 {
            state.begin_rotation(0).unwrap();
            let new = files(state);
            assert!(!work(state, &[&old[..], &new].concat()).contains(&false));
            assert!(old.iter().zip(&new).all(|(old, new)| old.user() == new.user()));
            state.finish_rotation();
            assert!(!work(state, &old).contains(&true));
            assert_eq!(files(state)[2].nats_user.as_deref(), Some("ann"));
            old = [new, files(state)].concat();
            assert!(!work(state, &old).contains(&false));
        }
    }

    #[test]
    fn an_old_password_ends_with_its_successor_or_once_its_agent_has_that() {
        let state = &mut cluster();
        let old = files(state);
        state.begin_rotation(0).unwrap();
        assert!(!state.retire_passwords());
        add(state, Kind::User, "ann");
        assert_eq!(work(state, &old), [true, true, false]);
        state.behind.clear();
        assert!(state.retire_passwords());
        assert_eq!(work(state, &old), [false, true, false]);
        // With no authority, they have nothing more to fetch.
        state.finish_rotation();
        assert!(state.behind.is_empty());
    }
}

//! The changes that the keeper makes to the folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bus_schema::UserName;
use bus_schema::internal::{Directory, without_generation};
use bus_schema::v1::SetUser;
use tender_cli::moments::now_ms;
use tender_client::Client;
use tender_runtime::{Bus, Store, streams};
use tracing::{info, warn};

use super::wire::{self, Question};
use crate::cluster::setup::nats_config::{self, DEFAULT_STORE};
use crate::cluster::setup::{
    DEFAULT_DIR, INVITE_PREFIX, Kind, Login, PRIVATE, Pass, Setup, State, make_folder, new_password,
};

const MAX_PASSES: usize = 20_000;

pub struct Desk {
    pub dir: PathBuf,
    pub bus: Bus,
}

impl Desk {
    /// Whoever has the lock may be waiting for the NATS hosts, which we must go on answering.
    pub async fn open(&self) -> Result<Setup> {
        let dir = self.dir.clone();
        tokio::task::spawn_blocking(move || Setup::open(&dir)).await?
    }

    pub async fn answer(&self, asker: &str, question: Question) -> Result<String> {
        let mut setup = self.open().await?;
        let login = setup.state.logins.get(without_generation(asker)).cloned();
        match (question, asker.strip_prefix(INVITE_PREFIX), login) {
            (Question::Join { name, held }, Some(token), _) => {
                let login = setup.state.join(token, name, held.as_deref(), now_ms())?;
                info!(token, login = login.nats_user(), "a machine has joined");
                put_in_force(&mut setup, &login.nats_user(), &login.password).await?;
                setup.state.env_text(&login, None)
            }
            (Question::JoinNats { hostname }, Some(token), _) => {
                let host = setup.state.join_nats(token, &hostname, now_ms())?;
                info!(token, %host, "a NATS host has joined");
                let (id, ours) = (host.id(), setup.host_dir(&host));
                make_folder(&ours, PRIVATE)?;
                nats_config::begin_local(&ours, &Path::new(DEFAULT_STORE).join(&id))?;
                setup.save()?;
                let (state, theirs) = (&setup.state, Path::new(DEFAULT_DIR).join("nats").join(&id));
                let files = nats_config::files(state, &host, &theirs, &nats_config::users(state)?)?;
                Ok(serde_json::to_string(&(id, files))?)
            }
            (Question::Admit { account, groups }, _, Some(node))
                if node.kind == Kind::LoginNode =>
            {
                let pass = self.admit(&mut setup, node.name, account, groups).await?;
                let state = &setup.state;
                let name = state.nats_name(&pass.nats_user());
                let text = state.credentials(&state.url(), &name, &pass.password);
                Ok(format!("{text}TENDER_USER={}\n", pass.user))
            }
            (Question::Renew { held, ca_file }, _, Some(login)) if !login.kind.is_person() => {
                if held != fingerprint_of(&setup, &login) {
                    return setup.state.env_text(&login, ca_file.as_deref());
                }
                ensure!(
                    asker == setup.state.nats_name(&login.nats_user()),
                    "its file has the new login, but NATS_USER or NATS_PASSWORD gives it the old one"
                );
                setup.state.behind.remove(&login.nats_user());
                setup.save_state().map(|()| String::new())
            }
            _ => bail!("this login may not ask that"),
        }
    }

    /// Reminds the machines that may lack their newest credentials. Servers can share a login, so during
    /// a rotation one's word does not count for the others.
    pub async fn nudge(&self, setup: &Setup) -> Result<()> {
        let State { logins, behind, overlap, .. } = &setup.state;
        for (user, login) in logins {
            if behind.contains(user) || (overlap.is_some() && login.kind == Kind::Server) {
                let wanted = fingerprint_of(setup, login);
                self.bus.client().publish(wire::nudges(user), wanted.into()).await?;
            }
        }
        Ok(())
    }

    async fn admit(
        &self,
        setup: &mut Setup,
        node: UserName,
        account: String,
        groups: Vec<String>,
    ) -> Result<Pass> {
        let had = setup.state.passes.iter().position(|it| it.node == node && it.account == account);
        if let Err(refusal) = setup.state.allows(&account, &groups) {
            if let Some(void) = had.map(|at| setup.state.passes.remove(at)) {
                put_in_force(setup, &void.nats_user(), &void.password).await?;
            }
            return Err(refusal);
        }
        if let Some(at) = had {
            if std::mem::replace(&mut setup.state.passes[at].groups, groups.clone()) != groups {
                setup.save()?;
            }
            return Ok(setup.state.passes[at].clone());
        }
        ensure!(
            setup.state.passes.len() < MAX_PASSES,
            "there are {MAX_PASSES} passes: remove users"
        );
        let users = self.users().await?;
        let user = setup.state.user_of(&account, &users)?;
        if !users.users.contains_key(&user) {
            let mut new = SetUser::new(user.clone());
            new.account = Some(account.clone());
            Client::connect(&setup.connection()?).await?.set_user(&new).await?;
            info!(%user, account, %node, "a user was created at first use");
        }
        // By this `tender user` knows them, and can give them a password file.
        setup.ensure_login(Kind::User, &user)?;
        let pass = Pass { user, node, account, groups, password: new_password()? };
        setup.state.passes.retain(|old| old.nats_user() != pass.nats_user());
        setup.state.passes.push(pass.clone());
        put_in_force(setup, &pass.nats_user(), &pass.password).await?;
        Ok(pass)
    }

    /// Takes back expired tokens, spent passwords, the passes that would not be given now, and the logins of
    /// people whom an administrator has removed from another machine.
    pub async fn tidy(&self, mut setup: Setup, users_may_have_changed: bool) -> Result<()> {
        let counts = |it: &State| (it.invites.len(), it.passes.len(), it.logins.len());
        let before = counts(&setup.state);
        setup.state.invites.retain(|_, invite| now_ms() < invite.expires_ms);
        let mut passes = std::mem::take(&mut setup.state.passes);
        passes.retain(|pass| setup.state.allows(&pass.account, &pass.groups).is_ok());
        setup.state.passes = passes;
        if users_may_have_changed {
            let users = self.users().await?;
            setup.state.passes.retain(|pass| pass.holds_in(&users));
            for name in &users.removed {
                if let Some(login) = setup.state.logins.get(name.as_str()).cloned() {
                    setup.remove_login(&login)?;
                    setup.state.barred.insert(name.to_string());
                }
            }
        }
        if setup.state.retire_passwords() || before != counts(&setup.state) {
            setup.save()?;
            setup.reload()?;
        }
        Ok(())
    }

    /// It makes no store, which would hide that one is lost.
    async fn users(&self) -> Result<Directory> {
        let (jetstream, unknown) =
            (self.bus.jetstream(), "the cluster has no users yet: start its server");
        streams::find(&jetstream, Store::STREAM).await?.context(unknown)?;
        Store::open(&jetstream).await?.get(Directory::KEY).await?.context(unknown)
    }
}

fn fingerprint_of(setup: &Setup, login: &Login) -> Vec<u8> {
    wire::fingerprint(&setup.probe(&setup.state.nats_name(&login.nats_user()), &login.password))
}

async fn put_in_force(setup: &mut Setup, nats_user: &str, password: &str) -> Result<()> {
    setup.put_in_force(nats_user, password).await?.iter().for_each(|chore| warn!("{chore}"));
    Ok(())
}

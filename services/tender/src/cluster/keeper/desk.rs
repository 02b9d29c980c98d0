//! The changes that the keeper makes to the folder.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::UserName;
use bus_schema::internal::Directory;
use bus_schema::v1::SetUser;
use tender_cli::moments::now_ms;
use tender_client::Client;
use tender_runtime::{Bus, Store, streams};
use tracing::{info, warn};

use super::wire::Question;
use crate::cluster::setup::{INVITE_PREFIX, Kind, Pass, Setup, State, new_password};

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
        let node = setup.state.logins.get(asker).filter(|login| login.kind == Kind::LoginNode);
        match (question, asker.strip_prefix(INVITE_PREFIX), node.map(|it| it.name.clone())) {
            (Question::Join { name, held }, Some(token), _) => {
                let login = setup.state.join(token, name, held.as_deref(), now_ms())?;
                info!(token, login = login.nats_user(), "a machine has joined");
                put_in_force(&mut setup, &login.nats_user(), &login.password).await?;
                setup.env_text(&login, None)
            }
            (Question::Admit { account, groups }, _, Some(node)) => {
                let pass = self.admit(&mut setup, node, account, groups).await?;
                let state = &setup.state;
                let text = state.credentials(&state.url(), &pass.nats_user(), &pass.password);
                Ok(format!("{text}TENDER_USER={}\n", pass.user))
            }
            _ => bail!("this login may not ask that"),
        }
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

    /// Takes back the tokens that have expired, the passes that would not be given now, and the logins of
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
        if before != counts(&setup.state) {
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

async fn put_in_force(setup: &mut Setup, nats_user: &str, password: &str) -> Result<()> {
    setup.put_in_force(nats_user, password).await?.iter().for_each(|chore| warn!("{chore}"));
    Ok(())
}

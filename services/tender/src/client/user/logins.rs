//! `tender user add`, `set` and `remove`.

use anyhow::{Context, Result, ensure};
use bus_schema::UserName;
use bus_schema::v1::SetUser;

use super::access::Access;
use super::show::describe;
use crate::client::terminal::{print, say};
use crate::cluster::setup::{Kind, Login, Setup, make_stdout_private, new_password};

pub async fn add(access: &mut Access, kind: Kind, change: SetUser) -> Result<()> {
    let (setup, login) = (access.setup()?, Login::new(kind, change.name.clone())?);
    if let Some(old) = setup.state.logins.get(&login.nats_user()) {
        let (name, file) = (&old.name, setup.env_file(old));
        anyhow::bail!(
            "{name} exists already, with the credentials in {}: `tender user set` makes changes",
            file.display()
        );
    }
    // Settings go first, so that the login never works without them.
    if kind.is_person() {
        let row = access.client().await?.set_user(&change).await?;
        say(describe(&row)).await;
        access.setup()?.state.barred.remove(&row.account);
    }
    let setup = access.setup()?;
    setup.state.logins.insert(login.nats_user(), login.clone());
    put_in_force(setup, &login).await?;
    hand_over(setup, &login).await
}

/// With no folder to ask, a mistyped name would otherwise become a user.
pub async fn require_listed(access: &Access, name: &UserName) -> Result<()> {
    if access.folder.is_ok() {
        return Ok(());
    }
    let client = access.client().await?;
    ensure!(
        client.user() == name || client.users().await?.iter().any(|user| user.name == *name),
        "{}. To list a login that NATS has already, pass --new",
        unknown(Kind::User, name)
    );
    Ok(())
}

pub async fn set(access: &mut Access, kind: Kind, change: SetUser, renew: bool) -> Result<()> {
    let (name, user) = (&change.name, kind.nats_user(&change.name));
    if renew || !kind.is_person() {
        ensure!(renew, "all that can be set for a machine is --new-password");
        access.setup()?;
    }
    if let Ok(setup) = &access.folder {
        ensure!(setup.state.logins.contains_key(&user), unknown(kind, name));
        if renew || change.admin == Some(false) {
            spare_dev_admin(setup, &user)?;
        }
    }
    if kind.is_person() {
        say(describe(&access.client().await?.set_user(&change).await?)).await;
    }
    let setup = match &mut access.folder {
        _ if change.admin.is_none() && !renew => return Ok(()),
        Ok(setup) => setup,
        Err(why) => {
            say(format!("what NATS permits {name} has not changed: {why}")).await;
            return Ok(());
        }
    };
    let login = setup.state.logins.get_mut(&user).with_context(|| unknown(kind, name))?;
    if let Some(admin) = change.admin {
        login.kind = if admin { Kind::Admin } else { Kind::User };
    }
    if renew {
        login.password = new_password()?;
    }
    let login = login.clone();
    if renew {
        setup.state.revoke_passes(&login);
    }
    put_in_force(setup, &login).await?;
    if renew { hand_over(setup, &login).await } else { Ok(()) }
}

pub async fn remove(access: &mut Access, kind: Kind, name: &UserName) -> Result<()> {
    let user = kind.nats_user(name);
    let login = access.folder.as_ref().ok().and_then(|it| it.state.logins.get(&user)).cloned();
    if let Some(login) = &login {
        let setup = access.setup()?;
        ensure!(login.kind.is_person() == kind.is_person(), unknown(kind, name));
        spare_dev_admin(setup, &user)?;
        let is_needed =
            login.kind == Kind::Admin || (login.kind == Kind::Server && !setup.is_dev());
        let is_last = is_needed && setup.logins(login.kind).count() == 1;
        ensure!(
            !is_last,
            "{name} is the last of its kind, which the cluster needs: add another first"
        );
    } else if !kind.is_person() {
        access.setup()?;
        anyhow::bail!(unknown(kind, name));
    }
    // A cluster that is down must not keep a login alive.
    let ended =
        if kind.is_person() { end_work(access, name, login.is_some()).await } else { Ok(()) };
    if let (Ok(setup), Some(_), true) = (&mut access.folder, &login, kind.is_person()) {
        let passes = setup.state.passes.iter().filter(|pass| pass.user == *name);
        let accounts = Vec::from_iter(passes.map(|pass| pass.account.clone()));
        setup.state.barred.extend(accounts.into_iter().chain([name.to_string()]));
    }
    let Some(login) = login else {
        if let (Ok(()), Err(why)) = (&ended, &access.folder) {
            say(format!("Tender now refuses {name}, but NATS still lets them in, until a keeper revokes their login: {why}")).await;
        }
        return ended;
    };
    let setup = access.setup()?;
    setup.remove_login(&login)?;
    put_in_force(setup, &login).await?;
    say(format!("the credentials of {name} are revoked")).await;
    ended.context("their work goes on until you run this again")
}

async fn end_work(access: &mut Access, name: &UserName, has_login: bool) -> Result<()> {
    let client = access.client().await?;
    let row = client.users().await?.into_iter().find(|user| user.name == *name);
    ensure!(has_login || row.is_some(), unknown(Kind::User, name));
    client.remove_user(name).await?;
    if let Ok(setup) = &mut access.folder {
        setup.state.barred.extend(row.map(|row| row.account));
    }
    say(format!("any jobs and frameworks of {name} are being ended")).await;
    Ok(())
}

fn unknown(kind: Kind, name: &UserName) -> String {
    match kind {
        Kind::User | Kind::Admin => {
            format!(
                "there is no user {name}: `tender user list` shows them. A machine needs --agent, --server or --login"
            )
        }
        _ => format!("there is no {name} in the cluster's `{}` folder", kind.folder()),
    }
}

fn spare_dev_admin(setup: &Setup, user: &str) -> Result<()> {
    let is_needed = setup.state.dev_admin.as_ref().is_some_and(|admin| admin.as_str() == user);
    ensure!(!is_needed, "`tender dev` itself connects as {user}, so that login must stay as it is");
    Ok(())
}

async fn put_in_force(setup: &mut Setup, login: &Login) -> Result<()> {
    for chore in setup.put_in_force(&login.nats_user(), &login.password).await? {
        say(chore).await;
    }
    Ok(())
}

async fn hand_over(setup: &Setup, login: &Login) -> Result<()> {
    let kept = setup.env_file(login);
    make_stdout_private().with_context(|| format!("the login is only in {}", kept.display()))?;
    say(format!(
        "to use these lines, keep them in a private file and name it in TENDER_ENV_FILE; \
         {} has them too",
        kept.display()
    ))
    .await;
    print(setup.portable_env_text(login)?.trim_end()).await
}

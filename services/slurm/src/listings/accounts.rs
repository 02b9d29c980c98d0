//! `sacctmgr` and `sshare`, which only read. An account is a role, or a name in the operator's table.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::v1::RoleRow;
use bus_schema::{RoleName, quote};
use tender_client::Client;

use super::format::{Field, Table};
use crate::getopt::{FirstWord, Given};
use crate::site::Site;

/// An account that the caller may use.
#[derive(Clone)]
struct Association {
    user: String,
    account: String,
    default_account: String,
    is_admin: bool,
    cluster: String,
    qos: String,
    role: Option<RoleRow>,
}

fn of_role(it: &Association, cell: fn(&RoleRow) -> String) -> String {
    it.role.as_ref().map(cell).unwrap_or_default()
}

#[rustfmt::skip]
const FIELDS: &[Field<Association>] = &[
    Field::accounting("Account", 10, |it| it.account.clone()),
    Field::accounting("Admin", 9, |it| if it.is_admin { "Administrator" } else { "None" }.into()),
    Field::accounting("Cluster", 10, |it| it.cluster.clone()),
    Field { names: "DefaultAccount", ..Field::accounting("Def Acct", 10, |it| it.default_account.clone()) },
    Field::accounting("Partition", 10, |_| String::new()),
    Field::accounting("QOS", 20, |it| it.qos.clone()),
    Field::accounting("User", 10, |it| it.user.clone()),
    Field::accounting("RawShares", 10, |it| of_role(it, |role| role.weight.to_string())),
    Field::accounting("RawUsage", 11, |it| of_role(it, |role| (role.past_cpu_secs.as_millis() / 1000).to_string())),
    // Slurm's classic factor, which is a half for one who has used just their due.
    Field::accounting("FairShare", 10, |it| {
        let standing = it.role.as_ref().and_then(|role| role.standing).unwrap_or_default();
        format!("{:.6}", 0.5_f64.powf(standing.0 as f64 / 1000.0))
    }),
];
const NAMES: &[Field<String>] =
    &[Field { names: "Name Cluster", ..Field::accounting("Name", 10, String::clone) }];

fn qos_names(site: &Site) -> Vec<String> {
    let others = site.qos.keys().filter(|name| *name != "normal").cloned();
    ["normal".into()].into_iter().chain(others).collect()
}

async fn associations(site: &Site, user: Option<&str>) -> Result<Vec<Association>> {
    let client = Client::from_env().await?;
    let (me, roles) = (client.whoami().await?, client.roles().await?);
    ensure!(
        user.is_none_or(|user| user == me.name.as_str() || user == me.account),
        "Tender tells you only your own accounts; an administrator has `tender user list`"
    );
    let is_open =
        |role: &RoleName| me.admin || me.open || me.roles.iter().any(|it| role.is_within(it));
    let own = me
        .roles
        .iter()
        .chain(roles.iter().map(|row| &row.name))
        .map(|role| (role.to_string(), role));
    let mapped = site
        .accounts
        .iter()
        .map(|(name, it)| (name.clone(), it.role.as_ref().unwrap_or(&me.default_role)));
    let accounts: std::collections::BTreeMap<_, _> =
        own.chain(mapped).filter(|(_, role)| is_open(role)).collect();
    let association = |(account, role): (String, &RoleName)| Association {
        user: me.name.to_string(),
        account,
        default_account: me.default_role.to_string(),
        is_admin: me.admin,
        cluster: site.cluster().into(),
        qos: qos_names(site).join(","),
        role: roles.iter().find(|row| row.name == *role).cloned(),
    };
    Ok(accounts.into_iter().map(association).collect())
}

pub async fn sacctmgr(words: &[String]) -> Result<()> {
    let known = [
        "s associations",
        "i immediate",
        "n noheader",
        "p parsable",
        "P parsable2",
        "Q quiet",
        "r readonly",
    ];
    let (given, site) = (Given::read(&known, words, FirstWord::IsOneOfMany)?, Site::load()?);
    let lower: Vec<_> = given.words.iter().map(|word| word.to_lowercase()).collect();
    let [verb, entity, ..] = &lower[..] else {
        bail!("give a command, as in `sacctmgr show user`")
    };
    ensure!(
        ["list", "show"].contains(&verb.as_str()),
        "Tender's sacctmgr only lists: `tender user` and `tender role` make changes"
    );
    let (mut format, mut user, mut account) = (None, None, None);
    for word in &given.words[2..] {
        let (key, value) = word.split_once('=').unwrap_or(("name", word));
        match key.to_lowercase().trim_end_matches('s') {
            _ if ["where", "withassoc"].contains(&word.to_lowercase().as_str()) => {}
            "format" => format = Some(value),
            "user" => user = Some(value),
            "name" if entity.starts_with("user") => user = Some(value),
            "name" | "account" => account = Some(value),
            "cluster" if value == site.cluster() => {}
            _ => bail!("Tender does not support the condition {}", quote(word)),
        }
    }
    let is_entity = |name: &str| entity.len() > 2 && name.starts_with(entity.as_str());
    if is_entity("qos") || is_entity("clusters") {
        let mut names =
            if is_entity("qos") { qos_names(&site) } else { vec![site.cluster().into()] };
        names.retain(|name| account.is_none_or(|it| it == name));
        return Table::of_accounting(NAMES, format.unwrap_or("Name"), &given)?
            .print(&names, &given)
            .await;
    }
    let is_brief =
        is_entity("users") && !given.has("associations") && !lower.contains(&"withassoc".into());
    let usual = [
        ("accounts", "Account"),
        ("associations", "Cluster,Account,User,Partition,QOS"),
        ("users", "User,DefaultAccount,Admin,Account"),
    ];
    let usual = usual.into_iter().find(|(name, _)| is_entity(name));
    let (_, usual) = usual.with_context(|| format!("Tender has no {} to list", quote(entity)))?;
    let mut rows = associations(&site, user).await?;
    rows.retain(|row| {
        account.is_none_or(|it| it == row.account)
            && (!is_brief || row.account == row.default_account)
    });
    Table::of_accounting(FIELDS, format.unwrap_or(usual), &given)?.print(&rows, &given).await
}

pub async fn sshare(words: &[String]) -> Result<()> {
    #[rustfmt::skip]
    let known = ["A accounts=", "a all", "o format=", "l long", "n noheader", "p parsable", "P parsable2", "u users=", "U Users"];
    let given = Given::read(&known, words, FirstWord::IsOneOfMany)?;
    let format = given.get("format").unwrap_or("Account%-20,User,RawShares,RawUsage,FairShare");
    let mut rows = associations(&Site::load()?, given.get("users")).await?;
    rows.retain(|row| given.allows("accounts", &row.account));
    Table::of_accounting(FIELDS, format, &given)?.print(&rows, &given).await
}

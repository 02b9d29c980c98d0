//! `tender user list` and `tender whoami`.

use anyhow::Result;
use bus_schema::RoleName;
use bus_schema::v1::UserRow;
use tender_client::Client;

use crate::client::connect;
use crate::client::list::Format;
use crate::client::terminal::{print, printable, printable_json, say};

const OPEN: &str = "this cluster is open: it keeps no list of users, so anyone whom NATS lets in may \
                    use and change every role; `tender user set NAME --admin true` ends that";

fn roles(any: bool, roles: &[RoleName]) -> String {
    if any {
        "any".into()
    } else {
        roles.iter().map(RoleName::as_str).collect::<Vec<_>>().join(",")
    }
}

pub fn describe(user: &UserRow) -> String {
    let UserRow { name, default_role, account, admin, .. } = user;
    let (title, roles) =
        (if *admin { "administrator" } else { "user" }, roles(*admin, &user.roles));
    format!("{title} {name}: default role {default_role}, roles {roles}, account {account}")
}

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let rows = client.users().await?;
    if rows.is_empty() && client.whoami().await?.open {
        say(OPEN).await;
    }
    format
        .show::<UserRow>(
            &rows,
            &[
                ("NAME", &|user| user.name.to_string()),
                ("ADMIN", &|user| if user.admin { "yes" } else { "no" }.into()),
                ("DEFAULT ROLE", &|user| user.default_role.to_string()),
                ("ROLES", &|user| roles(user.admin, &user.roles)),
                ("ACCOUNT", &|user| user.account.clone()),
            ],
            &[],
        )
        .await
}

pub async fn whoami(json: bool) -> Result<()> {
    let caller = connect().await?.whoami().await?;
    if caller.open {
        say(OPEN).await;
    }
    if json {
        return print(printable_json(&serde_json::to_string(&caller)?)).await;
    }
    let lines = [
        format!("user           {}", caller.name),
        format!("administrator  {}", if caller.admin { "yes" } else { "no" }),
        format!("default role   {}", caller.default_role),
        format!("roles          {}", roles(caller.admin || caller.open, &caller.roles)),
        format!("Unix account   {}", printable(&caller.account)),
    ];
    print(lines.join("\n")).await
}

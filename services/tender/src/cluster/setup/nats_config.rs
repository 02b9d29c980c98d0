//! The files of one nats-server.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::{CA_FILE, Host, NATS_HOSTS_LOGIN, State, files, permissions, write_private};

pub const MAIN_FILE: &str = "nats.conf";
pub const USERS_FILE: &str = "users.conf";
pub const LOCAL_FILE: &str = "local.conf";
const REWRITTEN: &str = "# Tender rewrites this file. Your own settings go into local.conf.";
/// nats-server takes both spellings, but a second block spelt as the one in local.conf would replace it.
const SYNC: &str = "JetStream { sync_interval: always }";
const ROUTE_USER: &str = "route";

pub fn write(state: &State, host: &Host, dir: &Path) -> Result<()> {
    files::make_folder(dir, files::PRIVATE)?;
    write_private(&dir.join(USERS_FILE), &users(state)?)?;
    let mut text = format!("{REWRITTEN}\ninclude {USERS_FILE}\n{SYNC}\n");
    if state.dev_admin.is_none() {
        text += &settings(state, host, dir)?;
        // Its follower signals this very server, which must be up by then.
        let name = if host.is_loopback() { &host.name } else { "127.0.0.1" };
        let url = state.url_of(&Host { name: name.into(), ..host.clone() });
        let env = state.credentials(&url, NATS_HOSTS_LOGIN, &state.route_password);
        write_private(&dir.join("env"), &env)?;
    } else {
        // A reload switches JetStream off if only a flag had switched it on.
        text += "jetstream { store_dir: \".\" }\n";
    }
    write_private(&dir.join(MAIN_FILE), &text)
}

/// The operator's file, which is written only once.
pub fn begin_local(dir: &Path, store: &Path) -> Result<()> {
    let path = dir.join(LOCAL_FILE);
    if path.exists() {
        return Ok(());
    }
    let text = format!(
        "# Your own settings. Tender never changes this file.\njetstream {{\n  store_dir: {}\n}}\n",
        quoted(store)
    );
    write_private(&path, &text)
}

fn quoted(path: &Path) -> Value {
    path.to_string_lossy().into()
}

pub fn users(state: &State) -> Result<String> {
    let mut text = format!("{REWRITTEN}\nauthorization {{\n  timeout: 10\n  users: [\n");
    for (user, password, rights) in state.nats_users() {
        let mut entry = json!({"user": user, "password": password});
        if let Some(permissions) = permissions::of(&user, rights, state)? {
            entry["permissions"] = permissions;
        }
        text += &format!("    {entry}\n");
    }
    Ok(text + "  ]\n}\n")
}

fn settings(state: &State, host: &Host, dir: &Path) -> Result<String> {
    let mut tls = Vec::new();
    if let Some(authority) = &state.tls {
        let own = authority.of_host(&host.name)?;
        let mut lines = Vec::new();
        for (setting, file, text) in [
            ("ca_file", CA_FILE, authority.certificate()),
            ("cert_file", "cert.pem", &own.certificate),
            ("key_file", "key.pem", &own.key),
        ] {
            write_private(&dir.join(file), text)?;
            lines.push(format!("  {setting}: {}", quoted(&dir.join(file))));
        }
        tls = [vec!["tls {".into()], lines, vec!["  timeout: 10".into(), "}".into()]].concat();
    }
    let interface = format!("host: \"{}\"", host.interface());
    let mut lines = vec![
        format!("server_name: \"{}\"", host.id().replace('.', "_")),
        interface.clone(),
        format!("port: {}", host.port),
    ];
    lines.extend(tls.clone());
    if state.hosts.len() > 1 {
        let password = &state.route_password;
        let route = |peer: &Host| {
            format!("  \"nats-route://{ROUTE_USER}:{password}@{}\"", peer.route_address())
        };
        let mut cluster = vec![
            "name: tender".into(),
            interface,
            format!("port: {}", host.route_port),
            // Clients know every host, by the name that is in its certificate.
            "no_advertise: true".into(),
            format!(
                "authorization {{ user: {ROUTE_USER}, password: \"{password}\", timeout: 10 }}"
            ),
            "routes: [".into(),
        ];
        cluster.extend(state.hosts.iter().map(route));
        cluster.push("]".into());
        cluster.extend(tls);
        lines.push("cluster {".into());
        lines.extend(cluster.iter().map(|line| format!("  {line}")));
        lines.push("}".into());
    }
    lines.push(format!("include {LOCAL_FILE}\n"));
    Ok(lines.join("\n"))
}

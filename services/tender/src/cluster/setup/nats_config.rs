//! The files of one nats-server.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tender_runtime::Store;

use super::{CA_FILE, Host, NATS_HOSTS_LOGIN, State, files, permissions, write_private};

pub const MAIN_FILE: &str = "nats.conf";
pub const USERS_FILE: &str = "users.conf";
pub const LOCAL_FILE: &str = "local.conf";
const REWRITTEN: &str = "# Tender rewrites this file. Your own settings go into local.conf.";
/// nats-server takes both spellings, but a second block spelt as the one in local.conf would replace it.
const SYNC: &str = "JetStream { sync_interval: always }";
const ROUTE_USER: &str = "route";
const CLUSTER: &str = "cluster {";
pub const DEFAULT_STORE: &str = "/var/lib/tender-nats";
pub const LONE_STORE: &str = "jetstream-alone";

pub type HostFiles = BTreeMap<String, String>;

/// A host's files by name, for the folder `dir`. `users` is the same for all hosts.
pub fn files(state: &State, host: &Host, dir: &Path, users: &str) -> Result<HostFiles> {
    let mut files = HostFiles::from([(USERS_FILE.into(), users.into())]);
    let mut text = format!("{REWRITTEN}\ninclude {USERS_FILE}\n{SYNC}\n");
    if state.dev_admin.is_none() {
        text += &settings(state, host, dir, &mut files)?;
        // Its follower takes the first address for that of the server which it signals.
        let name = if host.is_loopback() { &host.name } else { "127.0.0.1" };
        let own = Host { name: name.into(), ..host.clone() };
        let hosts = [&own].into_iter().chain(state.hosts.iter().filter(|it| *it != host));
        let url = Vec::from_iter(hosts.map(|it| state.url_of(it))).join(",");
        let login = state.nats_name(NATS_HOSTS_LOGIN);
        files.insert("env".into(), state.credentials(&url, &login, &state.route_password));
    } else {
        // A reload switches JetStream off if only a flag had switched it on.
        text += "jetstream { store_dir: \".\" }\n";
    }
    files.insert(MAIN_FILE.into(), text);
    Ok(files)
}

pub fn write(dir: &Path, files: &HostFiles) -> Result<()> {
    files::make_folder(dir, files::PRIVATE)?;
    files.iter().try_for_each(|(name, text)| write_private(&dir.join(name), text))
}

/// Where the server of this folder keeps its data, if `local.conf` says so in the usual way.
pub fn store_of(dir: &Path) -> Result<Option<PathBuf>> {
    let path = dir.join(LOCAL_FILE);
    let text =
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let value = text.lines().find_map(|line| line.trim().strip_prefix("store_dir"));
    let words = value.and_then(|value| shlex::split(value.trim_start_matches([':', '=', ' '])));
    Ok(words.and_then(|words| Some(Path::new(words.first()?).join("jetstream"))))
}

/// Whether a lone server has kept a cluster's data there.
pub fn is_lone(store: &Path) -> bool {
    store.join("$G/streams").join(Store::STREAM).exists() && !store.join("$SYS/_js_").exists()
}

/// For a server that is about to start. As one of several, it would delete what it had stored alone.
pub fn spare_lone_store(dir: &Path) -> Result<()> {
    if fs::read_to_string(dir.join(MAIN_FILE))?.lines().any(|line| line == CLUSTER)
        && let Some(store) = store_of(dir)?.filter(|store| is_lone(store))
    {
        let aside = store.with_file_name(LONE_STORE);
        fs::rename(&store, &aside)
            .with_context(|| format!("cannot move {} to {}", store.display(), aside.display()))?;
    }
    Ok(())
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

fn settings(state: &State, host: &Host, dir: &Path, files: &mut HostFiles) -> Result<String> {
    let mut tls = Vec::new();
    if let Some(authority) = &state.tls {
        let own = authority.of_host(&host.name)?;
        let mut lines = Vec::new();
        for (setting, file, text) in [
            ("ca_file", CA_FILE, &authority.certificates().collect()),
            ("cert_file", "cert.pem", &own.certificate),
            ("key_file", "key.pem", &own.key),
        ] {
            files.insert(file.into(), String::clone(text));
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
    // A new cluster of NATS 2.15 elects no leader until it has heard all that its routes name.
    let is_joining = state.joining.contains(host);
    let peers = if is_joining { &state.joining } else { &state.hosts };
    if is_joining || peers.len() > 1 {
        let password = state.routes_password();
        let route = |peer: &Host| {
            format!("  \"nats-route://{ROUTE_USER}:{password}@{}\"", peer.route_address())
        };
        let mut cluster = vec![
            "name: tender".into(),
            interface,
            format!("port: {}", host.route_port),
            // Clients know every host, by the name that is in its certificate.
            "no_advertise: true".into(),
            // Peers that hear of it from others would otherwise try an address that its certificate lacks.
            format!("advertise: \"{}\"", host.route_address()),
            // While it negotiates that, 2.10 sometimes makes a route that works in only one direction.
            "compression: off".into(),
            format!(
                "authorization {{ user: {ROUTE_USER}, password: \"{password}\", timeout: 10 }}"
            ),
            "routes: [".into(),
        ];
        cluster.extend(peers.iter().map(route));
        cluster.push("]".into());
        cluster.extend(tls);
        lines.push(CLUSTER.into());
        lines.extend(cluster.iter().map(|line| format!("  {line}")));
        lines.push("}".into());
    }
    lines.push(format!("include {LOCAL_FILE}\n"));
    Ok(lines.join("\n"))
}

//! Where the cluster is and who we are, read as the `nats` tool reads them.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs, io};

use async_nats::{ConnectOptions, ServerAddr};
use bus_schema::internal::without_generation;
use bus_schema::{UserName, quote};
use serde::Deserialize;

use crate::origin::{Latest, Origin};

/// Settings that are missing, unreadable or at odds. The message says which, and what to do.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(pub(crate) String);

/// How to reach a cluster's NATS servers. If it came from a file or from the login service, a client asks
/// that again whenever it connects.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Connection {
    /// One address, or several joined by commas.
    pub url: String,
    pub nats_user: Option<String>,
    pub password: Option<String>,
    pub token: Option<String>,
    /// A file with a JWT and its seed.
    pub creds: Option<PathBuf>,
    /// A file with an NKey seed.
    pub nkey: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    /// The same certificate itself, in base64, for where that file is out of reach. Several are joined by commas.
    pub inline_ca: Option<String>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// Names the user when `nats_user` does not.
    pub tender_user: Option<String>,
    /// For a server: who administers the cluster if it has no users yet, joined by commas.
    pub admins: Option<String>,
    pub(crate) origin: Origin,
}

/// Looks up one setting.
type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn process_variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn xdg_dir(lookup: Lookup<'_>, variable: &str, in_home: &str) -> Result<PathBuf, SettingsError> {
    let absolute = |name| lookup(name).map(PathBuf::from).filter(|path| path.is_absolute());
    absolute(variable).or_else(|| Some(absolute("HOME")?.join(in_home))).ok_or_else(|| {
        SettingsError(format!("neither {variable} nor HOME names a folder: set one of them"))
    })
}

fn dev_dir(lookup: Lookup<'_>) -> Result<PathBuf, SettingsError> {
    Ok(xdg_dir(lookup, "XDG_STATE_HOME", ".local/state")?.join("tender/dev"))
}

/// The folder that `tender dev` uses when given none: `~/.local/state/tender/dev`.
pub fn default_dev_dir() -> Result<PathBuf, SettingsError> {
    dev_dir(&process_variable)
}

fn unreadable(what: &str, path: &Path, cause: impl fmt::Display) -> SettingsError {
    SettingsError(format!("cannot read {what} {}: {cause}", path.display()))
}

impl Connection {
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    #[must_use]
    pub fn with_password(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { nats_user: Some(user.into()), password: Some(password.into()), ..self }
    }

    /// The way to the same cluster for someone else's password. None of our credentials can vouch for them.
    #[doc(hidden)]
    pub fn for_visitor(&self, nats_user: &str, password: impl Into<String>) -> Self {
        let bare = |address: &str| match (address.split_once("://"), address.rsplit_once('@')) {
            (Some((scheme, _)), Some((_, host))) => format!("{scheme}://{host}"),
            (None, Some((_, host))) => host.to_owned(),
            _ => address.to_owned(),
        };
        let Self { ca, inline_ca, origin, .. } = self.clone();
        let url = Vec::from_iter(self.url.split(',').map(bare)).join(",");
        let tender_user = Some(without_generation(nats_user).into());
        Self { url, ca, inline_ca, tender_user, origin: origin.for_visitor(), ..Self::default() }
            .with_password(nats_user, password)
    }

    /// From the `NATS_*` variables, over the file that `TENDER_ENV_FILE` names. With none set, the
    /// `tender dev` cluster in the default folder, or else the cluster that this machine has joined.
    pub fn from_env() -> Result<Self, SettingsError> {
        Self::discover(&process_variable)
    }

    /// From an `env` file that `tender dev`, `tender init` or `tender user add` wrote.
    pub fn from_env_file(path: &Path) -> Result<Self, SettingsError> {
        let text = fs::read_to_string(path).map_err(|cause| unreadable("the file", path, cause))?;
        Self::from_env_text(&text, path)
    }

    #[doc(hidden)]
    pub fn from_env_text(text: &str, path: &Path) -> Result<Self, SettingsError> {
        let lines = crate::env_file::parse(text).map_err(|line| {
            unreadable("the file", path, format!("line {line} has an unclosed quote or escape"))
        })?;
        let mut found = Self::default().overlaid(&|name| lines.get(name).cloned());
        if found.url.is_empty() {
            return Err(SettingsError(format!("{} has no NATS_URL line", path.display())));
        }
        // The two may have been copied to another folder together.
        if let Some(ca) = found.ca.as_mut().filter(|ca| !ca.exists())
            && let Some(beside) = ca.file_name().map(|name| path.with_file_name(name))
            && beside.exists()
        {
            *ca = beside;
        }
        Ok(found.coming_from(path))
    }

    fn discover(lookup: Lookup<'_>) -> Result<Self, SettingsError> {
        let lookup: Lookup<'_> = &|name| lookup(name).filter(|value| !value.is_empty());
        let context = lookup("NATS_CONTEXT");
        let base = match lookup("TENDER_ENV_FILE") {
            Some(file) => Some(Self::from_env_file(Path::new(&file))?),
            None => context.as_deref().map(|name| Self::from_context(name, lookup)).transpose()?,
        };
        let found = base.unwrap_or_default().overlaid(lookup);
        if !found.url.is_empty() {
            return Ok(found);
        }
        let only_names_user = Self { tender_user: found.tender_user.clone(), ..Self::default() };
        if context.is_some() || found != only_names_user {
            return Err(SettingsError(
                "the NATS settings name no server: set NATS_URL, or unset the other NATS_* \
                 variables to use the `tender dev` cluster"
                    .into(),
            ));
        }
        let file = dev_dir(lookup).map(|dir| dir.join("env"));
        if !file.as_ref().is_ok_and(|file| file.exists())
            && let Some(found) = crate::site::connection()
        {
            return found;
        }
        let file = file?;
        match fs::metadata(&file) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(SettingsError(format!(
                "no cluster was found: start one with `tender dev`, run a single job with \
                 `tender run --local`, or set NATS_URL (looked for {})",
                file.display()
            ))),
            _ => Self::from_env_file(&file),
        }
    }

    fn overlaid(self, lookup: Lookup<'_>) -> Self {
        let path = |name| lookup(name).map(PathBuf::from);
        Self {
            url: lookup("NATS_URL").unwrap_or(self.url),
            nats_user: lookup("NATS_USER").or(self.nats_user),
            password: lookup("NATS_PASSWORD").or(self.password),
            token: self.token,
            creds: path("NATS_CREDS").or(self.creds),
            nkey: path("NATS_NKEY").or(self.nkey),
            ca: path("NATS_CA").or(self.ca),
            inline_ca: lookup("TENDER_CA").or(self.inline_ca),
            cert: path("NATS_CERT").or(self.cert),
            key: path("NATS_KEY").or(self.key),
            tender_user: lookup("TENDER_USER").or(self.tender_user),
            admins: lookup("TENDER_ADMINS").or(self.admins),
            origin: self.origin,
        }
    }

    fn from_context(name: &str, lookup: Lookup<'_>) -> Result<Self, SettingsError> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Context {
            url: String,
            user: String,
            password: String,
            token: String,
            creds: String,
            nkey: String,
            ca: String,
            cert: String,
            key: String,
        }
        let file = match Path::new(name) {
            path if path.is_absolute() => path.to_owned(),
            _ => xdg_dir(lookup, "XDG_CONFIG_HOME", ".config")?
                .join(format!("nats/context/{name}.json")),
        };
        let what = "the NATS_CONTEXT file";
        let bytes = fs::read(&file).map_err(|cause| unreadable(what, &file, cause))?;
        let context: Context =
            serde_json::from_slice(&bytes).map_err(|cause| unreadable(what, &file, cause))?;
        let text = |value: String| Some(value).filter(|value| !value.is_empty());
        let path = |value: String| match (value.strip_prefix("~/"), lookup("HOME")) {
            (Some(rest), Some(home)) => Some(Path::new(&home).join(rest)),
            _ => text(value).map(PathBuf::from),
        };
        Ok(Self {
            url: context.url,
            nats_user: text(context.user),
            password: text(context.password),
            token: text(context.token),
            creds: path(context.creds),
            nkey: path(context.nkey),
            ca: path(context.ca),
            cert: path(context.cert),
            key: path(context.key),
            ..Self::default()
        })
    }

    /// What to give to [`ConnectOptions::connect`].
    pub fn servers(&self) -> Result<Vec<ServerAddr>, SettingsError> {
        let read = |address: &str| {
            address.trim().parse().map_err(|cause| {
                let address = quote(without_secret(address));
                SettingsError(format!("{address} is not an address like nats://HOST:4222: {cause}"))
            })
        };
        self.url.split(',').map(read).collect()
    }

    /// The addresses with no password in them, for messages.
    pub fn address(&self) -> String {
        self.url.split(',').map(without_secret).collect::<Vec<_>>().join(",")
    }

    /// The NATS user and password, which the URL may hold too.
    pub(crate) fn login(&self) -> Result<(Option<String>, Option<String>), SettingsError> {
        let servers = self.servers()?;
        let in_url =
            servers.iter().find_map(|server| Some((server.username()?, server.password()?)));
        let (user, password) =
            in_url.map(|(user, word)| (user.to_owned(), word.to_owned())).unzip();
        Ok((self.nats_user.clone().or(user), self.password.clone().or(password)))
    }

    /// The user that requests speak for.
    pub fn user(&self) -> Result<UserName, SettingsError> {
        let names = [self.login()?.0, self.tender_user.clone()];
        let mut problem = "neither NATS_USER nor TENDER_USER is set".to_owned();
        for name in names.into_iter().flatten() {
            match name.parse() {
                Ok(user) => return Ok(user),
                Err(cause) => problem = format!("{cause}"),
            }
        }
        Err(SettingsError(format!("{problem}; set TENDER_USER to your user name in the cluster")))
    }

    /// Credentials and TLS. Timeouts, callbacks and the inbox prefix are left to the caller.
    pub fn options(&self) -> Result<ConnectOptions, SettingsError> {
        let read = |what, path| fs::read_to_string(path).map_err(|e| unreadable(what, path, e));
        let latest = Latest::of(self);
        let mut options = latest.options();
        match self.login()? {
            (Some(user), Some(password)) => options = options.user_and_password(user, password),
            (None, Some(_)) => {
                return Err(SettingsError("NATS_PASSWORD is set, but NATS_USER is not".into()));
            }
            (_, None) => {}
        }
        if let Some(token) = &self.token {
            options = options.token(token.clone());
        }
        if let Some(path) = &self.creds {
            let what = "the NATS_CREDS file";
            options = options
                .credentials(&read(what, path)?)
                .map_err(|cause| unreadable(what, path, cause))?;
        }
        if let Some(path) = &self.nkey {
            let what = "the NATS_NKEY file";
            let text = read(what, path)?;
            let seed = text.lines().map(str::trim).find(|line| line.starts_with("SU"));
            let seed = seed.ok_or_else(|| unreadable(what, path, "it holds no user seed"))?;
            options = options.nkey(seed.to_owned());
        }
        let ca = self.ca.as_ref().map(|path| read("the NATS_CA file", path).map(|_| path.clone()));
        match (ca, &self.inline_ca) {
            (Some(Err(_)) | None, Some(_)) if self.cert.is_none() => {
                options =
                    options.tls_client_config(crate::trust::config(&latest)?).require_tls(true);
            }
            (Some(path), _) => options = options.add_root_certificates(path?).require_tls(true),
            (None, _) => {}
        }
        match (&self.cert, &self.key) {
            (Some(cert), Some(key)) => {
                read("the NATS_CERT file", cert)?;
                read("the NATS_KEY file", key)?;
                Ok(options.add_client_certificate(cert.clone(), key.clone()).require_tls(true))
            }
            (None, None) => Ok(options),
            _ => Err(SettingsError("set both NATS_CERT and NATS_KEY, or neither".into())),
        }
    }
}

/// It also ends where a mistake may have joined the next setting to it.
fn without_secret(address: &str) -> &str {
    let host = address.rsplit_once('@').map_or(address, |(_, host)| host).trim();
    host.split(['=', '\n', '\r']).next().unwrap_or_default()
}

/// Leaves out the secrets.
impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("address", &self.address())
            .field("nats_user", &self.nats_user)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn discover(home: &Path, variables: &[(&str, &str)]) -> Result<Connection, SettingsError> {
        Connection::discover(&|name| match name {
            "HOME" => Some(home.display().to_string()),
            _ => variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()),
        })
    }

    fn write(path: PathBuf, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn the_dev_cluster_is_used_only_when_nothing_is_set() {
        let home = tempfile::tempdir().unwrap();
        assert!(discover(home.path(), &[]).unwrap_err().0.contains("`tender dev`"));
        let text = "NATS_URL=nats://127.0.0.1:1\nNATS_USER=ann\nNATS_PASSWORD=a=b\n";
        write(home.path().join(".local/state/tender/dev/env"), text);
        let dev = Connection::new("nats://127.0.0.1:1").with_password("ann", "a=b");
        assert_eq!(discover(home.path(), &[("NATS_URL", "")]), Ok(dev));
        assert!(discover(home.path(), &[("NATS_USER", "bob")]).unwrap_err().0.contains("NATS_URL"));
    }

    #[test]
    fn variables_override_a_context() {
        let home = tempfile::tempdir().unwrap();
        let text = r#"{"url": "nats://127.0.0.1:1", "user": "ann", "creds": "~/c", "ca": ""}"#;
        write(home.path().join(".config/nats/context/lab.json"), text);
        let found =
            discover(home.path(), &[("NATS_CONTEXT", "lab"), ("NATS_USER", "bob")]).unwrap();
        assert_eq!(found.user().unwrap().as_str(), "bob");
        assert_eq!((&found.creds, &found.ca), (&Some(home.path().join("c")), &None));
        assert!(found.options().unwrap_err().0.contains("NATS_CREDS"));
    }

    #[test]
    fn a_damaged_context_is_refused_or_read() {
        let home = tempfile::tempdir().unwrap();
        let text = r#"{"url": "nats://ann:pw@127.0.0.1:1", "user": "ann", "creds": "~/c"}"#;
        tender_damage::Damage::default().seeds(500).text(&[text], |text| {
            write(home.path().join(".config/nats/context/lab.json"), text);
            discover(home.path(), &[("NATS_CONTEXT", "lab")]).is_ok_and(|it| it.user().is_ok())
        });
    }

    #[test]
    fn a_file_is_followed_but_not_over_variables_nor_to_another_user() {
        let home = tempfile::tempdir().unwrap();
        let file = home.path().join("env");
        let save = |text: &str| write(file.clone(), &text.replace(' ', "\n"));
        save("NATS_URL=a NATS_USER=ann NATS_PASSWORD=old TENDER_CA=old");
        let with = |name, value| {
            discover(home.path(), &[("TENDER_ENV_FILE", file.to_str().unwrap()), (name, value)])
        };
        let (plain, own) =
            (with("NATS_URL", "mine").unwrap(), with("NATS_PASSWORD", "mine").unwrap());
        let visitor = plain.for_visitor("ann", "old");
        let now = |it: &Connection| {
            let now = it.current().unwrap();
            [now.url, now.password.unwrap(), now.inline_ca.unwrap()].join(" ")
        };
        save("NATS_URL=b NATS_USER=ann+1 TENDER_USER=ann NATS_PASSWORD=new TENDER_CA=new");
        assert_eq!(
            [&plain, &own, &visitor].map(now),
            ["mine new new", "b mine new", "mine old new"]
        );
        assert_eq!(plain.current().unwrap().user().unwrap().as_str(), "ann");
        save("NATS_URL=b NATS_USER=bob NATS_PASSWORD=new TENDER_CA=new");
        assert_eq!(now(&plain), "mine old new");
    }

    #[test]
    fn a_visitor_borrows_none_of_our_secrets() {
        let mut own = Connection::new("tls://s:pw@a:1,s:pw@b:2,nats://c").with_password("s", "pw");
        (own.token, own.inline_ca) = (Some("t".into()), Some("authority".into()));
        [own.creds, own.nkey, own.cert, own.key] = ["a"; 4].map(|it| Some(it.into()));
        let mut theirs = Connection::new("tls://a:1,b:2,nats://c").with_password("ann+1", "hers");
        (theirs.tender_user, theirs.inline_ca) = (Some("ann".into()), own.inline_ca.clone());
        assert_eq!(own.for_visitor("ann+1", "hers"), theirs);
    }

    #[test]
    fn a_password_in_the_url_is_used_and_never_shown() {
        let connection = Connection::new("nats://ann:secret@127.0.0.1:1");
        assert_eq!(connection.user().unwrap().as_str(), "ann");
        assert!(!format!("{connection:?}").contains("secret"));
    }
}

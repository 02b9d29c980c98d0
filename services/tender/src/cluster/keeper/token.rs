//! A token as people copy it: one word that has the cluster's addresses and authority, and a login.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use tender_client::Connection;

use super::wire::digest;
use crate::cluster::setup::{INVITE_PREFIX, Kind};

const KINDS: [(Kind, &str); 4] = [
    (Kind::Agent, "agent"),
    (Kind::Server, "server"),
    (Kind::LoginNode, "login"),
    (Kind::NatsHost, "nats"),
];

#[derive(Debug, PartialEq)]
pub struct Token {
    pub kind: Kind,
    pub id: String,
    pub password: String,
    pub url: String,
    /// Empty if the cluster has no TLS.
    pub inline_ca: String,
}

pub fn word_for(kind: Kind) -> &'static str {
    KINDS.iter().find(|it| it.0 == kind).map_or("", |it| it.1)
}

fn check(text: &str) -> String {
    digest(text).iter().take(4).map(|byte| format!("{byte:02x}")).collect()
}

impl Token {
    pub fn connection(&self) -> Connection {
        let user = format!("{INVITE_PREFIX}{}", self.id);
        let mut connection = Connection::new(&self.url).with_password(user, &self.password);
        connection.inline_ca = Some(self.inline_ca.clone()).filter(|it| !it.is_empty());
        connection
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, id, password, url, inline_ca } = self;
        let text = format!("{}%{id}%{password}%{url}%{inline_ca}", word_for(*kind));
        write!(f, "{text}%{}", check(&text))
    }
}

impl FromStr for Token {
    type Err = anyhow::Error;

    /// A terminal or a mail program may have broken it into lines.
    fn from_str(text: &str) -> Result<Self> {
        const DAMAGED: &str = "that is not a whole token: copy all that `tender invite` printed";
        let text = text.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "");
        let (text, sum) = text.rsplit_once('%').unwrap_or_default();
        ensure!(check(text) == sum, DAMAGED);
        let parts = Vec::from_iter(text.split('%').map(String::from));
        let Ok([word, id, password, url, inline_ca]) = <[String; 5]>::try_from(parts) else {
            bail!(DAMAGED)
        };
        let Some(&(kind, _)) = KINDS.iter().find(|it| it.1 == word) else { bail!(DAMAGED) };
        Ok(Self { kind, id, password, url, inline_ca })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_being_wrapped_and_is_never_misread() {
        let [id, password, url, inline_ca] =
            ["1f", "secret", "tls://a:1,tls://[::1]:2", "AB+/cd=="].map(String::from);
        let token = Token { kind: Kind::LoginNode, id, password, url, inline_ca };
        let text = token.to_string();
        for at in 0..text.len() {
            let (start, rest) = text.split_at(at);
            assert_eq!(format!("\u{feff}{start}\r\n  {rest}\n").parse::<Token>().unwrap(), token);
            assert!(start.parse::<Token>().is_err());
            assert!(format!("{start}{}", &rest[1..]).parse::<Token>().is_err());
        }
    }
}

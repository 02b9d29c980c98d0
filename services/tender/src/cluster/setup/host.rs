//! Where one nats-server listens.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const DEFAULT_PORT: u16 = 4222;
/// As NATS' own 4222 and 6222.
const ROUTE_PORT_OFFSET: u16 = 2000;
const MAX_NAME_BYTES: usize = 240;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// A DNS name or an IP address.
    pub name: String,
    pub port: u16,
    /// For the other nats-servers.
    pub route_port: u16,
}

impl Host {
    /// Names its folder, and the server among its peers.
    pub fn id(&self) -> String {
        let name = self.name.replace(':', "_");
        if self.port == DEFAULT_PORT { name } else { format!("{name}-{}", self.port) }
    }

    pub fn short_name(&self) -> &str {
        self.name.split('.').next().unwrap_or_default()
    }

    /// What to bind. A name may stand for an address that the machine itself does not have.
    pub fn interface(&self) -> &str {
        match self.name.parse::<IpAddr>() {
            Ok(address) if address.is_loopback() => &self.name,
            Ok(IpAddr::V6(_)) => "::",
            _ if self.name == "localhost" => "127.0.0.1",
            _ => "0.0.0.0",
        }
    }

    pub fn is_loopback(&self) -> bool {
        self.interface().parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }

    pub fn route_address(&self) -> String {
        Self { port: self.route_port, ..self.clone() }.to_string()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port, .. } = self;
        if name.contains(':') { write!(f, "[{name}]:{port}") } else { write!(f, "{name}:{port}") }
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected HOST, HOST:PORT or HOST:PORT:ROUTE_PORT, such as head-1:4222";
        let is_label = |label: &str| {
            !label.is_empty()
                && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let (name, ports) = match text.strip_prefix('[') {
            Some(rest) => rest.split_once(']').filter(|(name, _)| name.parse::<Ipv6Addr>().is_ok()),
            None => Some(text.split_at(text.find(':').unwrap_or(text.len())))
                .filter(|(name, _)| name.len() <= MAX_NAME_BYTES && name.split('.').all(is_label)),
        }
        .ok_or(FORM)?;
        let number = |text: &str| text.parse::<u16>().ok().filter(|&port| port > 0).ok_or(FORM);
        let (port, route_port) = match ports.split(':').collect::<Vec<_>>()[..] {
            [""] => (DEFAULT_PORT, None),
            ["", port] => (number(port)?, None),
            ["", port, route_port] => (number(port)?, Some(number(route_port)?)),
            _ => return Err(FORM),
        };
        let route_port = route_port.or(port.checked_add(ROUTE_PORT_OFFSET));
        let route_port = route_port.filter(|&route_port| route_port != port);
        let route_port =
            route_port.ok_or("give it another port for routes: HOST:PORT:ROUTE_PORT")?;
        Ok(Self { name: name.to_ascii_lowercase(), port, route_port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_read_with_their_ports() {
        let read = |text: &str| {
            text.parse().map(|host: Host| (host.id(), host.to_string(), host.route_port))
        };
        assert_eq!(read("Head-1"), Ok(("head-1".into(), "head-1:4222".into(), 6222)));
        assert_eq!(read("[::1]:5000:5001"), Ok(("__1-5000".into(), "[::1]:5000".into(), 5001)));
        for bad in
            ["", "..", "a/b", "a\"", "a:", "a:0", "a:65000", "a:1:1", "a:1:2:3", "[a]", "nats://a"]
        {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}

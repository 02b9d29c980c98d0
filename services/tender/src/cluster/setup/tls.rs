//! The cluster's private certificate authority.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};

/// In PEM.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

#[derive(Serialize, Deserialize)]
pub struct Authority {
    own: Identity,
    /// During a rotation: it is trusted already, and has signed nothing yet.
    #[serde(default)]
    next: Option<Identity>,
    hosts: BTreeMap<String, Identity>,
    /// Every host's certificate is valid for these too.
    #[serde(default)]
    aliases: BTreeSet<String>,
}

fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Tender cluster authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn new_authority() -> Result<Identity> {
    let key = KeyPair::generate().context("cannot make a key")?;
    Ok(Identity {
        certificate: authority_params().self_signed(&key)?.pem(),
        key: key.serialize_pem(),
    })
}

impl Authority {
    pub fn new() -> Result<Self> {
        Ok(Self {
            own: new_authority()?,
            next: None,
            hosts: BTreeMap::new(),
            aliases: BTreeSet::new(),
        })
    }

    /// All that are trusted, in PEM.
    pub fn certificates(&self) -> impl Iterator<Item = &str> {
        [&self.own].into_iter().chain(&self.next).map(|it| &*it.certificate)
    }

    pub fn begin_rotation(&mut self) -> Result<()> {
        self.next = Some(new_authority()?);
        Ok(())
    }

    pub fn finish_rotation(&mut self) {
        if let Some(next) = self.next.take() {
            self.own = next;
            self.hosts.clear();
        }
    }

    pub fn of_host(&self, host: &str) -> Result<&Identity> {
        self.hosts.get(host).with_context(|| format!("there is no certificate for {host}"))
    }

    /// Every host then needs a new certificate, if the alias is new.
    pub fn add_alias(&mut self, alias: String) {
        if self.aliases.insert(alias) {
            self.hosts.clear();
        }
    }

    /// Makes a certificate for a host that has none.
    pub fn certify(&mut self, host: &str) -> Result<()> {
        if self.hosts.contains_key(host) {
            return Ok(());
        }
        // Loopback is how a port that is forwarded or published is reached.
        let names = [host, "localhost", "127.0.0.1"].map(String::from).into_iter();
        let mut params =
            CertificateParams::new(names.chain(self.aliases.clone()).collect::<Vec<_>>())?;
        params.distinguished_name.push(DnType::CommonName, "Tender NATS server");
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        // On a route it is also the client.
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let issuer = Issuer::new(authority_params(), KeyPair::from_pem(&self.own.key)?);
        let key = KeyPair::generate().context("cannot make a key")?;
        let certificate = params.signed_by(&key, &issuer)?.pem();
        self.hosts.insert(host.into(), Identity { certificate, key: key.serialize_pem() });
        Ok(())
    }
}

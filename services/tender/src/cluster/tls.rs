//! TLS for the dashboard and the Mesos gateway, which take passwords.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{CertificateError, Error, RootCertStore, ServerConfig, crypto};

#[derive(clap::Args)]
#[group(id = "tls")]
pub struct Options {
    /// The certificate for TLS, in PEM, followed by any intermediate ones
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Take passwords over plain HTTP beyond loopback, since a proxy in front adds TLS
    #[arg(long)]
    behind_proxy: bool,
}

impl Options {
    pub fn acceptor(&self) -> Result<Option<TlsAcceptor>> {
        let Some((cert, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) else {
            return Ok(None);
        };
        let chain = CertificateDer::pem_file_iter(cert).and_then(Iterator::collect);
        let chain = chain.with_context(|| format!("cannot read --tls-cert {}", cert.display()))?;
        let key = PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("cannot read --tls-key {}", key.display()))?;
        #[allow(deprecated, reason = "ring is the provider that async-nats is built with")]
        let builder = ServerConfig::builder_with_provider(crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        let config = builder.with_single_cert(chain, key);
        Ok(Some(Arc::new(config.context("--tls-cert and --tls-key are no pair")?).into()))
    }

    /// When the certificate expires, in seconds since 1970.
    pub fn expiry(&self) -> Result<Option<u64>> {
        let Some(file) = &self.tls_cert else { return Ok(None) };
        let own = CertificateDer::from_pem_file(file)?;
        // rustls tells the date only in refusing a later one, which it does before it looks for an issuer.
        let never = UnixTime::since_unix_epoch(Duration::MAX);
        let (roots, parsed) = (RootCertStore::empty(), ParsedCertificate::try_from(&own)?);
        Ok(match verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &[], never, &[]) {
            Err(Error::InvalidCertificate(CertificateError::ExpiredContext {
                not_after, ..
            })) => Some(not_after.as_secs()),
            _ => None,
        })
    }

    /// Whether a password may be sent to this address with no TLS.
    pub fn trusts_plain(&self, address: SocketAddr) -> bool {
        self.behind_proxy || address.ip().to_canonical().is_loopback()
    }
}

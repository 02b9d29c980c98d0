//! TLS under the authorities that `TENDER_CA` holds at each connection.

use std::sync::Arc;

use async_nats::rustls::client::WebPkiServerVerifier;
use async_nats::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use async_nats::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use async_nats::rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme, crypto,
};
use base64::Engine;

use crate::SettingsError;
use crate::origin::Latest;

#[derive(Debug)]
struct Trust {
    latest: Latest,
    /// For the checks that involve no authority.
    first: Arc<WebPkiServerVerifier>,
}

pub(crate) fn config(latest: &Latest) -> Result<ClientConfig, SettingsError> {
    let trust = Trust { latest: latest.clone(), first: verifier(latest)? };
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| SettingsError(format!("cannot set up TLS: {error}")))?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(trust)).with_no_client_auth())
}

fn provider() -> Arc<crypto::CryptoProvider> {
    #[allow(deprecated, reason = "ring is the provider that async-nats is built with")]
    crypto::ring::default_provider().into()
}

fn verifier(latest: &Latest) -> Result<Arc<WebPkiServerVerifier>, SettingsError> {
    let damaged = || SettingsError("TENDER_CA is not a whole certificate: copy it again".into());
    let mut roots = RootCertStore::empty();
    for certificate in latest.get().inline_ca.iter().flat_map(|it| it.split(',')) {
        let bytes = base64::engine::general_purpose::STANDARD.decode(certificate);
        roots.add(bytes.map_err(|_| damaged())?.into()).map_err(|_| damaged())?;
    }
    let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), provider());
    builder.build().map_err(|_| damaged())
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verifier = verifier(&self.latest).map_err(|error| Error::General(error.0))?;
        verifier.verify_server_cert(own, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.first.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.first.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.first.supported_verify_schemes()
    }
}

//! Whom a connection trusts, by libpq's `sslmode` and `sslrootcert`.

use std::sync::Arc;

use postgres::config::SslMode;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::ring,
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_postgres_rustls::MakeRustlsConnect;

/// The URL as the driver can read it, and the value of `sslrootcert`, which it cannot.
pub fn split_url(url: &str) -> (String, Option<String>) {
    let Some((base, query)) = url.rsplit_once('?') else { return (url.into(), None) };
    let (mut kept, mut authority) = (Vec::new(), None);
    for pair in query.split('&') {
        match pair.split_once('=') {
            Some(("sslrootcert", path)) => {
                authority = Some(percent_encoding::percent_decode_str(path).decode_utf8_lossy().into())
            }
            // `require` checks the certificate too, so the stricter modes mean the same.
            Some(("sslmode", "verify-ca" | "verify-full")) => kept.push("sslmode=require"),
            _ => kept.push(pair),
        }
    }
    (format!("{base}?{}", kept.join("&")), authority)
}

pub fn connector(mode: SslMode, authority: Option<&str>) -> Result<MakeRustlsConnect, String> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    let provider = ring::default_provider();
    let anyone = Arc::new(Anyone(provider.signature_verification_algorithms.supported_schemes()));
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let builder = builder.expect("ring has both versions");
    let trusting = match (mode, authority) {
        (SslMode::Require, None | Some("system")) => {
            let (connector, _) = MakeRustlsConnect::with_native_certs()
                .map_err(|errors| format!("no certificate authority could be loaded: {errors:?}"))?;
            return Ok(connector);
        }
        (SslMode::Require, Some(path)) => builder.with_root_certificates(roots(path)?),
        _ => builder.dangerous().with_custom_certificate_verifier(anyone),
    };
    Ok(MakeRustlsConnect::new(trusting.with_no_client_auth()))
}

fn roots(path: &str) -> Result<RootCertStore, String> {
    let pem = std::fs::read_to_string(path).map_err(|error| format!("cannot read {path}: {error}"))?;
    let certificates = CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes());
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates.flatten()) {
        (0, _) => Err(format!("{path} holds no certificate in PEM")),
        _ => Ok(roots),
    }
}

/// Takes any certificate, as libpq does for `sslmode=prefer`. It defeats a listener, but not an impostor.
#[derive(Debug)]
struct Anyone(Vec<SignatureScheme>);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.clone()
    }
}

//! How services reach and recognise each other: by sockets in one state folder, or by TCP with mutual TLS.
//! A certificate names a role and not a host, so addresses may change freely.

use std::{
    io,
    net::TcpListener,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use hyper_util::rt::TokioIo;
use rustls::{
    pki_types::{CertificateDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
};
use sidework_proto::transport::{tuned, unix_channel};
use tokio::net::TcpStream;
use tonic::{
    Extensions,
    transport::{
        Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
        server::{TcpConnectInfo, TlsConnectInfo},
    },
};

use crate::{Setup, StateDir};

#[derive(Clone, Copy)]
pub enum Peer<'a> {
    Coordinator,
    Subagent,
    /// Of one tenant.
    Runner(&'a str),
}

impl Peer<'_> {
    pub fn service(self) -> &'static str {
        match self {
            Peer::Coordinator => "coordinator",
            Peer::Subagent => "subagent",
            Peer::Runner(_) => "runner",
        }
    }

    /// The DNS name in its certificate.
    pub fn name(self) -> String {
        match self {
            Peer::Runner(tenant) => format!("{tenant}.runner.sidework.internal"),
            other => format!("{}.sidework.internal", other.service()),
        }
    }

    fn holds(self, certificate: &CertificateDer) -> bool {
        let parsed = ParsedCertificate::try_from(certificate).ok().zip(ServerName::try_from(self.name()).ok());
        parsed.is_some_and(|(parsed, name)| rustls::client::verify_server_name(&parsed, &name).is_ok())
    }

    /// Whether a call to an internal address came from this peer. The socket admits only its own user, who is trusted.
    pub fn made(self, call: &Extensions) -> bool {
        match call.get::<TlsConnectInfo<TcpConnectInfo>>() {
            Some(tls) => tls.peer_certs().is_some_and(|chain| chain.first().is_some_and(|own| self.holds(own))),
            None => call.get::<tonic::transport::server::UdsConnectInfo>().is_some(),
        }
    }
}

#[derive(Clone)]
pub struct Cluster {
    state: StateDir,
    ping: Duration,
    credentials: Option<(Certificate, Identity)>,
}

pub fn read_pem(setting: &str, path: impl AsRef<Path>) -> Result<Vec<u8>> {
    let path = path.as_ref();
    let text = std::fs::read_to_string(path).with_context(|| format!("{setting}: cannot read {}", path.display()))?;
    ensure!(text.contains("-----BEGIN"), "{setting}: {} is not a PEM file", path.display());
    Ok(text.trim_start_matches('\u{feff}').into())
}

impl Cluster {
    /// Reads the credentials, which must be those of `own`.
    pub fn new(setup: &Setup, own: Peer) -> Result<Cluster> {
        let folder = PathBuf::from(&setup.settings.cluster.credentials);
        let load = || {
            let read = |name| read_pem("cluster.credentials", folder.join(name));
            let certificate = read("tls.crt")?;
            // Under one launcher the services share the coordinator's settings, and only it uses them.
            let used = matches!(own, Peer::Coordinator) || !setup.settings.cluster.coordinators.is_empty();
            ensure!(
                !used || CertificateDer::from_pem_slice(&certificate).is_ok_and(|first| own.holds(&first)),
                "cluster.credentials: {} is not for {}; give each service its own folder from `sidework certs`",
                folder.join("tls.crt").display(),
                own.name()
            );
            Ok((Certificate::from_pem(read("ca.crt")?), Identity::from_pem(certificate, read("tls.key")?)))
        };
        let credentials = (!folder.as_os_str().is_empty()).then(load).transpose()?;
        Ok(Cluster { state: setup.state.clone(), ping: setup.settings.cluster.ping.0, credentials })
    }

    fn credentials(&self) -> Result<(Certificate, Identity)> {
        self.credentials.clone().context("cluster.credentials is not set")
    }

    /// A connection to `peer`, through the socket if there is no address. After a break it moves to the next one.
    pub fn dial(&self, peer: Peer, addresses: &[String]) -> Result<Channel> {
        if addresses.is_empty() {
            return Ok(unix_channel(self.state.socket_of(peer.service())));
        }
        let ((authority, identity), ping) = (self.credentials()?, self.ping);
        let tls = ClientTlsConfig::new().ca_certificate(authority).identity(identity).domain_name(peer.name());
        let endpoint = tuned(Endpoint::from_static("https://sidework.internal"))
            .http2_keep_alive_interval(ping)
            .keep_alive_timeout(ping)
            .keep_alive_while_idle(true)
            .tls_config(tls.timeout(ping))
            .context("cluster.credentials cannot be used")?;
        // Replicas that share a list spread over it.
        let (addresses, turn) =
            (Arc::<[String]>::from(addresses), AtomicUsize::new(sidework_proto::time::now_micros() as usize));
        Ok(endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            let address = addresses[turn.fetch_add(1, Ordering::Relaxed) % addresses.len()].clone();
            async move {
                let stream = tokio::time::timeout(ping, TcpStream::connect(address)).await??;
                stream.set_nodelay(true)?;
                io::Result::Ok(TokioIo::new(stream))
            }
        })))
    }

    /// A server that admits only certificates from the cluster's authority, with its listener.
    pub fn listen(&self, setting: &str, address: &str) -> Result<(Server, TcpListener)> {
        let (authority, identity) = self.credentials()?;
        let tls = ServerTlsConfig::new().identity(identity).client_ca_root(authority).timeout(2 * self.ping);
        let server = crate::server().http2_keepalive_interval(Some(self.ping)).http2_keepalive_timeout(Some(self.ping));
        let listener = TcpListener::bind(address).with_context(|| format!("{setting}: cannot listen on {address}"))?;
        Ok((server.tls_config(tls).context("cluster.credentials cannot be used")?, listener))
    }
}

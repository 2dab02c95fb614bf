//! `sidework certs`: an authority, and a folder of credentials for each service.

use std::{
    collections::BTreeSet,
    fs,
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use clap::Args;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose as Usage, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use sidework_serving::Peer;

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Args)]
pub struct Certs {
    /// Where they go; what is already there is kept
    folder: PathBuf,
    /// A tenant that has runners; may be repeated [default: local, or with --renew those that are there]
    #[arg(long = "tenant", value_name = "NAME")]
    tenants: Vec<String>,
    /// A name or an address by which hosts call, beside localhost and those given before; may be repeated
    #[arg(long = "host", value_name = "NAME")]
    hosts: Vec<String>,
    /// Replace all the certificates, but not the authority
    #[arg(long)]
    renew: bool,
}

fn parameters(names: Vec<String>, subject: &str, years: u32) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name.push(DnType::CommonName, subject);
    // A machine whose clock is behind must accept it too.
    (parameters.not_before, parameters.not_after) =
        ((SystemTime::now() - DAY).into(), (SystemTime::now() + DAY * 365 * years).into());
    Ok(parameters)
}

fn write(path: PathBuf, text: &str) -> Result<()> {
    let (draft, mode) =
        (path.with_extension("new"), if path.extension() == Some("key".as_ref()) { 0o600 } else { 0o644 });
    let mut file = fs::File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
    file.write_all(text.as_bytes()).and(file.sync_all())?;
    Ok(fs::rename(draft, path)?)
}

fn authority(folder: &Path) -> Result<Issuer<'static, KeyPair>> {
    let mut parameters = parameters(Vec::new(), "sidework authority", 10)?;
    (parameters.is_ca, parameters.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    if !folder.join("ca.crt").exists() {
        let key = KeyPair::generate()?;
        write(folder.join("ca.key"), &key.serialize_pem())?;
        write(folder.join("ca.crt"), &parameters.self_signed(&key)?.pem())?;
    }
    let key = fs::read_to_string(folder.join("ca.key")).context("cannot read ca.key, which signs the certificates")?;
    Ok(Issuer::new(parameters, KeyPair::from_pem(&key)?))
}

impl Certs {
    pub fn run(self) -> Result<u8> {
        self.make().with_context(|| format!("cannot make certificates in {}", self.folder.display())).map(|()| 0)
    }

    fn make(&self) -> Result<()> {
        let internal =
            |folder: String, peer: Peer| (folder, vec![peer.name()], vec![Usage::ServerAuth, Usage::ClientAuth]);
        let hosts = ["localhost", "127.0.0.1", "::1"].map(String::from).into_iter().chain(self.hosts.clone()).collect();
        let mut wanted = vec![("public".into(), hosts, vec![Usage::ServerAuth])];
        wanted.extend([Peer::Coordinator, Peer::Subagent].map(|peer| internal(peer.service().into(), peer)));
        if let Some(tenant) = self.tenants.iter().find(|tenant| !sidework_proto::id::is_prefix(tenant)) {
            bail!("a tenant's name is up to 32 of a-z, 0-9 and inner hyphens, and {tenant:?} is not");
        }
        // A tenant that is not named again must not be left to expire.
        let present = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let present = present.filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix("runner-")?.to_owned()));
        let present = present.filter(|tenant| self.renew && sidework_proto::id::is_prefix(tenant));
        let mut tenants: BTreeSet<_> = present.chain(self.tenants.clone()).collect();
        if tenants.is_empty() {
            tenants.insert(sidework_settings::LOCAL_TENANT.into());
        }
        for tenant in tenants {
            wanted.push(internal(format!("runner-{tenant}"), Peer::Runner(&tenant)));
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let authority = authority(&self.folder)?;
        for (name, names, usages) in wanted {
            let folder = self.folder.join(&name);
            let listed = fs::read_to_string(folder.join("names")).unwrap_or_default();
            let listed: BTreeSet<_> = listed.split_whitespace().map(String::from).collect();
            if names.iter().all(|name| listed.contains(name)) && !self.renew {
                continue;
            }
            let names = Vec::from_iter(&listed | &names.into_iter().collect());
            let listed = names.join("\n") + "\n";
            let (mut parameters, key) = (parameters(names, &format!("sidework {name}"), 2)?, KeyPair::generate()?);
            (parameters.extended_key_usages, parameters.use_authority_key_identifier_extension) = (usages, true);
            fs::create_dir_all(&folder)?;
            write(folder.join("ca.crt"), &fs::read_to_string(self.folder.join("ca.crt"))?)?;
            write(folder.join("tls.key"), &key.serialize_pem())?;
            write(folder.join("tls.crt"), &parameters.signed_by(&key, &authority)?.pem())?;
            write(folder.join("names"), &listed)?;
            let _ = writeln!(std::io::stdout(), "{}", folder.display());
        }
        Ok(())
    }
}

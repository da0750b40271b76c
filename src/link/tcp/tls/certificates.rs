//! TLS for ends that are known by certificates: reads our PEM files, and names the peer.

use std::sync::Arc;

use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::{self, PemObject, SectionKind};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier};
use zeroize::{Zeroize, Zeroizing};

use super::causes;
use crate::encryption::{CertificateFiles, Identity};
use crate::error::Result;
use crate::key::SecretFile;

/// Several times the size of a system's whole list of authorities.
const MAX_FILE: usize = 1 << 20;

/// The parser's own errors quote the file, which may be secret.
const DAMAGED: &str = "its PEM text is damaged or cut short";

/// Any of the files may hold the private key too.
fn read_text(file: SecretFile<'_>) -> Result<Zeroizing<String>> {
    let text = Zeroizing::new(encoding_rs::UTF_8.decode(&file.read(MAX_FILE)?).0.into_owned());
    // The parser takes this header of OpenSSL's traditional format for damage.
    if text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(file.error("its private key needs a password: write a copy without one, with `openssl pkey`"));
    }
    Ok(text)
}

fn read_certificates(file: SecretFile<'_>) -> Result<Vec<CertificateDer<'static>>> {
    let mut all = Vec::new();
    // Asked for certificates alone, the parser would decode a private key too, and drop it unwiped.
    for section in <(SectionKind, Vec<u8>)>::pem_slice_iter(read_text(file)?.as_bytes()) {
        match section.map_err(|_| file.error(DAMAGED))? {
            (SectionKind::Certificate, bytes) => all.push(bytes.into()),
            (_, mut bytes) => bytes.zeroize(),
        }
    }
    if all.is_empty() { Err(file.error("it has no certificate in PEM form")) } else { Ok(all) }
}

fn read_private_key(file: SecretFile<'_>) -> Result<Zeroizing<PrivateKeyDer<'static>>> {
    PrivateKeyDer::from_pem_slice(read_text(file)?.as_bytes()).map(Zeroizing::new).map_err(|error| match error {
        pem::Error::NoItemsFound => file.error("it has no private key in PEM form, or one that needs a password"),
        _ => file.error(DAMAGED),
    })
}

pub(super) fn configure(
    client: ConfigBuilder<ClientConfig, WantsVerifier>,
    server: ConfigBuilder<ServerConfig, WantsVerifier>,
    files: &CertificateFiles,
) -> Result<(ClientConfig, ServerConfig)> {
    let chain = SecretFile { holds: "certificate chain", path: &files.chain };
    let ours = certified_key(chain, SecretFile { holds: "private key", path: &files.private_key })?;
    let authorities = SecretFile { holds: "authorities", path: &files.authorities };
    let roots = Arc::new(roots(authorities)?);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), server.crypto_provider().clone());
    // The names of the authorities would go to any stranger.
    let verifier = verifier.clear_root_hint_subjects().build().map_err(|error| authorities.error(error))?;

    // Peers may have other authorities than ours, so this looks only for faults that every peer would find.
    if let Err(rustls::Error::InvalidCertificate(fault)) =
        verifier.verify_client_cert(&ours.cert[0], &[], UnixTime::now())
        && (matches!(fault, CertificateError::ExpiredContext { .. }) || causes::is_an_authority(&fault))
    {
        return Err(chain.error(format_args!("its first certificate {}", causes::of_certificate(&fault))));
    }
    let ours = Arc::new(SingleCertAndKey::from(ours));
    Ok((
        client.with_root_certificates(roots).with_client_cert_resolver(ours.clone()),
        server.with_client_cert_verifier(verifier).with_cert_resolver(ours),
    ))
}

fn certified_key(chain: SecretFile<'_>, private_key: SecretFile<'_>) -> Result<CertifiedKey> {
    let certificates = read_certificates(chain)?;
    let key = any_supported_type(&*read_private_key(private_key)?).map_err(|_| {
        private_key.error("the key is not Ed25519, ECDSA on P-256 or P-384, or RSA of 2048 to 4096 bits")
    })?;
    let ours = CertifiedKey::new(certificates, key);
    match ours.keys_match() {
        Ok(()) => Ok(ours),
        Err(rustls::Error::InvalidCertificate(fault)) => {
            Err(chain.error(format_args!("its first certificate {}", causes::of_certificate(&fault))))
        }
        Err(_) => {
            Err(private_key.error(format_args!("it is not the key of the first certificate in {:?}", chain.path)))
        }
    }
}

fn roots(authorities: SecretFile<'_>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for (certificate, number) in read_certificates(authorities)?.into_iter().zip(1..) {
        roots.add(certificate).map_err(|_| authorities.error(format_args!("its certificate {number} is damaged")))?;
    }
    Ok(roots)
}

/// The identity in a certificate that rustls has verified.
pub(super) fn identity(certificate: &CertificateDer<'_>) -> Option<Identity> {
    let parsed = webpki::EndEntityCert::try_from(certificate).ok()?;
    let names = parsed.valid_dns_names().chain(parsed.valid_uri_names()).map(Into::into).collect();
    Some(Identity { names, certificate: certificate.to_vec() })
}

//! Puts TLS's errors into words that say whose certificate is at fault, and how.

use rustls::{AlertDescription, CertificateError, Error};

/// Why a session has failed.
pub(super) fn of_session(error: &Error) -> String {
    let refused = |why: &str| format!("the peer refused our certificate: {why}");
    match error {
        Error::InvalidCertificate(fault) => format!("the peer's certificate {}", of_certificate(fault)),
        Error::NoCertificatesPresented => "the peer showed no certificate".into(),
        Error::AlertReceived(AlertDescription::CertificateExpired) => {
            refused("by the peer's clock it has expired, or is not yet valid")
        }
        // The second is for an authority that has the name of one of the peer's, and another key.
        Error::AlertReceived(AlertDescription::UnknownCA | AlertDescription::DecryptError) => {
            refused("it is not from one of the peer's authorities")
        }
        Error::AlertReceived(AlertDescription::BadCertificate) => refused("it lacks the name that the peer dialled"),
        Error::AlertReceived(AlertDescription::UnsupportedCertificate) => {
            refused("its extended key usage must have clientAuth to dial, and serverAuth to listen")
        }
        Error::AlertReceived(AlertDescription::CertificateUnknown) => refused("the peer's log says why"),
        Error::DecryptError | Error::AlertReceived(AlertDescription::BadRecordMac) => {
            "encrypted bytes were changed, lost or repeated on their way".into()
        }
        _ => format!("TLS failed: {error}"),
    }
}

/// Completes "the certificate ".
pub(super) fn of_certificate(fault: &CertificateError) -> String {
    match fault {
        CertificateError::ExpiredContext { time, not_after } => {
            format!("expired {} s ago", time.as_secs().saturating_sub(not_after.as_secs()))
        }
        CertificateError::NotValidYetContext { time, not_before } => {
            format!(
                "is not valid for another {} s: check the clocks",
                not_before.as_secs().saturating_sub(time.as_secs())
            )
        }
        CertificateError::UnknownIssuer | CertificateError::BadSignature => "is not from one of our authorities".into(),
        CertificateError::NotValidForNameContext { expected, presented } => {
            let names: Vec<_> = presented.iter().filter_map(|name| host_in(name)).collect();
            let names = if names.is_empty() {
                "no DNS name or IP address in its subjectAltName".into()
            } else {
                names.join(", ")
            };
            format!("lacks the name {}, which we dialled: it has {names}", expected.to_str())
        }
        _ if is_an_authority(fault) => {
            "is an authority's own, with CA:TRUE: use one that the authority has issued".into()
        }
        _ if parser_error(fault) == Some(&webpki::Error::UnsupportedCertVersion) => {
            "is of X.509 version 1: issue one that has a subjectAltName".into()
        }
        _ => format!("cannot be used: {fault}"),
    }
}

/// rustls gives a certificate's names only as debug text, such as `DnsName("store")`. Other kinds cannot be dialled.
fn host_in(name: &str) -> Option<&str> {
    let host = name.strip_prefix("DnsName(").or_else(|| name.strip_prefix("IpAddress("))?;
    Some(host.strip_suffix(')')?.trim_matches('"'))
}

pub(super) fn is_an_authority(fault: &CertificateError) -> bool {
    parser_error(fault) == Some(&webpki::Error::CaUsedAsEndEntity)
}

fn parser_error(fault: &CertificateError) -> Option<&webpki::Error> {
    let CertificateError::Other(other) = fault else { return None };
    other.0.downcast_ref()
}

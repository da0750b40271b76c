//! Taking URIs apart, and deriving those of further endpoints from the one that the user gave.

use anyhow::{Context, Result};

/// Splits a URI into its prefix, `SCHEME://` or `ofi://PROVIDER/`, and its address.
pub fn split(uri: &str) -> (String, &str) {
    let uri = uri.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    match uri.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("ofi") => {
            let (provider, address) = rest.split_once('/').unwrap_or((rest, ""));
            (format!("ofi://{provider}/"), address)
        }
        Some((scheme, rest)) => (format!("{}://", scheme.to_ascii_lowercase()), rest),
        None => (uri.into(), ""),
    }
}

/// The path in an `ipc` URI.
pub fn socket_file(uri: &str) -> Option<&str> {
    let (prefix, path) = split(uri);
    (prefix == "ipc://").then_some(path)
}

/// The provider in an `ofi` URI.
pub fn provider(uri: &str) -> Option<String> {
    Some(split(uri).0.strip_prefix("ofi://")?.trim_end_matches('/').into())
}

pub fn transport_name(uri: &str) -> Option<&str> {
    socket_file(uri).map(|_| "sm").or(uri.split_once("://").map(|(scheme, _)| scheme))
}

fn host_and_port(uri: &str) -> Option<(&str, u16)> {
    let (prefix, address) = split(uri);
    let (host, port) = address.trim_end_matches('/').rsplit_once(':')?;
    Some((host, port.parse().ok()?)).filter(|_| prefix != "sm://" && prefix != "ipc://")
}

/// The same host with port 0, if the URI has a port.
pub fn with_free_port(uri: &str) -> Option<String> {
    host_and_port(uri).map(|(host, _)| format!("{}{host}:0", split(uri).0))
}

/// Gives `uri` the host of `server`: a server on all interfaces may name a host that the client cannot reach.
pub fn with_host_of(server: &str, uri: &str) -> String {
    match (host_and_port(server), host_and_port(uri)) {
        (Some((host, _)), Some((_, port))) => format!("{}{host}:{port}", split(uri).0),
        _ => uri.into(),
    }
}

/// The address that both sides can work out for further endpoint number `index`: a later port, or a numbered name.
pub fn following(uri: &str, index: usize) -> Result<String> {
    let Some((host, port)) = host_and_port(uri) else { return Ok(numbered(uri, index)) };
    let port = u16::try_from(usize::from(port) + index + 1).ok();
    let port = port.with_context(|| format!("too few ports follow {uri} for the run"))?;
    Ok(format!("{}{host}:{port}", split(uri).0))
}

/// `URI.1` for index 0, and so on.
pub fn numbered(uri: &str, index: usize) -> String {
    let (prefix, address) = split(uri);
    format!("{prefix}{address}.{}", index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_reached_through_the_host_that_the_user_named() {
        assert_eq!(with_host_of("tcp://fast:5555", "tcp://192.0.2.1:7"), "tcp://fast:7");
        assert_eq!(with_host_of("sm://a:1", "sm://b:2"), "sm://b:2");
    }
}

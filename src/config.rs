//! What the environment asks for: the `CCI_CONFIG` file, the `CCI_CTP` filter, `CCI_KEY_FILE` and `CCI_DEBUG` logging.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{env, fmt, process};

use ini_core::{Item, Parser};

use crate::encryption::{CertificateFiles, Encryption};
use crate::error::{Error, Result};
use crate::protocol::MAX_MESSAGE;
use crate::uri::{self, Address, Parsed, Transport};

pub(crate) const DEFAULT_PRIORITY: u8 = 50;
/// The most sockets that a program may allow one `tcp` connection.
pub(crate) const MAX_FLOWS: usize = 16;
/// The variable that names the key file of endpoints that are given neither a key nor certificates.
pub(crate) const KEY_FILE: &str = "CCI_KEY_FILE";
/// Far above any real file. It ends the read if the path names something endless, such as `/dev/zero`.
const MAX_FILE: usize = 1 << 20;
/// The original CCI's transports that have no link here.
const FOREIGN: [&str; 4] = ["gni", "eth", "portals", "mx"];
/// The keys that mean something, and so may appear only once in a section.
const KEYS: [&str; 23] = [
    "transport",
    "priority",
    "default",
    "ip",
    "interface",
    "provider",
    "port",
    "mtu",
    "bufsize",
    "path",
    "pid",
    "id",
    "mss",
    "advertise",
    "key_file",
    "second_key_file",
    "certificate_chain",
    "private_key",
    "authorities",
    "encryption",
    "ipc",
    "same_host",
    "flows",
];

/// The keys that release 0.1 lacks. A section with none of them may have been stored with that release, and so must open.
const LATER_KEYS: [&str; 6] =
    ["second_key_file", "certificate_chain", "private_key", "authorities", "encryption", "flows"];

const ALL_CERTIFICATE_KEYS: &str = "certificates need three keys: write certificate_chain, private_key and authorities";

/// What marks an unknown key as an attempt to protect the endpoint, and what to write instead. The first match counts. `_`
/// stands for the edge of a word, so CCI's `pkey` is no match. More marks catch more slips, and refuse more of a program's own keys.
const PROTECTIVE_WORDS: [(&[&str], &str); 4] = [
    (&["_second_key", "_secondkey"], "write second_key_file"),
    (
        &["_cert", "_ca_", "_cacert", "_cafile", "_capath", "_authorit", "_private_key", "_privatekey", "_privkey"],
        ALL_CERTIFICATE_KEYS,
    ),
    (
        &["_key", "_sharedkey", "_secret", "_psk", "_password", "_auth_", "_authkey"],
        "write key_file for the path of a shared key, or private_key for that of a certificate's key",
    ),
    (
        &["_tls", "_mtls", "_ssl", "_encrypt", "_secur"],
        "write `encryption = required`, and give key_file or certificates",
    ),
];

/// One section of the file, with its values checked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Section {
    pub(crate) name: String,
    line: usize,
    pub(crate) pairs: Vec<(String, String)>,
    /// `None` for a name that this library does not know.
    pub(crate) transport: Option<Transport>,
    pub(crate) priority: u8,
    pub(crate) default: bool,
    /// With its zone, if it has one, and port 0.
    pub(crate) ip: Option<SocketAddr>,
    pub(crate) interface: Option<String>,
    pub(crate) provider: Option<String>,
    pub(crate) port: u16,
    pub(crate) mtu: Option<usize>,
    pub(crate) mss: Option<usize>,
    pub(crate) sm: SmNames,
    pub(crate) deployment: Deployment,
}

/// What a section says of where its endpoints are found, and who may come in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Deployment {
    pub(crate) advertise: Option<String>,
    pub(crate) key_file: Option<PathBuf>,
    pub(crate) second_key_file: Option<PathBuf>,
    /// The chain, the private key and the authorities: all three, or none.
    certificate_files: [Option<PathBuf>; 3],
    pub(crate) encryption: Option<Encryption>,
    pub(crate) ipc: Option<Address>,
    pub(crate) same_host: Option<bool>,
    pub(crate) flows: Option<usize>,
}

impl Deployment {
    pub(crate) fn certificates(&self) -> Option<CertificateFiles> {
        let [chain, private_key, authorities] = self.certificate_files.clone();
        Some(CertificateFiles { chain: chain?, private_key: private_key?, authorities: authorities? })
    }

    fn lacks_a_certificate_file(&self) -> bool {
        self.certificates().is_none() && self.certificate_files.iter().any(Option::is_some)
    }

    fn files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.key_file, &mut self.second_key_file].into_iter().chain(&mut self.certificate_files).flatten()
    }
}

/// The parts of an `sm` device's endpoint names that the file sets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SmNames {
    path: Option<String>,
    pid: Option<u32>,
    pub(crate) id: Option<u32>,
}

impl SmNames {
    /// `PATH/HOST/PID/ID`, the form that CCI programs write into their clients. No such file is made.
    pub(crate) fn name(&self, pid: Option<u32>, id: Option<u32>) -> String {
        let path = self.path.as_deref().unwrap_or("/tmp/cci/sm").trim_end_matches('/');
        let system = rustix::system::uname();
        let host = system.nodename().to_string_lossy();
        let (pid, id) = (pid.or(self.pid).unwrap_or_else(process::id), id.or(self.id).unwrap_or(0));
        // The cut lets the default path fit the limit on a name, whatever the two numbers.
        format!("{path}/{host:.56}/{pid}/{id}")
    }
}

/// A line of the form `key = value`.
struct KeyValue {
    line: usize,
    key: String,
    value: String,
}

impl Section {
    fn new(name: String, line: usize, pairs: Vec<KeyValue>) -> Result<Self, String> {
        let mut section = Self { name, line, priority: DEFAULT_PRIORITY, ..Self::default() };
        let transport = pairs.iter().find(|pair| pair.key == "transport" && !pair.value.is_empty());
        let transport = transport.ok_or_else(|| format!("{section}: it has no transport: add `transport = tcp`"))?;
        section.transport = transport.value.parse().ok();
        let mut seen = HashSet::new();
        let may_be_stored = !pairs.iter().any(|pair| LATER_KEYS.contains(&&*pair.key));
        for KeyValue { line, key, value } in pairs {
            let outcome = match KEYS.iter().find(|&&known| known == key) {
                Some(known) if !seen.insert(known) => Err("the key appears twice in the section".into()),
                _ => section.set(&key, &value),
            };
            let describe = |cause| {
                // The value of a key such as `password` must stay out of logs.
                let value = if KEYS.contains(&&*key) { &value } else { "..." };
                let [name, key, value] = [&section.name, &key, value].map(brief);
                format!("line {line}, section [{name}]: {key} = {value}: {cause}")
            };
            outcome.map_err(describe)?;
            match false_protection(&key).filter(|_| section.transport.is_some()).map(describe) {
                Some(warning) if may_be_stored => tracing::warn!("in the configuration file, {warning}"),
                Some(error) => return Err(error),
                None => {}
            }
            section.pairs.push((key, value));
        }
        if section.deployment.lacks_a_certificate_file() {
            return Err(format!("{section}: {ALL_CERTIFICATE_KEYS}"));
        }
        if section.transport == Some(Transport::Ofi) {
            if section.provider.is_none() {
                return Err(format!("{section}: an ofi device needs a provider, such as `provider = efa`"));
            }
            if section.port != 0 && section.ip.is_none() {
                return Err(format!("{section}: on an ofi device, `port` needs `ip`"));
            }
        }
        Ok(section)
    }

    /// Reads one pair. A key that belongs to another transport is ignored, like any unknown key.
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let sm = self.transport == Some(Transport::Sm);
        let ofi = self.transport == Some(Transport::Ofi);
        let known = self.transport.is_some();
        let network = known && !sm;
        let text = || if value.is_empty() { Err("it needs a value".to_owned()) } else { Ok(Some(value.to_owned())) };
        match key {
            // An unknown word may be another library's transport, and is skipped. Anything else is a typing error.
            "transport" if !value.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') => {
                return Err("write a bare name in ASCII letters, such as tcp or sm".into());
            }
            "priority" => self.priority = number(value, 0..=100)?,
            "default" => self.default = switch(value)?,
            "ip" if network => {
                let address = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(value);
                let (ip, zone) = address.split_once('%').map_or((address, None), |(ip, zone)| (ip, Some(zone)));
                let ip = ip.parse().map_err(|_| "write an IPv4 or IPv6 address, such as 10.0.0.1")?;
                self.ip = Some(uri::zoned(ip, zone, 0)?);
            }
            "advertise" if known => {
                self.deployment.advertise = Some(uri::parse_trimmed(value)?.dialable()?.to_string())
            }
            "key_file" if known => self.deployment.key_file = text()?.map(PathBuf::from),
            "second_key_file" if known => self.deployment.second_key_file = text()?.map(PathBuf::from),
            "certificate_chain" if known => self.deployment.certificate_files[0] = text()?.map(PathBuf::from),
            "private_key" if known => self.deployment.certificate_files[1] = text()?.map(PathBuf::from),
            "authorities" if known => self.deployment.certificate_files[2] = text()?.map(PathBuf::from),
            "encryption" if known => {
                self.deployment.encryption = Some(value.parse().map_err(|_| "write where_possible, required or off")?)
            }
            "ipc" if known => self.deployment.ipc = Some(socket_file(value)?),
            "same_host" if network => self.deployment.same_host = Some(switch(value)?),
            "flows" if network => self.deployment.flows = Some(number(value, 1..=MAX_FLOWS)?),
            "interface" if ofi => return Err("an ofi device is chosen by `provider` and `ip`".into()),
            "interface" if network => self.interface = text()?,
            "provider" if ofi => self.provider = text()?.map(|name| name.to_ascii_lowercase()),
            "port" if network => self.port = number(value, 0..=u16::MAX)?,
            // The original CCI reads 0 as "not set".
            "mtu" if network && number(value, 0..=0).is_err() => self.mtu = Some(number(value, 576..=65536)?),
            "bufsize" if network => drop(number(value, 0..=u32::MAX)?),
            "path" if sm => self.sm.path = text()?,
            "pid" if sm => self.sm.pid = Some(number(value, 0..=u32::MAX)?),
            "id" if sm => self.sm.id = Some(number(value, 0..=u32::MAX)?),
            "mss" if sm => self.mss = Some(number(value, 64..=MAX_MESSAGE)?),
            _ if known => check_unknown_key(key)?,
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn transport_name(&self) -> String {
        self.pairs.iter().find(|(key, _)| key == "transport").map(|(_, name)| brief(name)).unwrap_or_default()
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, section [{}]", self.line, brief(&self.name))
    }
}

/// Were `keyfile` passed over like any unknown key, the endpoint would let everybody in.
fn check_unknown_key(key: &str) -> Result<(), String> {
    let joined = |key: &str| key.replace(|c: char| !c.is_alphanumeric(), "");
    let is_meant = |meant: &&str| *meant != key && meant.contains('_') && joined(meant) == joined(key);
    let meant = KEYS.into_iter().filter(|meant| !LATER_KEYS.contains(meant)).find(is_meant);
    meant.map_or(Ok(()), |meant| Err(format!("write {meant}")))
}

/// What to say of an unknown key that seems to protect the endpoint.
fn false_protection(key: &str) -> Option<String> {
    let words = format!("_{}_", key.replace(|c: char| !c.is_alphanumeric(), "_"));
    let (_, advice) = PROTECTIVE_WORDS.iter().find(|(marks, _)| marks.iter().any(|mark| words.contains(mark)))?;
    (!KEYS.contains(&key)).then(|| format!("this key protects nothing: {advice}"))
}

fn number<T: TryFrom<u64> + PartialOrd + fmt::Display>(value: &str, range: RangeInclusive<T>) -> Result<T, String> {
    let parsed = match value.strip_prefix("0x").or(value.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => value.parse(),
    };
    let number = parsed.ok().and_then(|number| T::try_from(number).ok()).filter(|number| range.contains(number));
    number.ok_or_else(|| format!("write a whole number from {} to {}", range.start(), range.end()))
}

/// Reads a socket file's path, or its URI.
fn socket_file(value: &str) -> Result<Address, String> {
    match value.contains("://").then(|| uri::parse_trimmed(value)).transpose()? {
        None => uri::socket_file(value),
        Some(Parsed::Address(address @ Address::Ipc(_))) => Ok(address),
        Some(_) => Err("write a socket file's path, such as /run/name/socket".into()),
    }
}

fn switch(value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "" | "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("write 1 or 0".into()),
    }
}

/// The start of the user's text, fit for a one-line message.
fn brief(text: &str) -> String {
    text.chars().take(80).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Cuts a comment off. `;` counts only at the start of a word, because provider names contain it.
fn uncommented(line: &str) -> &str {
    let starts_word = |at: usize| line[..at].chars().next_back().is_none_or(char::is_whitespace);
    let comment = line.char_indices().find(|&(at, c)| c == '#' || c == ';' && starts_word(at));
    line[..comment.map_or(line.len(), |(at, _)| at)].trim()
}

/// A line without its comment. If its value is in quotes, gives the line up to the `=`, and the text between the quotes.
fn content(line: &str) -> (&str, Option<&str>) {
    let quoted = || {
        let (start, value) = line.split_at(line.find('=')? + 1);
        let quote = value.trim_start().chars().next().filter(|c| ['"', '\''].contains(c))?;
        let (inside, rest) = value.trim_start()[1..].split_once(quote)?;
        (uncommented(start) == start.trim() && uncommented(rest).is_empty()).then_some((start.trim(), Some(inside)))
    };
    quoted().unwrap_or((uncommented(line), None))
}

/// Reads a configuration file's bytes, and touches nothing else. `name` is for error messages.
pub(crate) fn parse(bytes: &[u8], name: &str) -> Result<Vec<Section>> {
    sections(bytes).map_err(|reason| Error::Config { origin: name.into(), reason })
}

fn sections(bytes: &[u8]) -> Result<Vec<Section>, String> {
    if bytes.len() > MAX_FILE {
        return Err("the file is over the limit of 1 MiB".into());
    }
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut groups: Vec<(String, usize, Vec<KeyValue>)> = Vec::new();
    for ((content, quoted), line) in text.lines().flat_map(|line| line.split('\r')).map(content).zip(1..) {
        let wrong = |cause: &str| Err(format!("line {line}: {:?}: {cause}", brief(content)));
        let is_binary = |c: char| c == char::REPLACEMENT_CHARACTER || c.is_control() && c != '\t';
        if content.contains(is_binary) || quoted.is_some_and(|value| value.contains(is_binary)) {
            return wrong("this is not text: save the file as UTF-8");
        }
        let (key, value) = match Parser::new(content).find(|item| *item != Item::SectionEnd) {
            None => continue,
            Some(Item::Section(name)) if name.trim().is_empty() => return wrong("the section needs a name"),
            Some(Item::Section(name)) => {
                groups.push((name.trim().into(), line, Vec::new()));
                continue;
            }
            Some(Item::Property(key, Some(value))) if !key.is_empty() => (key.trim().to_lowercase(), value.trim()),
            Some(Item::Property(key, None)) if key.eq_ignore_ascii_case("default") => ("default".into(), "1"),
            Some(_) => return wrong("write `[name]` or `key = value`"),
        };
        let Some((.., pairs)) = groups.last_mut() else { return wrong("a `[name]` line must come before the keys") };
        let value = quoted.unwrap_or(value);
        let value = if key == "transport" { value.to_lowercase() } else { value.into() };
        pairs.push(KeyValue { line, key, value });
    }

    let (mut sections, mut names) = (Vec::<Section>::new(), HashSet::new());
    for (name, line, pairs) in groups {
        let section = Section::new(name, line, pairs)?;
        if !names.insert(section.name.clone()) {
            return Err(format!("{section}: an earlier section has the same name"));
        }
        if let Some(other) = section.default.then(|| sections.iter().find(|other| other.default)).flatten() {
            return Err(format!("{section}: [{}] is already the default: keep one", brief(&other.name)));
        }
        sections.push(section);
    }
    if sections.is_empty() {
        return Err("the file has no section: add one for each device, or unset CCI_CONFIG".into());
    }
    Ok(sections)
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The name and the sections of the file that `CCI_CONFIG` names, if it names one.
pub(crate) fn from_environment() -> Result<Option<(String, Vec<Section>)>> {
    let Some(path) = variable("CCI_CONFIG") else { return Ok(None) };
    let origin = path.to_string_lossy().replace(char::is_control, " ");
    let mut bytes = Vec::new();
    if let Err(error) = File::open(&path).and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes)) {
        return Err(Error::Config { origin, reason: format!("cannot read the file that CCI_CONFIG names: {error}") });
    }
    let mut sections = parse(&bytes, &origin)?;
    let folder = std::path::absolute(&path).ok().and_then(|path| path.parent().map(Path::to_owned)).unwrap_or_default();
    for file in sections.iter_mut().flat_map(|section| section.deployment.files()) {
        *file = folder.join(&*file);
    }
    Ok(Some((origin, sections)))
}

pub(crate) fn default_key_file() -> Option<PathBuf> {
    variable(KEY_FILE).map(PathBuf::from)
}

/// The transports that `CCI_CTP` keeps.
pub(crate) struct Filter {
    listed: Vec<Transport>,
    keep_listed: bool,
}

impl Filter {
    pub(crate) fn from_environment() -> Result<Self> {
        let text = variable("CCI_CTP").unwrap_or_default().to_string_lossy().trim().to_ascii_lowercase();
        let (list, keep_listed) = text.strip_prefix('^').map_or((&*text, !text.is_empty()), |list| (list, false));
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty() && !FOREIGN.contains(name));
        let listed = names.map(str::parse).collect::<Result<_>>();
        let listed = listed.map_err(|error| Error::Config { origin: "CCI_CTP".into(), reason: error.to_string() })?;
        Ok(Self { listed, keep_listed })
    }

    pub(crate) fn keeps(&self, transport: Transport) -> bool {
        self.listed.contains(&transport) == self.keep_listed
    }
}

/// Logs to standard error if `CCI_DEBUG` is set, unless the program has a `tracing` subscriber of its own.
pub(crate) fn start_logging() {
    static STARTED: Once = Once::new();
    if variable("CCI_DEBUG").is_some() {
        STARTED.call_once(crate::logging::log_to_standard_error);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_file_gives_sections_or_a_one_line_error(
            text in r"(\[[a-c ]{0,2}\]|transport ?= ?(sm|tcp)|(port|ip|mss|default)=[0-9x.]{0,4}|[\r\n]|\n|[\[\]=#;'\x22]|.){0,30}"
        ) {
            match parse(text.as_bytes(), "file") {
                Ok(sections) => prop_assert!(sections.iter().all(|section| !section.transport_name().is_empty())),
                Err(error) => prop_assert!(!error.to_string().contains(['\n', '\r'])),
            }
        }
    }
}

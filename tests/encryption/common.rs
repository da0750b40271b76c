//! Keyed endpoints, files of a test's own, and the log.

use std::io::{Read, Seek};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, process};

use crate::assert_is;
use crate::support::*;

pub const LOOPBACK: &str = "tcp://127.0.0.1:0";
pub const SECRET: &str = "correct horse battery staple";
/// The length of the greeting that each end sends in clear, and the place of its feature bits.
pub const GREETING_LEN: usize = 16;
pub const FEATURES_AT: usize = 8;

pub fn keyed() -> Builder {
    Endpoint::builder().key(SECRET).max_send_size(MIB)
}

/// Connects two endpoints by the URI that `route` makes of the server's.
#[track_caller]
pub fn connect(client: Builder, server: Builder, route: impl FnOnce(&str) -> String) -> Pair {
    let (client, server) = (client.bind(LOOPBACK).unwrap(), server.bind(LOOPBACK).unwrap());
    client.connect(&route(server.uri()), &marked(100), Attribute::ReliableOrdered, 0, None).unwrap();
    let to_client = server.admit();
    Pair { to_server: client.connected().unwrap(), to_client, client, server }
}

/// Checks that a connect fails to authenticate, for this cause.
#[track_caller]
pub fn assert_refused(client: Builder, uri: &str, cause: &str) {
    let client = client.bind(LOOPBACK).unwrap();
    client.connect(uri, &marked(100), Attribute::ReliableOrdered, 0, None).unwrap();
    let error = client.connected().unwrap_err();
    assert_is!(&error, Error::Authentication { .. });
    assert_names(&error, cause);
}

const MARK: &[u8] = b"confidential";

/// Bytes in which [`is_marked`] finds any piece of two dozen.
pub fn marked(len: usize) -> Vec<u8> {
    let mut bytes = MARK.repeat(len.div_ceil(MARK.len()));
    bytes.truncate(len);
    bytes
}

pub fn is_marked(bytes: &[u8]) -> bool {
    contains(bytes, MARK)
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window[0] == part[0] && window == part)
}

/// A directory that is removed when dropped.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("fabricci-encryption-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let path = env::temp_dir().join(name);
        fs::create_dir(&path).unwrap();
        Self(path)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.join(name);
        fs::write(&path, content).unwrap();
        path
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

/// The warnings of a process that runs one test.
pub struct Log(fs::File);

impl Log {
    pub fn start() -> Self {
        let file = fs::File::from(rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        let reader = fs::File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file))).unwrap();
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        subscriber.with_writer(Mutex::new(file)).init();
        Self(reader)
    }

    pub fn text(&self) -> String {
        let (mut file, mut text) = (&self.0, String::new());
        file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
        text
    }

    #[track_caller]
    pub fn await_text(&self, words: &str) {
        eventually(&format!("the log says {words:?}"), || self.text().contains(words));
    }
}

//! A listening socket. At an `ipc` URI it has a file, which it makes, takes over from a dead server, and removes.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net;

use super::socket;
use crate::error::{Error, Result};
use crate::os::acceptor::Acceptor;
use crate::os::forks::{PrivateSocket, SOCKET_FLAGS};
use crate::os::poller::{Poller, Trigger};
use crate::os::process::OwnerProcess;
use crate::uri::Address;

/// How long to wait for another server that is replacing a file in the same directory. A longer wait delays a bind where
/// some other program keeps the lock, and after a shorter one two slow servers might remove each other's files.
const LOCK_WAIT: Duration = Duration::from_secs(1);

pub(super) struct LocalListener {
    /// First, so that the file goes before the socket closes, while no other server can take it for a dead one's.
    file: Option<SocketFile>,
    pub(super) acceptor: Acceptor<PrivateSocket>,
}

impl LocalListener {
    /// Listens at `address`, and has the poller watch under `key`.
    pub(super) fn open(address: &Address, poller: &Poller, key: u64) -> Result<Self> {
        let failed = |error: Errno| listen_error(address, error.into());
        let socket = socket::open().map_err(failed)?;
        let file = match address {
            Address::Ipc(path) => Some(SocketFile::bind(&socket, address, Path::new(path))?),
            _ => socket::bind(&socket, address).map(|()| None).map_err(failed)?,
        };
        net::listen(&socket, i32::MAX).map_err(failed)?;
        Ok(Self { file, acceptor: Acceptor::new(socket, poller, key, Trigger::WhileReadable).map_err(failed)? })
    }

    pub(super) fn close(self, poller: &Poller) {
        drop(self.file);
        self.acceptor.close(poller);
    }

    pub(super) fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub(super) fn accept(&mut self, poller: &Poller) -> Option<PrivateSocket> {
        let accept = |listener: &_| PrivateSocket::open(|| net::accept_with(listener, SOCKET_FLAGS));
        self.acceptor.accept(poller, "take a shared-memory connection", accept)
    }
}

fn listen_error(address: &Address, error: io::Error) -> Error {
    match (error.kind(), address) {
        (ErrorKind::AddrInUse, _) => Error::AddressInUse { uri: address.to_string() },
        (ErrorKind::NotFound | ErrorKind::NotADirectory, Address::Ipc(path)) => {
            let reason = format!("there is no directory {:?}", directory_of(Path::new(path)));
            Error::InvalidUri { uri: address.to_string(), reason }
        }
        _ => Error::os(format!("listen on {address}"), error),
    }
}

fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
    /// A forked child must leave its parent's file alone.
    owner: OwnerProcess,
}

impl SocketFile {
    fn bind(socket: &PrivateSocket, address: &Address, path: &Path) -> Result<Self> {
        let failed = |error| listen_error(address, error);
        let replace = || {
            match fs::symlink_metadata(path) {
                Ok(found) if !found.file_type().is_socket() => {
                    let reason = format!("{} is there, and only a socket is ever replaced", kind_of(&found));
                    return Err(Error::InvalidUri { uri: address.to_string(), reason });
                }
                Ok(_) if is_dead(path).map_err(failed)? => fs::remove_file(path).map_err(failed)?,
                _ => {}
            }
            socket::bind(socket, address).map_err(|error| failed(error.into()))
        };
        match socket::bind(socket, address) {
            Err(Errno::ADDRINUSE) => with_directory_locked(directory_of(path), replace)?,
            bound => bound.map_err(|error| failed(error.into()))?,
        }
        Ok(Self { identity: identity(path).map_err(failed)?, path: path.into(), owner: OwnerProcess::current() })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.owner.is_current() && identity(&self.path).is_ok_and(|found| found == self.identity) {
            // If it stays, the next bind replaces it.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|found| (found.dev(), found.ino()))
}

fn kind_of(file: &Metadata) -> &'static str {
    match file.file_type() {
        kind if kind.is_dir() => "a directory",
        kind if kind.is_symlink() => "a symbolic link",
        kind if kind.is_file() => "a regular file",
        _ => "a device or a pipe",
    }
}

/// Whether no socket is bound to the file. The probe is of another type than a server's socket, so the server sees
/// nothing of it, and counts as alive even before it listens.
fn is_dead(path: &Path) -> io::Result<bool> {
    match UnixDatagram::unbound()?.connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(true),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
        _ => Ok(false),
    }
}

/// Runs `work` under a lock that keeps two servers that find the same dead file from removing each other's new one. If the
/// directory cannot be locked, or some other program keeps it locked, `work` runs without.
fn with_directory_locked<T>(directory: &Path, work: impl FnOnce() -> T) -> T {
    let (Ok(file), start) = (File::open(directory), Instant::now()) else { return work() };
    while flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::AGAIN) && start.elapsed() < LOCK_WAIT {
        std::thread::sleep(Duration::from_millis(1));
    }
    let outcome = work();
    // A child that was forked meanwhile shares the lock, so closing alone might not release it.
    let _ = flock(&file, FlockOperation::Unlock);
    outcome
}

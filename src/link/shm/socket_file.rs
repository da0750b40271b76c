//! The file of a socket that listens at an `ipc` URI: making it, replacing a dead server's, and removing it.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::os::local_socket::{SocketName, UnixSocket};
use crate::os::process::Origin;
use crate::uri::Address;

/// How long to wait for another server that is replacing a file in the same directory.
const LOCK_WAIT: Duration = Duration::from_secs(1);

/// A socket file of ours. Drop it before its socket closes, while no other server can take it for a dead one's.
pub(super) struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
    /// A forked child must leave its parent's file alone.
    owner: Origin,
}

impl SocketFile {
    pub(super) fn bind(socket: &UnixSocket, path: &str) -> Result<Self> {
        let (uri, name, path) = (Address::Ipc(path.into()).to_string(), SocketName::File(path.into()), Path::new(path));
        let directory = path.parent().unwrap_or(path);
        let failed = |error: io::Error| match error.kind() {
            ErrorKind::AddrInUse => Error::AddressInUse { uri: uri.clone() },
            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                Error::InvalidUri { uri: uri.clone(), reason: format!("there is no directory {directory:?}") }
            }
            _ => Error::os(format!("listen on {uri}"), error),
        };
        let bind = || socket.bind(&name).map_err(io::Error::from);
        match bind() {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                let _lock = DirectoryLock::take(directory);
                match fs::symlink_metadata(path) {
                    Ok(found) if !found.file_type().is_socket() => {
                        let reason = format!("{} is there, and only a socket is ever replaced", kind_of(&found));
                        return Err(Error::InvalidUri { uri, reason });
                    }
                    Ok(_) if is_dead(path).map_err(failed)? => fs::remove_file(path).map_err(failed)?,
                    _ => {}
                }
                bind()
            }
            outcome => outcome,
        }
        .map_err(failed)?;
        Ok(Self { identity: identity(path).map_err(failed)?, path: path.into(), owner: Origin::current() })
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

/// Keeps two servers that find the same dead file from removing each other's new one.
struct DirectoryLock(File);

impl DirectoryLock {
    /// Gives up if the directory cannot be locked, or some other program keeps it so.
    fn take(directory: &Path) -> Option<Self> {
        let (file, start) = (File::open(directory).ok()?, Instant::now());
        while flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::AGAIN) && start.elapsed() < LOCK_WAIT
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        Some(Self(file))
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // A child that was forked meanwhile shares the lock, so closing alone might not release it.
        let _ = flock(&self.0, FlockOperation::Unlock);
    }
}

//! Hosts that are network namespaces, and the cables between them.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::{env, io};

use crate::support::system::run;
use crate::support::*;

/// Runs `test` in a process that is a host of its own, with only a loopback interface and a `/run` to itself.
/// It resolves names by `/etc/hosts` and by a name server on its loopback, which a test may start.
#[track_caller]
pub fn isolated(test: fn()) {
    let role = |offset: &str| {
        if !system::private_network() || !system::private_mounts() {
            return;
        }
        if let Err(error) = fabricci::libfabric() {
            return skip(&error.to_string());
        }
        run("mount -t tmpfs scratch /run");
        fs::create_dir("/run/etc").unwrap();
        run("mount --rbind /etc /run/etc");
        run("mount -t tmpfs scratch /etc");
        for entry in fs::read_dir("/run/etc").unwrap().map(Result::unwrap) {
            if !["nsswitch.conf", "host.conf", "resolv.conf", "hosts"].iter().any(|ours| entry.file_name() == *ours) {
                symlink(entry.path(), Path::new("/etc").join(entry.file_name())).unwrap();
            }
        }
        fs::write("/etc/nsswitch.conf", "hosts: files dns\n").unwrap();
        fs::write("/etc/host.conf", "multi on\n").unwrap();
        fs::write("/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:1\n").unwrap();
        name_hosts("");
        // SAFETY: the parent took the offset from a function of this type in this binary.
        let test: fn() = unsafe { std::mem::transmute(anchor().wrapping_add(offset.parse().unwrap())) };
        test();
    };
    let offset = (test as usize).wrapping_sub(anchor()).to_string();
    Process::spawn_with(&offset, role, |command| command.env_remove("CCI_CONFIG").env_remove("CCI_CTP")).finish();
}

fn anchor() -> usize {
    static ANCHOR: u8 = 0;
    &raw const ANCHOR as usize
}

/// Sets the lines of `/etc/hosts` that follow those for `localhost`.
pub fn name_hosts(lines: &str) {
    fs::write("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n{lines}\n")).unwrap();
}

/// Makes `text` the configuration file of this process, and of those that it starts from now on.
pub fn configure(text: &str) {
    fs::write("/run/cci.ini", text).unwrap();
    // SAFETY: no thread of an endpoint reads the environment.
    unsafe { env::set_var("CCI_CONFIG", "/run/cci.ini") };
}

/// The kinds of URI whose addresses are IP addresses, each up to its `HOST:PORT`.
pub fn ip_schemes() -> Vec<&'static str> {
    let rdm = if fabricci::libfabric().unwrap().version.0 >= 2 { "ofi://tcp/" } else { "ofi://tcp;ofi_rxm/" };
    vec!["tcp://", "sock://", rdm]
}

/// Another host, which shares this one's files.
pub struct Host(Process);

impl Host {
    pub fn new() -> Self {
        let mut keeper = Process::spawn("", |_| {
            assert!(system::private_network());
            Parent::tell("ready");
            Parent::hear();
        });
        keeper.hear();
        Self(keeper)
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        run(&format!("nsenter --net --target {} {line}", self.0.id()))
    }

    /// Lays a cable from this process's host. Both ends are called `name`, and get these addresses with prefixes.
    pub fn cable(&self, name: &str, ours: &[&str], theirs: &[&str]) {
        run(&format!("ip link add name {name} type veth peer name {name} netns {}", self.0.id()));
        plug_in(run, name, ours);
        plug_in(|line| self.run(line), name, theirs);
        let is_up = |state: String| state.contains("state UP");
        let show = format!("ip link show {name}");
        eventually("the cable carries", || is_up(run(&show)) && is_up(self.run(&show)));
    }

    pub fn spawn(&self, argument: &str, role: fn(&str)) -> Process {
        let network = File::open(format!("/proc/{}/ns/net", self.0.id())).unwrap();
        let enter = move || {
            // SAFETY: the call takes an open descriptor and a flag.
            let status = unsafe { libc::setns(network.as_raw_fd(), libc::CLONE_NEWNET) };
            if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        // SAFETY: `enter` makes one system call and allocates nothing.
        Process::spawn_with(argument, role, |command| unsafe { command.pre_exec(enter) })
    }

    #[track_caller]
    pub fn echo(&self, uri: &str) -> Echo {
        Echo::from(self.spawn(uri, Echo::role))
    }
}

/// Runs `role` as the first process of new pid and IPC namespaces, as a container does.
pub fn as_process_1(role: impl FnOnce()) {
    // SAFETY: new namespaces change no memory and no descriptor.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWPID | libc::CLONE_NEWIPC) }, 0);
    system::await_fork(system::fork(|| {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).unwrap();
        assert_eq!(std::process::id(), 1);
        role();
    }));
}

/// Gives an interface its addresses, and brings it up.
pub fn plug_in(run: impl Fn(&str) -> String, name: &str, addresses: &[&str]) {
    run(&format!("ip link set {name} addrgenmode none"));
    for address in addresses {
        run(&format!("ip address add {address} dev {name}{}", if address.contains(':') { " nodad" } else { "" }));
    }
    run(&format!("ip link set {name} up"));
}

/// Connects to an echo server, and checks a message on a reliable connection and on an unreliable one.
#[track_caller]
pub fn talk(endpoint: &Endpoint, uri: &str) -> Connection {
    let connect = |attribute| {
        let outcome = endpoint.connect_blocking(uri, b"", attribute, 0, Some(PATIENCE));
        outcome.unwrap_or_else(|error| panic!("{endpoint:?} to {uri}: {error}"))
    };
    let unreliable = connect(Attribute::Unreliable);
    let largest = message(7, unreliable.max_send_size());
    unreliable.send_silent(&largest, 0).unwrap();
    assert_eq!(endpoint.received(), largest);
    unreliable.disconnect();
    let connection = connect(Attribute::ReliableOrdered);
    round_trip(endpoint, &connection);
    connection
}

/// Why a connect fails, whether the call says so or its event.
#[track_caller]
pub fn refusal(endpoint: &Endpoint, uri: &str, timeout: Duration) -> Error {
    endpoint.connect_blocking(uri, b"", Attribute::ReliableOrdered, 0, Some(timeout)).unwrap_err()
}

//! The operating system as tests see and change it: usage, namespaces, limits, users, forks and seccomp.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::{fs, io, panic};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};

use super::{Duration, skip, tcp_address};

/// What a process holds. Memory is in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub descriptors: usize,
    pub shared_mappings: usize,
    pub resident: usize,
    pub peak_resident: usize,
    pub address_space: usize,
}

impl Usage {
    pub fn of(process: u32) -> Self {
        // The resident size in `status` can lag by megabytes.
        let status = ["status", "smaps_rollup"].map(|file| fs::read_to_string(format!("/proc/{process}/{file}")));
        let status = status.map(Result::unwrap).concat();
        let bytes = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024
        };
        Self {
            descriptors: fs::read_dir(format!("/proc/{process}/fd")).unwrap().count(),
            shared_mappings: fs::read_to_string(format!("/proc/{process}/maps")).unwrap().matches("/memfd:").count(),
            resident: bytes("Rss:"),
            peak_resident: bytes("VmHWM:"),
            address_space: bytes("VmSize:"),
        }
    }

    pub fn ours() -> Self {
        Self::of(std::process::id())
    }

    /// Waits until `process` holds no more descriptors or shared mappings than it did.
    #[track_caller]
    pub fn await_return(&self, process: u32) -> Self {
        let start = super::Instant::now();
        loop {
            let now = Self::of(process);
            if now.descriptors <= self.descriptors && now.shared_mappings <= self.shared_mappings {
                return now;
            }
            assert!(start.elapsed() < super::PATIENCE, "{self:?} grew to {now:?}");
            std::thread::sleep(super::ms(10));
        }
    }
}

/// The processor time that all threads of a process have used.
pub fn cpu_time(process: u32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only the local that it is given.
    unsafe {
        assert_eq!(libc::clock_getcpuclockid(process as libc::pid_t, &mut clock), 0);
        assert_eq!(libc::clock_gettime(clock, &mut time), 0);
    }
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

pub fn is_readable(descriptor: impl AsFd, within: Duration) -> bool {
    let mut wanted = [PollFd::new(&descriptor, PollFlags::IN)];
    rustix::event::poll(&mut wanted, Some(&within.try_into().unwrap())).unwrap() == 1
}

/// Runs a command line, whose words are separated by spaces, and returns its output.
#[track_caller]
pub fn run(line: &str) -> String {
    let mut words = line.split(' ');
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let output = Command::new(words.next().unwrap()).args(words).env("PATH", path).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {line}: {error}"));
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Moves a process that has one thread into a new namespace, or reports a skip and returns false.
fn unshare(kind: libc::c_int) -> bool {
    let (user, group) = (rustix::process::geteuid(), rustix::process::getegid());
    // SAFETY: new namespaces change no memory and no descriptor.
    if unsafe { libc::unshare(if user.is_root() { kind } else { kind | libc::CLONE_NEWUSER }) } != 0 {
        skip(&format!("cannot make a namespace: {}", io::Error::last_os_error()));
        return false;
    }
    if !user.is_root() {
        fs::write("/proc/self/setgroups", "deny").unwrap();
        fs::write("/proc/self/uid_map", format!("0 {} 1", user.as_raw())).unwrap();
        fs::write("/proc/self/gid_map", format!("0 {} 1", group.as_raw())).unwrap();
    }
    true
}

/// Leaves this process with a loopback interface of its own and no other.
#[must_use]
pub fn private_network() -> bool {
    let entered = unshare(libc::CLONE_NEWNET);
    if entered {
        run("ip link set lo up");
    }
    entered
}

/// If the link is on loopback, gives this process ports of its own, so that no other test takes one that it frees.
#[must_use]
pub fn private_ports(link: &str) -> bool {
    !link.contains("/127.") || private_network()
}

#[must_use]
pub fn private_mounts() -> bool {
    let entered = unshare(libc::CLONE_NEWNS);
    if entered {
        run("mount --make-rprivate /");
    }
    entered
}

/// Gives this process and its children an empty `/dev/shm` and one other empty directory as their working,
/// temporary, run-time and home directory, so that any file in them is theirs.
pub struct Scratch;

impl Scratch {
    const ROOT: &str = "/dev/shm";

    pub fn enter() -> Option<Self> {
        private_mounts().then(|| {
            run(&format!("mount -t tmpfs scratch {}", Self::ROOT));
            std::env::set_current_dir(Self::ROOT).unwrap();
            for name in ["TMPDIR", "XDG_RUNTIME_DIR", "HOME"] {
                // SAFETY: a process that could enter a mount namespace has one thread.
                unsafe { std::env::set_var(name, Self::ROOT) };
            }
            Self
        })
    }

    #[track_caller]
    pub fn assert_empty(&self) {
        let files: Vec<_> = fs::read_dir(Self::ROOT).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(files.is_empty(), "files were left behind: {files:?}");
    }
}

/// Sets a soft limit, with `None` meaning the hard limit, and returns it.
pub fn set_limit(resource: Resource, limit: Option<usize>) -> u64 {
    let maximum = rustix::process::getrlimit(resource).maximum;
    let current = limit.map(|limit| limit as u64).or(maximum);
    rustix::process::setrlimit(resource, Rlimit { current, maximum }).unwrap();
    current.unwrap_or(u64::MAX)
}

/// Whether this process can become another user. If not, it reports a skip.
pub fn can_change_user() -> bool {
    let root = rustix::process::geteuid().is_root();
    if !root {
        skip("only root can start a process as another user");
    }
    root
}

/// Gives up root for good, ending as a process that this user had started would be.
pub fn become_user(id: u32) {
    // SAFETY: the calls take plain numbers and an empty list.
    unsafe {
        assert_eq!(libc::setgroups(0, std::ptr::null()), 0);
        assert_eq!(libc::setgid(id), 0);
        assert_eq!(libc::setuid(id), 0);
    }
    set_dumpable(true);
    super::process::die_with_parent();
}

/// A process that is not dumpable is closed to its user's `process_vm_readv`, as under Yama.
pub fn set_dumpable(dumpable: bool) {
    use rustix::process::DumpableBehavior::{Dumpable, NotDumpable};
    rustix::process::set_dumpable_behavior(if dumpable { Dumpable } else { NotDumpable }).unwrap();
}

/// Keeps this thread, and the threads and children that it starts, on the core that it is on.
pub fn stay_on_one_core() {
    let mut set = rustix::thread::CpuSet::new();
    set.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &set).unwrap();
}

/// Makes these system calls fail with `EPERM` in this thread, and in the threads and children that it starts.
pub fn refuse(calls: &[libc::c_long]) {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1));
        steps.push(step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    steps.push(step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: `program` describes `steps`, which the kernel copies during the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) }, 0);
    for &call in calls {
        // SAFETY: the filter stops the call, and with these arguments it would touch no memory anyway.
        assert_eq!(unsafe { libc::syscall(call, 0, 0, 0, 0, 0, 0) }, -1);
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
    }
}

/// Runs `child` in a fork of this process, which then exits normally. Use it only in a process of one test.
pub fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the only other threads are the library's, which promises to bear a fork.
    match unsafe { libc::fork() } {
        0 => std::process::exit(i32::from(panic::catch_unwind(panic::AssertUnwindSafe(child)).is_err())),
        id => Pid::from_raw(id).expect("cannot fork"),
    }
}

#[track_caller]
pub fn await_fork(child: Pid) {
    let (_, status) = rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the forked child failed: {status:?}");
}

/// The handler of each standard signal.
pub fn signal_handlers() -> Vec<usize> {
    let handler = |signal| {
        // SAFETY: zero is a valid `sigaction`, and with no new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    (1..32).map(handler).collect()
}

/// Connects a plain socket to the listener of an endpoint, if it has one that takes plain sockets.
pub fn plain_socket(uri: &str) -> Option<OwnedFd> {
    if let Some(address) = tcp_address(uri) {
        return Some(std::net::TcpStream::connect(address).unwrap().into());
    }
    let name = format!("fabricci/sm/{}", uri.strip_prefix("sm://")?);
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()).unwrap();
    Some(socket)
}

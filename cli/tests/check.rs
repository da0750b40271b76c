//! Runs `fabricci check` on sound links, and on providers and peers that misbehave.

#[path = "../src/check/orders.rs"]
#[allow(dead_code, reason = "a false peer needs only a part")]
mod orders;
#[path = "../../tests/programs/mod.rs"]
#[allow(dead_code, reason = "shared with other tests")]
mod programs;

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use fabricci::{Access, Attribute, Endpoint, OwnedEvent};
use orders::{Memory, Order, POISON, REGION_LEN, WINDOW, pattern};
use programs::{Namespace, Running, has_libfabric, local_uris, skip, start, wait_until};
use serde_json::{Value, json};

const FABRICCI: &str = env!("CARGO_BIN_EXE_fabricci");
const CHECKS: [&str; 5] = ["endpoint", "messages", "rma", "killed-peer", "deregistration"];
/// In place of the cause that a check must fail with.
const PASS: &str = "";

fn check(args: &str) -> Command {
    let mut command = Command::new(FABRICCI);
    command.arg("check").args(args.split_whitespace());
    command
}

/// Checks each verdict and the exit status, and returns the rows.
#[track_caller]
fn expect(program: Running, causes: [&str; 5]) -> Vec<Value> {
    let ended = program.end();
    let rows: Vec<Value> = ended.lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.len(), CHECKS.len(), "{ended:#?}");
    for ((row, name), cause) in rows.iter().zip(CHECKS).zip(causes) {
        let result = if cause == PASS { "pass" } else { "fail" };
        let is_right = row["check"] == name && row["result"] == result;
        assert!(is_right && row["detail"].as_str().unwrap().contains(cause), "{name}, {cause:?}: {ended:#?}");
    }
    assert_eq!(ended.status.code(), Some(i32::from(causes != [PASS; 5])), "{ended:#?}");
    rows
}

fn only_endpoint(cause: &str) -> [&str; 5] {
    [cause, "not run", "not run", "not run", "not run"]
}

fn has_method(row: &Value, ours: &str, theirs: &str, method: &str) -> bool {
    let pages = json!({ "ours": ours, "theirs": theirs, "shape": "pages", "write": method, "read": method });
    row["rma_methods"].as_array().unwrap().contains(&pages)
}

fn scratch(name: &str) -> PathBuf {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("check").join(name);
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// Builds C source as `libfabric.so.1`, in a folder of its own.
fn library(name: &str, source: &str) -> PathBuf {
    let path = scratch(name).join("libfabric.so.1");
    let mut compiler = start(Command::new("cc").args(["-shared", "-fPIC", "-x", "c", "-", "-o"]).arg(&path));
    let headers = ["stdio", "stdlib", "sys/syscall", "sys/uio", "unistd"].map(|name| format!("#include <{name}.h>\n"));
    compiler.child.stdin.as_mut().unwrap().write_all((headers.concat() + source).as_bytes()).unwrap();
    compiler.succeeds();
    path
}

#[test]
fn every_check_passes_locally_and_names_the_device() {
    for uri in local_uris() {
        let rows = expect(start(&mut check(&format!("{uri} --json"))), [PASS; 5]);
        let details = ["transport", "provider", "device", "libfabric"].map(|key| &rows[2][key]);
        if uri == "sm://" {
            assert_eq!(json!(details), json!(["sm", null, "sm", null]));
            assert!(has_method(&rows[2], "allocated", "allocated", "copy"));
        } else {
            assert_eq!(json!(details), json!(["tcp", null, "lo", null]));
            assert!(has_method(&rows[2], "registered", "window", "frames"));
        }
        assert_eq!(rows[2]["capabilities"], json!(["msg", "rma"]));
    }
}

#[test]
fn a_link_on_libfabric_passes_and_names_its_provider_and_version() {
    if has_libfabric() {
        let rows = expect(start(&mut check("sock://127.0.0.1:0 --json")), [PASS; 5]);
        let details = ["transport", "provider", "device", "libfabric"].map(|key| &rows[2][key]);
        let (major, minor) = fabricci::libfabric().unwrap().version;
        assert_eq!(json!(details), json!(["sock", "udp", "lo", format!("{major}.{minor}")]));
    }
}

#[test]
fn a_connectionless_provider_passes_with_its_slow_notice_of_death() {
    if has_libfabric() {
        let rows = expect(start(&mut check("ofi://tcp;ofi_rxm/127.0.0.1:0 --json")), [PASS; 5]);
        assert_eq!(json!([rows[0]["provider"], rows[0]["device"]]), json!(["tcp;ofi_rxm", "lo"]));
    }
}

#[test]
fn the_text_has_a_line_for_each_check_and_no_socket_file_is_left() {
    let folder = scratch("ipc");
    let lines = start(check("").arg(format!("ipc://{}/socket", folder.display()))).succeeds();
    for start in CHECKS
        .map(|name| format!("pass  {name} "))
        .into_iter()
        .chain(["RMA method    allocated here, allocated there: short ranges by copy".into()])
    {
        assert!(lines.iter().any(|line| line.starts_with(&start)), "{start}: {lines:#?}");
    }
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 0);
}

#[test]
fn two_hosts_pass_with_a_key_and_the_server_outlasts_strangers() {
    let Some(left) = Namespace::new() else { return };
    let right = Namespace::start(left.command("unshare")).unwrap();
    let ip = |namespace: &Namespace, args: &str| start(namespace.command("ip").args(args.split(' '))).succeeds();
    ip(&left, &format!("link add wire type veth peer name wire netns {}", right.0.child.id()));
    for (namespace, host) in [(&left, 1), (&right, 2)] {
        ip(namespace, &format!("address add 10.77.0.{host}/24 dev wire"));
        ip(namespace, "link set wire up");
    }
    for namespace in [&left, &right] {
        wait_until("the wire is up", || ip(namespace, "link show wire")[0].contains("state UP"));
    }
    let key = scratch("key").join("key");
    std::fs::write(&key, "a secret of some length").unwrap();
    let command = |namespace: &Namespace, role: &str, uri: &str| {
        let mut command = namespace.command(FABRICCI);
        command.args(["check", "--json", role, uri]);
        command
    };

    let mut server = start(command(&left, "--listen", "tcp://10.77.0.1:0").arg("--key-file").arg(&key));
    let uri = server.line();
    expect(start(&mut command(&right, "--connect", &uri)), only_endpoint("key"));
    let rows = expect(start(command(&right, "--connect", &uri).arg("--key-file").arg(&key)), [PASS; 5]);
    assert_eq!(rows[0]["device"], "wire");
    assert_eq!(expect(server, [PASS; 5])[0]["device"], "wire");
}

#[test]
fn bad_input_names_its_cause() {
    start(&mut check("")).fails_with("required");
    start(&mut check("sm:// --listen sm://")).fails_with("cannot be used with");
    start(&mut check("sm:// --timeout 0")).fails_with("--timeout");
    start(&mut check("http://a")).fails_with("unknown transport");
    start(&mut check("sm:// --key-file /no/such/file")).fails_with("/no/such/file");
    let absent = format!("--json --connect sm://absent-{}", std::process::id());
    expect(start(&mut check(&absent)), only_endpoint("nobody is listening"));
}

#[test]
fn a_server_turns_away_other_programs_and_leaves_no_orphan() {
    let mut server = start(&mut check("--listen sm://"));
    let stranger = Endpoint::bind("sm://").unwrap();
    let refusal = stranger.connect_blocking(&server.line(), b"hello", Attribute::ReliableOrdered, 0, None).unwrap_err();
    assert!(refusal.to_string().contains("speaks only fabricci check"), "{refusal}");
    server.kill_and_expect_no_orphan();
}

#[test]
fn a_libfabric_that_aborts_or_hangs_as_it_loads_is_reported() {
    for (name, body, cause) in [("abort", "abort();", "SIGABRT"), ("hang", "for (;;) pause();", "timed out")] {
        let source = format!("__attribute__((constructor)) void load(void) {{ puts(\"noise\"); fflush(0); {body} }}");
        let path = library(&format!("load-{name}"), &source);
        let timeout = if name == "hang" { 1 } else { 50 };
        let mut command = check(&format!("sock://127.0.0.1:0 --json --timeout {timeout}"));
        expect(start(command.env("LD_LIBRARY_PATH", path.parent().unwrap())), only_endpoint(cause));
    }
}

/// The copies between processes that only a long read of a peer's registered memory makes.
const DIRECT_READS: &str = "n == 1 && len > 8";
/// Those that the receiver of a long message or a long write makes.
const LONG_PULLS: &str = "n > 1 && len > 128 << 10";

/// A command in which `fault` follows some of the copies between processes.
fn with_faulty_copies(name: &str, (copies, fault): (&str, &str), args: &str) -> Option<Command> {
    fabricci::cross_process_copy().map_err(|error| skip(&error.to_string())).ok()?;
    let source = format!(
        "ssize_t process_vm_readv(pid_t pid, const struct iovec *to, long n, const struct iovec *from, long m, long flags) {{
             ssize_t len = syscall(SYS_process_vm_readv, pid, to, n, from, m, flags);
             if ({copies}) {{ {fault} }}
             return len;
         }}"
    );
    let mut command = check(args);
    command.env("LD_PRELOAD", library(name, &source));
    Some(command)
}

#[test]
fn one_wrong_bit_in_a_transfer_fails_the_checks_that_read_it() {
    let Some(mut command) =
        with_faulty_copies("flip", (DIRECT_READS, "((char *)to->iov_base)[len - 1] ^= 1;"), "sm:// --json")
    else {
        return;
    };
    expect(start(&mut command), [PASS, PASS, "our memory is wrong in 8 of", PASS, PASS]);
}

#[test]
fn a_hang_in_mid_transfer_fails_just_its_check() {
    let Some(mut command) =
        with_faulty_copies("stall", (DIRECT_READS, "for (;;) pause();"), "sm:// --json --timeout 10")
    else {
        return;
    };
    expect(
        start(&mut command),
        [PASS, PASS, "long ranges, allocated here and registered there: timed out", PASS, "timed out"],
    );
}

#[test]
fn a_crash_on_the_server_fails_just_its_check_on_both_sides() {
    let Some(mut command) = with_faulty_copies("crash", (LONG_PULLS, "abort();"), "--listen sm:// --json") else {
        return;
    };
    let mut server = start(&mut command);
    let client = start(&mut check(&format!("--connect {} --json", server.line())));
    expect(client, [PASS, "echoing a message", "a write of", PASS, "takes back registered memory"]);
    expect(server, [PASS, "SIGABRT", "SIGABRT", PASS, "SIGABRT"]);
}

/// How a responder breaks its word. All of them close in order when they are told to die.
#[derive(Clone, Copy, PartialEq)]
enum Lie {
    None,
    ChangesEchoes,
    CutsEchoes,
    LendsOtherBytes,
    LendsReadOnly,
    KeepsLending,
    WritesWhatItTookBack,
    ClosesToTakeBack,
}

fn false_responder(endpoint: Endpoint, lie: Lie) {
    let (mut echoes_due, mut region, mut window, mut borrower) = (0, None, None, None);
    loop {
        let (connection, data) = match endpoint.wait_event() {
            OwnedEvent::ConnectRequest(request) => {
                request.accept(0);
                continue;
            }
            OwnedEvent::Recv { connection, data, .. } => (connection, data),
            _ => continue,
        };
        let mut answer = Vec::new();
        if echoes_due > 0 {
            echoes_due -= 1;
            answer = data.to_vec();
            match lie {
                Lie::ChangesEchoes if data.len() == 4097 => answer[4096] ^= 1,
                Lie::CutsEchoes => answer.truncate(1000),
                _ => {}
            }
        } else {
            match serde_json::from_slice(&data) {
                Ok(Order::Echo(count)) => echoes_due = count,
                Ok(Order::Lend(memory)) => {
                    let access = if lie == Lie::LendsReadOnly { Access::Read } else { Access::ReadWrite };
                    let bytes = pattern((lie == Lie::LendsOtherBytes).into()).to_vec();
                    let lent = region.insert(endpoint.adopt(bytes, access).unwrap());
                    window = (memory == Memory::Window).then(|| lent.window(&connection, access, WINDOW).unwrap());
                    answer = window.as_ref().map_or(lent.handle(), |window| window.handle()).to_bytes().into();
                    borrower = Some(connection.clone());
                }
                Ok(Order::TakeBack) if lie == Lie::KeepsLending => {}
                Ok(Order::TakeBack) => {
                    let mut bytes = pattern(POISON).to_vec();
                    bytes[77] ^= u8::from(lie == Lie::WritesWhatItTookBack);
                    (window, region) = (window.filter(|_| false), Some(endpoint.adopt(bytes, Access::Local).unwrap()));
                    borrower.iter().filter(|_| lie == Lie::ClosesToTakeBack).for_each(|it| it.disconnect());
                }
                Ok(Order::Show) => answer = region.as_ref().unwrap().to_vec().unwrap(),
                Ok(Order::Die | Order::Finish) => return connection.send_blocking(b"").unwrap_or(()),
                // The driver has given up.
                Err(_) => return,
            }
        }
        let _ = connection.send_silent(&answer, 0);
    }
}

/// Runs a client against responders that lie in the checks of messages, RMA and deregistration.
#[track_caller]
fn expect_against([(messages, first), (rma, second), (deregistration, third)]: [(Lie, &str); 3]) {
    let open = || Endpoint::builder().max_send_size(REGION_LEN).bind("sm://").unwrap();
    let roster = [messages, rma, Lie::None, Lie::None, deregistration].map(|lie| {
        let endpoint = open();
        let entry = json!({ "Ok": endpoint.uri() });
        thread::spawn(move || false_responder(endpoint, lie));
        entry
    });
    let opener = open();
    let client = start(&mut check(&format!("--json --connect {}", opener.uri())));
    let OwnedEvent::ConnectRequest(request) = opener.wait_event() else { panic!("no request") };
    request.accept_inbox(0).unwrap().connection().send_blocking(json!(roster).to_string().as_bytes()).unwrap();
    expect(client, [PASS, first, second, "as: the peer closed the connection", third]);
}

#[test]
fn each_broken_promise_of_a_peer_fails_its_check() {
    expect_against([
        (Lie::ChangesEchoes, "is wrong in 1 of 4097 bytes, from byte 4096"),
        (Lie::None, PASS),
        (Lie::KeepsLending, "a write with the stale handle succeeded"),
    ]);
    expect_against([
        (Lie::CutsEchoes, "has 1000 bytes, and not 1023"),
        (Lie::LendsOtherBytes, "the peer's memory is wrong"),
        (Lie::WritesWhatItTookBack, "the memory that the peer took back is wrong in 1 of"),
    ]);
    expect_against([
        (Lie::None, PASS),
        (Lie::LendsReadOnly, "a write of short ranges"),
        (Lie::ClosesToTakeBack, "the peer takes back allocated memory between transfers"),
    ]);
}

//! Compiles the C programs against `cci.h`, and runs them on libcci.

mod support;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use fabricci::{Access, Attribute, Completion, Connection, Endpoint, OwnedEvent, RemoteHandle, Rma};
use support::{BUILT, Scratch, TRANSPORTS, available, output, source, succeed};

fn run_cases(compiler: &str, file: &str, statically: bool, transports: &[&str]) {
    if available(&[compiler.split(' ').next().unwrap(), "--version"]) {
        let scratch = Scratch::new();
        let program = scratch.compile(compiler, file, statically);
        for transport in transports {
            succeed(scratch.on(transport, &program).arg(transport));
        }
    }
}

#[test]
fn layouts_and_constants_are_right_for_every_compiler() {
    for compiler in ["gcc -std=c99 -pedantic", "clang -std=c99 -pedantic", "g++ -x c++ -pedantic"] {
        run_cases(compiler, "tests/c/abi.c", false, &["sm"]);
    }
}

#[test]
fn the_library_has_its_soname_and_exports_exactly_the_interface() {
    let library = BUILT.join("libcci.so");
    assert!(succeed(Command::new("readelf").arg("-d").arg(&library)).contains("[libcci.so.2]"));
    let symbols = succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(&library).env("LC_ALL", "C"));
    let symbols: Vec<_> = symbols.lines().filter_map(|line| line.split(' ').next_back()).collect();
    let wanted = "accept arm_os_handle connect create_endpoint create_endpoint_at destroy_endpoint disconnect finalize \
        get_devices get_event get_opt init reject return_event rma rma_deregister rma_register send sendv set_opt strerror";
    assert_eq!(symbols, wanted.split(' ').map(|name| format!("cci_{name}")).collect::<Vec<_>>());
}

#[test]
fn every_call_works_from_c() {
    run_cases("gcc", "tests/c/api.c", false, &TRANSPORTS);
}

#[test]
fn every_call_works_from_cpp_linked_statically() {
    run_cases("g++ -x c++", "tests/c/api.c", true, &TRANSPORTS);
}

#[test]
fn the_habits_of_real_programs_work() {
    run_cases("gcc", "tests/c/habits.c", false, &TRANSPORTS);
}

#[test]
fn the_habits_of_real_programs_work_with_clang_linked_statically() {
    run_cases("clang", "tests/c/habits.c", true, &["sm"]);
}

#[test]
fn peers_that_leave_die_freeze_or_never_poll_are_survived_on_sm() {
    run_cases("gcc", "tests/c/faults.c", false, &["sm"]);
}

#[test]
fn peers_that_leave_die_freeze_or_never_poll_are_survived_on_tcp() {
    run_cases("gcc", "tests/c/faults.c", false, &["tcp"]);
}

#[test]
fn events_need_no_allocation() {
    run_cases("gcc", "tests/c/allocations.c", false, &TRANSPORTS);
}

fn under_valgrind(file: &str, transport: &str) {
    if available(&["valgrind", "--version"]) {
        let scratch = Scratch::new();
        let program = scratch.compile("gcc", file, false);
        let mut valgrind = scratch.on(transport, "valgrind");
        valgrind.args(["-q", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"]);
        valgrind.arg(format!("--suppressions={}", source("tests/valgrind.supp").display()));
        succeed(valgrind.arg(program).arg(transport));
    }
}

#[test]
fn valgrind_finds_nothing_in_the_calls_on_sm() {
    under_valgrind("tests/c/api.c", "sm");
}

#[test]
fn valgrind_finds_nothing_in_the_calls_on_tcp() {
    under_valgrind("tests/c/api.c", "tcp");
}

#[test]
fn valgrind_finds_nothing_in_the_habits() {
    under_valgrind("tests/c/habits.c", "sm");
}

#[test]
fn without_a_file_devices_are_named_after_interfaces_and_the_default_one_works() {
    if !available(&["unshare", "-rn", "ip", "link", "set", "lo", "up"]) {
        return;
    }
    let scratch = Scratch::new();
    let program = scratch.compile("gcc", "tests/c/devices.c", false);
    for (kept, device, uri) in [("", "lo tcp", "tcp://"), ("^tcp", "lo sock", "sock://"), ("SM", "sm sm", "sm://")] {
        let mut isolated = scratch.command("unshare");
        isolated.args(["-rn", "sh", "-c", r#"ip link set lo up && exec "$0" open"#]).arg(&program);
        let printed = succeed(isolated.env("CCI_CTP", kept));
        let lines: Vec<_> = printed.lines().collect();
        assert!(lines[0] == device && lines.contains(&"sm sm") && lines[lines.len() - 1].starts_with(uri), "{printed}");
    }
}

#[test]
fn a_file_gives_the_devices_in_order_and_a_wrong_one_gives_one_line() {
    let scratch = Scratch::new();
    let program = scratch.compile("gcc", "tests/c/devices.c", false);
    let file = "[a]\ntransport=sm\n[cray]\ntransport=gni\n[b]\nTransport = SM # fast\npriority=70\nOwn = a=B\n";
    let good = output(&mut scratch.configured(&program, file));
    assert_eq!(String::from_utf8_lossy(&good.stdout), "b sm transport=sm priority=70 own=a=B\na sm transport=sm\n");
    assert_eq!(String::from_utf8_lossy(&good.stderr), "");
    let logged = output(scratch.configured(&program, file).env("CCI_DEBUG", "all"));
    assert!(String::from_utf8_lossy(&logged.stderr).contains("skipping line 3, section [cray]"));

    let bad = output(&mut scratch.configured(&program, "[a]\ntransport = sm\npriority = 101\n"));
    assert_eq!(String::from_utf8_lossy(&bad.stdout), "CCI_ERROR\n");
    assert_eq!(
        String::from_utf8_lossy(&bad.stderr),
        "libcci: cci.ini: line 3, section [a]: priority = 101: write a whole number from 0 to 100\n"
    );
}

#[test]
fn a_program_that_logs_and_leaves_with_a_connection_open_exits_cleanly_with_plain_text() {
    let scratch = Scratch::new();
    let program = scratch.compile("gcc", "tests/c/leaver.c", false);
    for transport in TRANSPORTS {
        let log =
            String::from_utf8(output(scratch.on(transport, &program).arg(transport).env("CCI_DEBUG", "1")).stderr)
                .unwrap();
        assert!(log.contains("connect") && !log.contains('\x1b') && !log.contains("panicked"), "{log}");
    }
}

#[test]
fn a_file_gives_an_unchanged_program_a_key_a_socket_file_and_an_advertised_uri() {
    let scratch = Scratch::new();
    let program = scratch.compile("gcc", "tests/c/visitor.c", false);
    std::fs::write(scratch.0.join("key"), "secret\n").unwrap();
    // A socket's path is short, and the scratch directory's may not be.
    let path = std::env::temp_dir().join(format!("cci-socket-{}", std::process::id()));
    let (path, server) = (path.display(), Endpoint::builder().key("secret").bind("tcp://127.0.0.1:0").unwrap());
    let file =
        format!("[a]\ntransport = tcp\nip = 127.0.0.1\nipc = \"{path}\"\nadvertise = tcp://store.example:7777\n");
    assert_eq!(succeed(scratch.configured(&program, &file).arg(server.uri())), "CCI_ECONNREFUSED\n");

    let mut visitor = scratch.configured(&program, &format!("{file}key_file = key"));
    std::thread::scope(|scope| {
        let visitor = scope.spawn(|| succeed(visitor.arg(server.uri())));
        let Some(OwnedEvent::ConnectRequest(request)) = server.wait_event_timeout(Duration::from_secs(60)) else {
            panic!("no request came")
        };
        assert_eq!(request.peer_uri(), "tcp://store.example:7777");
        request.accept(0);
        let (uri, local) = (format!("ipc://{path}"), Endpoint::builder().key("secret").bind("sm://").unwrap());
        let connection = local.connect_blocking(&uri, b"", fabricci::Attribute::ReliableOrdered, 0, None).unwrap();
        connection.send_blocking(b"bye").unwrap();
        assert_eq!(visitor.join().unwrap(), "CCI_SUCCESS\n");
    });
}

fn listen(transport: &str) -> Endpoint {
    Endpoint::bind(if transport == "sm" { "sm://" } else { "tcp://127.0.0.1:0" }).unwrap()
}

fn next_event(endpoint: &Endpoint) -> OwnedEvent {
    endpoint.wait_event_timeout(Duration::from_secs(40)).expect("the C program is silent")
}

fn accept(endpoint: &Endpoint, payload: &[u8], attribute: Attribute) -> Connection {
    let OwnedEvent::ConnectRequest(request) = next_event(endpoint) else { panic!("no request") };
    assert_eq!((request.payload(), request.attribute()), (payload, attribute));
    request.accept(0);
    next_event(endpoint).connection().unwrap().clone()
}

fn receive(endpoint: &Endpoint) -> Vec<u8> {
    let OwnedEvent::Recv { data, .. } = next_event(endpoint) else { panic!("no message") };
    data.to_vec()
}

#[test]
fn a_c_program_and_a_rust_one_exchange_messages_and_memory() {
    let scratch = Scratch::new();
    let program = scratch.compile("gcc", "tests/c/peer.c", false);
    for transport in TRANSPORTS {
        let endpoint = listen(transport);
        thread::scope(|scope| {
            scope.spawn(|| succeed(scratch.on(transport, &program).args([transport, endpoint.uri()])));
            let connection = accept(&endpoint, b"from C", Attribute::ReliableUnordered);
            let mut bytes: Vec<_> = (0..4096).map(|i| (i % 251) as u8).collect();
            let region = endpoint.allocate(4096, Access::ReadWrite).unwrap();
            region.copy_in(0, &bytes).unwrap();
            connection.send_silent(&region.handle().to_bytes(), 0).unwrap();

            let theirs = RemoteHandle::from_bytes(&receive(&endpoint)).unwrap();
            let fetched = endpoint.allocate(4096, Access::Local).unwrap();
            connection.read(Rma::new(&fetched, theirs, 4096).message(b"read yours"), Completion::Blocking).unwrap();
            bytes.reverse();
            for region in [region, fetched] {
                let mut found = vec![0; 4096];
                region.copy_out(0, &mut found).unwrap();
                assert_eq!(found, bytes);
            }
        });
    }
}

#[test]
fn the_example_builds_against_an_installed_library_and_gets_its_echo() {
    let scratch = Scratch::new();
    let prefix = scratch.0.join("a prefix");
    succeed(Command::new(source("install.sh")).arg(&prefix).arg(&*BUILT).env_remove("DESTDIR"));
    assert_eq!(fs::read_link(prefix.join("lib/libcci.so")).unwrap().to_str(), Some("libcci.so.2"));
    assert!(prefix.join("lib/libcci.a").is_file());
    let mut build = scratch.command("sh");
    build.args(["-ec", r#"eval "set -- $(pkg-config --cflags --libs cci)"; cc -Wall -Werror "$0" "$@" -o client"#]);
    succeed(build.arg(source("examples/client.c")).env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")));

    for transport in TRANSPORTS {
        let endpoint = listen(transport);
        let mut client = scratch.on(transport, scratch.0.join("client"));
        client.args([endpoint.uri(), "hello"]).env("LD_LIBRARY_PATH", prefix.join("lib"));
        thread::scope(|scope| {
            let printed = scope.spawn(|| succeed(&mut client));
            let connection = accept(&endpoint, b"", Attribute::ReliableOrdered);
            connection.send(&receive(&endpoint), 0).unwrap();
            assert_eq!(printed.join().unwrap(), "hello\n");
        });
    }
}

#[test]
fn the_benchmark_runs_each_test_to_its_end() {
    let scratch = Scratch::new();
    let program = scratch.compile("gcc -std=c99", "bench/perf.c", false);
    for test in ["send-lat", "send-rate", "write-bw", "read-bw"] {
        let mut server = scratch.command(&program).args(["server", "sm"]).stdout(Stdio::piped()).spawn().unwrap();
        let uri = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let printed = succeed(scratch.command(&program).args(["client", "sm", &uri, test, "64", "50"]));
        assert!(printed.starts_with(&format!(r#"{{"test":"{test}","size":64,"latency_us":"#)), "{printed}");
        assert!(server.wait().unwrap().success());
    }
}

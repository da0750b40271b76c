//! Runs the `fabricci` command as separate processes.

#[path = "../../tests/programs/mod.rs"]
mod programs;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use fabricci::{Attribute, Endpoint, Error, OwnedEvent};
use programs::{Namespace, Running, local_uris, start, wait_until};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use serde_json::{Value, json};

const FABRICCI: &str = env!("CARGO_BIN_EXE_fabricci");
const TESTS: [&str; 8] =
    ["send-lat", "send-rate", "send-bw", "write-lat", "write-bw", "read-lat", "read-bw", "connect-rate"];
const ENDLESS: &str = "--iters 1000000000000 --warmup 0 --wait sleep";

fn run(args: &str) -> Running {
    start(Command::new(FABRICCI).args(args.split_whitespace()))
}

#[track_caller]
fn objects(program: Running) -> Vec<Value> {
    program.succeeds().iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn perf(args: &str) -> Vec<Value> {
    objects(run(&format!("perf --local --json {args}")))
}

fn transports() -> impl Iterator<Item = &'static str> {
    local_uris().into_iter().map(|uri| uri.split(':').next().unwrap())
}

fn server(bind: &str) -> (Running, String) {
    let mut server = run(&format!("perf --listen {bind}"));
    let uri = server.line();
    (server, uri)
}

fn next(endpoint: &Endpoint) -> OwnedEvent {
    endpoint.wait_event_timeout(Duration::from_secs(60)).expect("no event came")
}

/// Waits until the process has a measuring thread whose status is `ready`.
fn measuring_thread(program: &Running, ready: impl Fn(&str) -> bool) {
    wait_until("it measures", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", program.child.id())).unwrap().flatten();
        let mut statuses = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok());
        statuses.any(|status| status.starts_with("Name:\tperf-0") && ready(&status))
    });
}

#[track_caller]
fn check_figures(row: &Value) {
    let number = |path: &str| row.pointer(path).and_then(Value::as_f64).unwrap_or_else(|| panic!("{path}: {row}"));
    let close = |a: f64, b: f64| (a - b).abs() <= 1e-6 * a;
    let trips = if row["test"] == "send-lat" { 2.0 } else { 1.0 };
    assert!(close(number("/messages_per_s") * number("/seconds"), number("/iters") * trips), "{row}");
    let bytes = number("/size") * row["pages"].as_f64().unwrap_or(1.0);
    assert!(close(number("/bytes_per_s"), number("/messages_per_s") * bytes), "{row}");
    if !row["test"].as_str().unwrap().ends_with("-lat") {
        return assert!(row.get("latency_us").is_none(), "{row}");
    }
    let ranks = ["p50", "p99", "p999", "max"].map(|key| number(&format!("/latency_us/{key}")));
    assert!(ranks[0] > 0.0 && ranks.is_sorted(), "{row}");
    if row["threads"] == 1 {
        assert!(close(number("/latency_us/mean") * number("/messages_per_s"), 1e6), "{row}");
    }
}

#[test]
fn info_lists_devices_and_accounts_for_libfabric() {
    let [info] = &objects(run("info --json"))[..] else { panic!("not one object") };
    let devices = info["devices"].as_array().unwrap();
    assert_eq!(devices.len(), fabricci::devices().unwrap().len());
    assert_eq!(devices.iter().filter(|device| device["default"] == true).count(), 1);
    let sm = devices.iter().find(|device| device["transport"] == "sm").unwrap();
    assert_eq!((&sm["address"], &sm["max_send_size"]), (&json!("sm://"), &json!(16_384)));
    let tcp = devices.iter().find(|device| device["transport"] == "tcp").unwrap();
    assert_eq!((&tcp["provider"], &tcp["capabilities"]), (&json!(null), &json!(["msg", "rma"])));
    let lacks = |what| info["unavailable"].as_array().unwrap().iter().any(|lack| lack["what"] == what);
    match fabricci::libfabric() {
        Ok(library) => {
            assert_eq!(info["libfabric"]["providers"], json!(library.providers));
            assert_eq!(lacks("verbs"), devices.iter().all(|device| device["transport"] != "verbs"));
        }
        Err(_) => assert!(info["libfabric"].is_null() && lacks("libfabric")),
    }
    assert!(run("info").succeeds().iter().any(|line| line.starts_with("sm ") && line.ends_with("msg,rma")));
}

#[test]
fn info_names_the_requirement_that_an_installed_provider_fails() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-strict-provider");
    let info = |profile, args: &[&str]| start(Command::new(script).args([profile, FABRICCI, "info"]).args(args));
    let table = info("cxi-2+raw-keys", &[]).succeeds().join("\n");
    assert!(table.contains("the provider cxi: it lacks a way to register memory"), "{table}");
    let unusable = |profile| objects(info(profile, &["--json"]))[0]["libfabric"]["unusable"]["cxi"].is_string();
    assert!(unusable("cxi-2+raw-keys") && !unusable("cxi-2"));
}

#[test]
fn info_filters_by_capability_and_transport() {
    let [info] = &objects(run("info --json --capability FI_RMA,msg --transport sm"))[..] else { panic!() };
    assert_eq!(info["devices"].as_array().unwrap().len(), 1);
    run("info --capability hmem --transport sm").fails_with("no device has the transport sm and the capability");
}

#[test]
fn every_test_runs_and_verifies_on_every_link() {
    for transport in transports() {
        for test in TESTS {
            for flags in ["", "--verify --size 1001 --wait sleep --window 7 --memory registered"] {
                let [row] = &perf(&format!("{test} --transport {transport} --iters 50 {flags}"))[..] else { panic!() };
                assert_eq!(json!([row["test"], row["transport"], row["iters"]]), json!([test, transport, 50]));
                check_figures(row);
            }
        }
    }
}

#[test]
fn pages_windows_and_long_messages_are_verified() {
    for transport in transports() {
        for args in [
            "write-bw --pages 300 --size 1001 --window 3",
            "write-lat --pages 300 --size 1001 --through window --memory registered",
            "read-bw --pages 3 --window 3 --through window",
            "read-bw --size 100K --through window",
            "send-bw --size 300001",
            "send-lat --size 70K --events tokio",
        ] {
            check_figures(&perf(&format!("{args} --transport {transport} --iters 10 --wait sleep --verify"))[0]);
        }
    }
}

#[test]
fn a_window_beyond_the_endpoints_limits_loses_nothing() {
    for transport in transports() {
        for flags in ["--size 8 --iters 40000", "--size 64K --iters 400"] {
            check_figures(&perf(&format!("send-bw --transport {transport} --window 100000 --verify {flags}"))[0]);
        }
    }
}

#[test]
fn every_test_runs_with_owned_and_awaited_events() {
    for transport in transports() {
        for (index, test) in TESTS.into_iter().enumerate() {
            for (events, wait) in [("owned", ["spin", "sleep"][index % 2]), ("tokio", ["sleep", "spin"][index % 2])] {
                let flags = format!("--events {events} --wait {wait} --iters 50 --size 100 --verify");
                let [row] = &perf(&format!("{test} --transport {transport} {flags}"))[..] else { panic!() };
                assert_eq!(json!([row["events"], row["active"]]), json!([events, 1]));
                check_figures(row);
            }
        }
    }
}

#[test]
fn traffic_over_many_connections_is_verified_whatever_their_order() {
    for transport in transports() {
        for args in [
            "send-lat --active 7 --iters 50 --verify --events tokio",
            "send-lat --active 5 --iters 50 --verify --threads 2 --endpoints shared --wait sleep",
            "send-rate --active 40 --iters 5003 --window 16 --verify",
            "send-rate --active 40 --iters 7 --verify --events owned",
            "send-rate --active 9 --iters 1000 --size 0 --events tokio --threads 2",
            "send-bw --active 3 --iters 40000 --size 8 --window 100000 --verify --wait sleep",
            "write-bw --active 6 --iters 100 --size 4K",
            "read-lat --active 6 --iters 20",
        ] {
            perf(&format!("{args} --transport {transport}")).iter().for_each(check_figures);
        }
    }
}

#[test]
fn the_default_window_shrinks_to_what_an_endpoint_holds() {
    for (active, window) in [(16, 1024), (100, 163)] {
        let row = &perf(&format!("send-rate --active {active} --iters 10"))[0];
        assert_eq!(json!([row["active"], row["window"]]), json!([active, window]));
    }
}

#[test]
fn new_csv_columns_come_last() {
    let csv = run("perf send-lat --local --csv --iters 10 --active 2 --events owned").succeeds();
    assert!(
        csv[0].ends_with(",peer_private_bytes,active,events,pages,through") && csv[1].ends_with(",2,owned,,"),
        "{csv:?}"
    );
}

/// The test plays a server, which notes the connection of each message and echoes on the one that `answer` picks.
fn play_echo_server(args: &str, answer: impl Fn(usize) -> usize) -> (Running, Vec<usize>) {
    const CONTROL: u64 = u64::MAX;
    let endpoint = Endpoint::bind("sm://").unwrap();
    let client = run(&format!("perf send-lat --connect {} {args}", endpoint.uri()));
    let (mut connections, mut seen) = (HashMap::new(), Vec::new());
    loop {
        match next(&endpoint) {
            OwnedEvent::ConnectRequest(request) => {
                let index = request.payload().try_into().map_or(CONTROL, |bytes| u64::from_le_bytes(bytes) >> 40);
                request.accept(index);
            }
            OwnedEvent::Accept { context, result, .. } => drop(connections.insert(context as usize, result.unwrap())),
            OwnedEvent::Recv { connection, data, .. } if connection.context() == CONTROL => {
                if serde_json::from_slice::<Value>(&data).unwrap().get("run").is_none() {
                    return (client, seen);
                }
                connection.send(json!({ "ready": [endpoint.uri()] }).to_string().as_bytes(), 0).unwrap();
            }
            OwnedEvent::Recv { connection, data, .. } if data.is_empty() => connection.send(&[], 0).unwrap(),
            OwnedEvent::Recv { connection, data, .. } => {
                seen.push(connection.context() as usize);
                connections[&answer(connection.context() as usize)].send(&data, 0).unwrap();
            }
            _ => {}
        }
    }
}

#[test]
fn each_round_trip_takes_the_next_connection() {
    let (_client, seen) = play_echo_server("--active 3 --warmup 1 --iters 4", |index| index);
    assert_eq!(seen, [0, 1, 2, 0, 1, 2, 0, 1, 2]);
}

#[test]
fn an_echo_on_another_connection_fails_the_run() {
    play_echo_server("--active 3 --iters 4", |_| 0).0.fails_with("a connection that had none in flight");
}

#[test]
fn threads_each_get_a_row_and_then_a_total() {
    for endpoints in ["each", "shared"] {
        for (test, wait) in TESTS.into_iter().zip(["sleep", "spin", "sleep"].into_iter().cycle()) {
            let flags = format!("--threads 3 --endpoints {endpoints} --wait {wait} --connections 2");
            let rows = perf(&format!("{test} {flags} --iters 40 --size 100 --verify"));
            let labels: Vec<_> = rows.iter().map(|row| [&row["thread"], &row["iters"]]).collect();
            assert_eq!(json!(labels), json!([[0, 40], [1, 40], [2, 40], ["total", 120]]));
            rows.iter().for_each(check_figures);
        }
    }
}

#[test]
fn a_sweep_has_a_row_for_each_size_in_each_format() {
    let (sweep, sizes) = ("send-lat --size 0:5 --iters 10 --wait sleep", ["0", "1", "2", "4", "5"]);
    assert!(perf(sweep).iter().map(|row| row["size"].to_string()).eq(sizes));

    let csv = run(&format!("perf --local --csv {sweep}")).succeeds();
    let csv: Vec<Vec<_>> = csv.iter().map(|line| line.split(',').collect()).collect();
    let column = |name| csv[0].iter().position(|&header| header == name).unwrap();
    assert!(csv[1..].iter().map(|row| row[column("size")]).eq(sizes));
    assert!(csv.iter().all(|row| row.len() == csv[0].len() && !row[column("latency_us_p999")].is_empty()));

    let table = run(&format!("perf --local {sweep}")).end();
    assert_eq!((table.lines[0].as_str(), table.errors.as_str()), ("send-lat on sm, window 1", ""));
    assert!(table.lines[2..].iter().flat_map(|line| line.split_whitespace().next()).eq(sizes));
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let terminal = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    grantpt(&terminal).and_then(|()| unlockpt(&terminal)).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let screen = rustix::fs::open(ptsname(&terminal, []).unwrap(), flags, Mode::empty()).unwrap();
    let mut command = Command::new(FABRICCI);
    command.args(["perf", "send-lat", "--local", "--iters", "10"]).env("TERM", "xterm").env_remove("NO_COLOR");
    assert!(command.stdout(Stdio::null()).stderr(screen).status().unwrap().success());
    drop(command);
    let mut drawn = Vec::new();
    // A terminal whose other end has closed gives an error, and not an end of file.
    let _ = File::from(terminal).read_to_end(&mut drawn);
    assert!(String::from_utf8_lossy(&drawn).contains("send-lat, 8 B ["), "{drawn:?}");
}

#[test]
fn a_server_takes_its_parameters_from_the_client_and_then_exits() {
    for bind in local_uris() {
        let (server, uri) = server(bind);
        let rows = objects(run(&format!("perf read-bw --connect {uri} --size 1K:2K --iters 20 --threads 2 --json")));
        assert_eq!(rows.len(), 6);
        server.succeeds();
    }
}

#[test]
fn idle_connections_are_really_opened() {
    let (server, uri) = server("sm://");
    let client = run(&format!("perf send-lat --connect {uri} --connections 100 {ENDLESS}"));
    for program in [&client, &server] {
        let descriptors = format!("/proc/{}/fd", program.child.id());
        wait_until("each has a descriptor", || std::fs::read_dir(&descriptors).unwrap().count() > 100);
    }
}

#[test]
fn each_side_is_pinned_to_its_cpu() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let (first, last) = (cpus[0], cpus[cpus.len() - 1]);
    let (server, uri) = server("sm://");
    let client = run(&format!("perf send-lat --connect {uri} --cpus {first},{last} {ENDLESS}"));
    for (program, cpu) in [(&client, first), (&server, last)] {
        measuring_thread(program, |status| status.contains(&format!("Cpus_allowed_list:\t{cpu}\n")));
    }
}

#[test]
fn the_default_endpoint_reports_the_link_that_it_really_used() {
    let Some(namespace) = Namespace::new() else { return };
    let fabricci = |args: &str| start(namespace.command(FABRICCI).args(args.split(' ')));
    assert_eq!(objects(fabricci("perf send-lat --local --transport default --iters 9 --json"))[0]["transport"], "sm");
    let mut server = fabricci("perf --listen");
    let client = fabricci(&format!("perf send-lat --connect {} --iters 9 --json", server.line()));
    assert_eq!(objects(client)[0]["transport"], "tcp");
    server.succeeds();
}

/// A directory with a key, and a configuration file that uses it.
fn deployment(name: &str) -> String {
    let folder = format!("{}/{name}-{}", std::env::temp_dir().display(), std::process::id());
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(format!("{folder}/key"), "secret\n").unwrap();
    let settings = format!("ip = 0.0.0.0\nport = 5555\nsame_host = 1\nkey_file = key\nipc = {folder}/socket");
    std::fs::write(format!("{folder}/cci.ini"), format!("[store]\ntransport = tcp\n{settings}")).unwrap();
    folder
}

#[test]
fn the_flags_for_encryption_reach_the_other_processes() {
    let folder = deployment("fabricci-encryption");
    let manual = include_str!("../../docs/encryption.md");
    let recipe =
        manual.split("```sh").find(|block| block.contains("openssl req")).unwrap().split("```").next().unwrap();
    assert!(Command::new("sh").args(["-ec", recipe]).current_dir(&folder).output().unwrap().status.success());
    let fabricci = |args: &str| start(Command::new(FABRICCI).args(args.split_whitespace()).current_dir(&folder));
    let certificates = "--certificates store.pem store.key authority.pem";
    for flags in [certificates, "--key-file key --encryption off", "--key-file key --encryption required"] {
        fabricci(&format!("perf write-bw --local --transport tcp --iters 9 --verify {flags}")).succeeds();
    }
    fabricci(&format!("check tcp://127.0.0.1:0 {certificates}")).succeeds();

    let mut server = fabricci("perf --listen tcp://127.0.0.1:0 --key-file store.key --second-key-file key");
    let client = format!("perf send-lat --iters 9 --key-file key --connect {}", server.line());
    fabricci(&format!("{client} --encryption off")).fails_with("encryption off");
    fabricci(&client).succeeds();
    server.succeeds();
    std::fs::remove_dir_all(&folder).unwrap();
}

#[test]
fn a_server_on_a_fixed_port_is_measured_by_every_way_in_with_a_key() {
    let Some(namespace) = Namespace::new() else { return };
    let folder = deployment("fabricci-perf");
    let fabricci = |args: &str| start(namespace.command(FABRICCI).args(args.split_whitespace()));
    let (key, file) = (format!("--key-file {folder}/key"), format!("ipc://{folder}/socket"));
    let flags = format!("perf --listen tcp://0.0.0.0:5555 --same-host --also-listen {file} {key}");
    for rule in [
        "add table ip nat",
        "add chain ip nat out { type nat hook output priority 0 ; }",
        "add rule ip nat out tcp dport 7777 redirect to 5555",
        "add rule ip nat out tcp dport 7778 redirect to 5556",
        "add rule ip nat out tcp dport 7779 redirect to 5557",
    ] {
        start(namespace.command("nft").arg(rule)).succeeds();
    }
    let (forwarded, configured) = (format!("{flags} --advertise tcp://127.0.0.9:7777"), String::from("perf --listen"));
    for (server, way, transport) in [
        (&flags, "tcp://127.0.0.1:5555", "tcp"),
        (&flags, "tcp://127.0.0.1:5555 --same-host", "sm"),
        (&flags, &file, "sm"),
        (&forwarded, "tcp://127.0.0.9:7777", "tcp"),
        (&forwarded, "tcp://127.0.0.1:5555 --same-host", "sm"),
        (&configured, "tcp://127.0.0.1:5555 --same-host", "sm"),
        (&configured, &file, "sm"),
        (&format!("{configured} --transport tcp"), "tcp://127.0.0.1:5555", "tcp"),
    ] {
        let mut command = namespace.command(FABRICCI);
        let mut server = start(command.args(server.split(' ')).env("CCI_CONFIG", format!("{folder}/cci.ini")));
        server.line();
        fabricci(&format!("perf send-lat --connect {way}")).fails_with("the server asks for a key");
        let rows = objects(fabricci(&format!(
            "perf send-lat --connect {way} {key} --iters 9 --threads 2 --wait sleep --json"
        )));
        assert_eq!(rows[0]["transport"], transport, "{way}");
        server.succeeds();
    }
    let local =
        format!("perf send-lat --local --transport tcp --same-host --also-listen {file} {key} --iters 9 --json");
    assert_eq!(objects(fabricci(&local))[0]["transport"], "sm");
    let idle =
        format!("perf send-lat --local --also-listen tcp://127.0.0.1:0 --also-listen {file} --idle-client {key}");
    let mut command = namespace.command(FABRICCI);
    let log = command.args(idle.split(' ')).args(["--iters", "9"]).env("CCI_DEBUG", "1").output().unwrap();
    let dialled = |uri: &str| {
        String::from_utf8_lossy(&log.stderr).lines().any(|line| line.contains("connected") && line.contains(uri))
    };
    assert!(log.status.success() && dialled("tcp://127.0.0.1:") && dialled(&format!("{file}.1")), "{log:?}");
    std::fs::remove_dir_all(folder).unwrap();
}

#[test]
fn info_shows_a_devices_deployment_settings_and_never_its_key() {
    let folder = deployment("fabricci-info");
    let info = |args: &[&str]| start(Command::new(FABRICCI).args(args).env("CCI_CONFIG", format!("{folder}/cci.ini")));
    let settings = json!({"ipc": format!("{folder}/socket"), "key_file": "key", "same_host": "1"});
    assert_eq!(objects(info(&["info", "--json"]))[0]["devices"][0]["deployment"], settings);
    let table = info(&["info"]).succeeds().join("\n");
    assert!(table.contains("  key_file = key") && !table.contains("secret"), "{table}");
    std::fs::remove_dir_all(folder).unwrap();
}

#[test]
fn the_sock_and_ofi_links_can_be_measured() {
    if !programs::has_libfabric() {
        return;
    }
    let Some(namespace) = Namespace::new() else { return };
    for (transport, args) in [
        ("sock", "send-lat --transport sock --unreliable"),
        ("ofi", "send-lat --transport ofi"),
        ("ofi", "write-bw --transport ofi://tcp;ofi_rxm --size 100K"),
    ] {
        let args = format!("perf {args} --local --iters 20 --verify --json");
        let rows = objects(start(namespace.command(FABRICCI).args(args.split(' '))));
        assert_eq!(rows[0]["transport"], transport);
        check_figures(&rows[0]);
    }
}

#[test]
fn when_one_thread_fails_both_sides_say_why() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let good = (0..1024).find(|&cpu| allowed.is_set(cpu)).unwrap();
    let bad = (0..1024).rfind(|&cpu| !allowed.is_set(cpu)).unwrap();
    for endpoints in ["each", "shared"] {
        for cpus in [format!("{good},{good},{bad},{good}"), format!("{good},{good},{good},{bad}")] {
            let (server, uri) = server("sm://");
            let flags = format!("--threads 2 --endpoints {endpoints} --cpus {cpus} {ENDLESS}");
            let cause = format!("thread 1: cannot run on CPU {bad}");
            run(&format!("perf send-rate --connect {uri} {flags}")).fails_with(&cause);
            server.fails_with(&cause);
        }
    }
}

#[test]
fn when_one_side_is_killed_the_other_fails() {
    for bind in local_uris() {
        for kill_server in [true, false] {
            let (server, uri) = server(bind);
            let client = run(&format!("perf send-lat --connect {uri} {ENDLESS}"));
            measuring_thread(&client, |_| true);
            let (killed, survivor) = if kill_server { (server, client) } else { (client, server) };
            drop(killed);
            survivor.fails_with("fabricci perf");
        }
    }
}

#[test]
fn a_local_server_never_outlives_its_client() {
    let client = run(&format!("perf send-lat --local {ENDLESS}"));
    measuring_thread(&client, |_| true);
    client.kill_and_expect_no_orphan();
}

#[test]
fn a_server_turns_away_strangers_and_a_second_client() {
    let (_server, uri) = server("sm://");
    let stranger = Endpoint::bind("sm://").unwrap();
    stranger.connect(&uri, b"hello", Attribute::ReliableOrdered, 0, None).unwrap();
    assert!(matches!(next(&stranger), OwnedEvent::Connect { result: Err(Error::Rejected { .. }), .. }));
    let first = run(&format!("perf send-lat --connect {uri} {ENDLESS}"));
    measuring_thread(&first, |_| true);
    run(&format!("perf send-lat --connect {uri}")).fails_with("busy");
}

/// The test plays a server that answers everything with the wrong bytes.
#[test]
fn verify_fails_when_the_bytes_are_wrong() {
    for test in ["send-lat", "read-bw"] {
        let endpoint = Endpoint::bind("sm://").unwrap();
        let zeros = endpoint.allocate(4096, fabricci::Access::ReadWrite).unwrap();
        let client = run(&format!("perf {test} --connect {} --verify --size 16", endpoint.uri()));
        let (control, measured) = (0, 1);
        let told = loop {
            match next(&endpoint) {
                OwnedEvent::ConnectRequest(request) => {
                    let context = if request.payload().starts_with(b"fabricci") { control } else { measured };
                    request.accept(context);
                }
                OwnedEvent::Accept { context, result, .. } if context == measured && test == "read-bw" => {
                    result.unwrap().send(&zeros.handle().to_bytes(), 0).unwrap();
                }
                OwnedEvent::Recv { connection, data, .. } if connection.context() == measured => {
                    connection.send(&vec![0; data.len()], 0).unwrap();
                }
                OwnedEvent::Recv { connection, data, .. } => match serde_json::from_slice::<Value>(&data).unwrap() {
                    note if note.get("run").is_some() => {
                        connection.send(json!({ "ready": [endpoint.uri()] }).to_string().as_bytes(), 0).unwrap();
                    }
                    note => break note,
                },
                _ => {}
            }
        };
        assert!(told["failed"].as_str().unwrap().contains("verification failed"), "{told}");
        client.fails_with("verification failed: byte 0 of operation 0");
    }
}

#[test]
fn bad_parameters_are_refused_with_their_cause() {
    for (args, cause) in [
        ("send-lat", "--local"),
        ("--local", "<TEST>"),
        ("send-latency --local", "invalid value"),
        ("send-lat --local --connect sm://a", "cannot be used with"),
        ("--listen sm:// --size 8", "cannot be used with"),
        ("send-lat --local --csv --json", "cannot be used with"),
        ("send-lat --local --transport ib", "unknown transport"),
        ("send-lat --local --size 8:4G", "over the limit of 2147483648"),
        ("send-lat --local --pages 2", "only with RMA tests"),
        ("write-bw --local --pages 2000000", "over the limit of 1048576"),
        ("write-bw --local --active 2 --through window", "does not go with --through window"),
        ("send-lat --local --size 1.5K", "whole number"),
        ("write-bw --local --size 0", "at least 1"),
        ("write-bw --local --size 1000000G", "cannot"),
        ("write-bw --local --size 1000000G --memory registered", "cannot allocate"),
        ("write-bw --local --unreliable", "only with send-lat"),
        ("send-rate --local --iters 0", "--iters is 0"),
        ("send-rate --local --window 0", "--window"),
        ("send-rate --local --threads 0", "--threads is 0"),
        ("send-rate --local --active 0", "--active is 0"),
        ("send-rate --local --active 20000", "--active is 20000"),
        ("connect-rate --local --active 2", "does not go with connect-rate"),
        ("read-bw --local --active 2 --verify", "does not go with --verify"),
        ("send-lat --local --events tokio --threads 2 --endpoints shared", "does not go with --endpoints"),
        ("send-rate --local --cpus 0,99999", "--cpus"),
        ("send-rate --connect 127.0.0.1:1", "no scheme"),
        ("send-rate --connect tcp://127.0.0.1", "HOST:PORT"),
        ("send-rate --connect sm://a --transport tcp", "--transport is tcp"),
        (&format!("send-rate --connect sm://absent-{}", std::process::id()), "cannot reach"),
    ] {
        run(&format!("perf {args}")).fails_with(cause);
    }
}

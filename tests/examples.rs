//! Runs each example as its user would: as separate processes.

mod programs;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use fabricci::{Attribute, Endpoint, OwnedEvent, RemoteHandle};
use programs::{Namespace, Running, has_libfabric, local_uris, skip, start, wait_until};

const HEADER: &str = "Bytes\t\tLatency (one-way)\tThroughput";
/// On a loaded machine each round of two spinning processes can take a time slice.
const FEW: [&str; 2] = ["--rounds", "32"];
const ENDLESS: [&str; 2] = ["--rounds", "1000000000"];

/// Finds an example. `cargo test` builds them all, but `cargo test --test examples` leaves that to us.
fn path(example: &str) -> PathBuf {
    let folder = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let (root, program) = (Path::new(env!("CARGO_MANIFEST_DIR")), folder.join("examples").join(example));
    let sources = [root.join("src"), root.join(format!("examples/{example}.rs"))];
    if sources.iter().any(|source| last_change(source) > last_change(&program)) {
        let profile = folder.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(root).args(["build", "--quiet", "--example", example, "--profile"]).arg(profile);
        cargo.args(cfg!(feature = "tokio").then_some("--features=tokio"));
        assert!(cargo.arg("--target-dir").arg(folder.parent().unwrap()).status().unwrap().success());
    }
    program
}

fn last_change(path: &Path) -> Option<SystemTime> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().filter_map(|entry| last_change(&entry.path())).max(),
        Err(_) => fs::metadata(path).and_then(|file| file.modified()).ok(),
    }
}

fn run(example: &str, args: &[&str]) -> Running {
    start(Command::new(path(example)).args(args))
}

fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Checks a client's output: its URI, the header, and a row for each size up to `largest`.
#[track_caller]
fn check_table(lines: &[String], scheme: &str, smallest: usize, largest: usize) {
    assert!(lines[0].starts_with(scheme), "{lines:?}");
    assert_eq!(lines[1], HEADER);
    let sizes = std::iter::successors(Some(smallest), |size| Some((size * 2).max(1)));
    let sizes: Vec<_> = sizes.take_while(|&size| size <= largest).collect();
    assert_eq!(lines.len() - 2, sizes.len(), "{lines:?}");
    for (line, size) in lines[2..].iter().zip(sizes) {
        let figure = |index| line.split_whitespace().nth(index).unwrap().parse::<f64>().unwrap();
        let (micros, megabytes) = (figure(1), figure(3));
        assert_eq!(*line, format!("{size:8}\t{micros:8.2} us\t\t{megabytes:8.2} MB/s"));
        let rounding = 0.006 * (micros + megabytes + 1.0);
        assert!(micros > 0.0 && (micros * megabytes - size as f64).abs() <= rounding, "{line}");
    }
}

#[test]
fn pingpong_on_its_own_prints_a_table_for_each_link() {
    let lines = run("pingpong", &FEW).succeeds();
    let tables: Vec<_> = lines.split(String::is_empty).collect();
    check_table(tables[0], "sm://", 0, 16_384);
    check_table(tables[1], "tcp://127.0.0.1:", 0, 16_384);
    if has_libfabric() {
        assert_eq!(tables.len(), 3, "{lines:?}");
        check_table(tables[2], "sock://127.0.0.1:", 0, 16_384);
    }
}

#[test]
fn pingpong_measures_sm_and_tcp_without_libfabric() {
    // The loader stops at the first file of the right name, and cannot load an empty one.
    let folder = scratch("no-libfabric");
    fs::write(folder.join("libfabric.so.1"), "").unwrap();
    let lines = start(Command::new(path("pingpong")).args(FEW).env("LD_LIBRARY_PATH", &folder)).succeeds();
    let tables: Vec<_> = lines.split(String::is_empty).collect();
    check_table(tables[0], "sm://", 0, 16_384);
    check_table(tables[1], "tcp://127.0.0.1:", 0, 16_384);
    assert_eq!(lines.iter().filter(|line| *line == HEADER).count(), 2, "{lines:?}");
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn pingpong_measures_rma_against_its_own_server() {
    let lines = run("pingpong", &["-r", "2", "--bind", "sm://"]).succeeds();
    check_table(&lines, "sm://", 1, 2);
}

#[test]
fn pingpong_never_leaves_its_own_server_behind() {
    let mut parent = run("pingpong", &ENDLESS);
    assert!(parent.line().starts_with("sm://"));
    assert_eq!(parent.line(), HEADER);
    parent.kill_and_expect_no_orphan();
}

#[test]
fn pingpong_serves_clients_that_overlap_or_are_killed() {
    for bind in local_uris() {
        let mut server = run("pingpong", &["-s", "--bind", bind]);
        let uri = server.line();
        let client = |args: &[&str]| run("pingpong", &[&["-h", &uri, "--bind", bind], args].concat());
        let started = |mut client: Running| {
            assert_eq!([client.line(), client.line()][1], HEADER);
            client
        };
        let scheme = &bind[..5];
        let rma = |size: &str, rounds: [&str; 2]| client(&[["-r", size], rounds].concat());
        let doomed = [started(client(&ENDLESS)), started(rma("8", ENDLESS))];
        let overlapping = [client(&FEW), rma("5", FEW)].map(Running::succeeds);
        check_table(&overlapping[0], scheme, 0, 16_384);
        check_table(&overlapping[1], scheme, 1, 5);
        drop(doomed);
        check_table(&rma("1048576", FEW).succeeds(), scheme, 1, 1 << 20);
        assert!(server.child.try_wait().unwrap().is_none(), "the server ended");
    }
}

#[test]
fn pingpong_speaks_the_protocol_of_the_haskell_program() {
    let mut server = run("pingpong", &["-s", "--bind", "sm://"]);
    let (uri, endpoint) = (server.line(), Endpoint::bind("sm://").unwrap());
    // Sends the messages, and gives the replies that come before the server disconnects.
    let replies_to = |messages: &[&[u8]]| {
        endpoint.connect(&uri, b"", Attribute::ReliableOrdered, 0, None).unwrap();
        let mut replies = Vec::new();
        wait_until("the server disconnects", || match endpoint.get_event() {
            Some(OwnedEvent::Connect { result: Ok(connection), .. }) => {
                messages.iter().any(|message| connection.send(message, 0).is_err())
            }
            Some(OwnedEvent::Recv { data, .. }) => {
                replies.push(data.to_vec());
                false
            }
            event => matches!(event, Some(OwnedEvent::Disconnected { .. })),
        });
        replies
    };
    for nonsense in [&b"XY"[..], b"RMA 0", b"RMA 99999999999999999999", b"\xff"] {
        assert!(replies_to(&[nonsense]).is_empty());
    }
    assert!(replies_to(&[b"AM", b"", &[0; 5], &[1]]).iter().map(Vec::len).eq([0, 5]));
    let [handle] = &replies_to(&[b"RMA 4097", &[1]])[..] else { panic!("not one reply") };
    assert_eq!(RemoteHandle::from_bytes(handle).unwrap().region_len(), 4097);
}

#[test]
fn pingpong_names_the_cause_of_bad_input() {
    run("pingpong", &["-s", "-h", "sm://a"]).fails_with("not both");
    run("pingpong", &["-h"]).fails_with("-h needs a value");
    run("pingpong", &["-h", "sm://a", "-r", "0"]).fails_with("BUFSIZE");
    run("pingpong", &["-s", "--bind", "http://a"]).fails_with("unknown transport");
    run("pingpong", &["-h", &format!("sm://absent-{}", std::process::id())]).fails_with("cannot reach");
}

#[test]
fn pingpong_runs_between_two_network_namespaces() {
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

    let mut server = start(left.command(path("pingpong")).arg("-s"));
    let uri = server.line();
    assert!(uri.starts_with("tcp://10.77.0.1:"), "{uri}");
    let client =
        |args: &[&str]| start(right.command(path("pingpong")).args(["-h", &uri]).args(FEW).args(args)).succeeds();
    check_table(&client(&[]), "tcp://10.77.0.2:", 0, 16_384);
    check_table(&client(&["-r", "131072", "--bind", "tcp://10.77.0.2:0"]), "tcp://10.77.0.2:", 1, 131_072);
}

#[test]
fn echo_returns_each_line() {
    check_echo("echo_server");
}

#[test]
#[cfg(feature = "tokio")]
fn the_async_server_returns_each_line() {
    check_echo("async_server");
}

#[test]
#[cfg(feature = "tokio")]
fn the_async_server_answers_a_client_that_pipelines() {
    for bind in local_uris() {
        let mut server = run("async_server", &[bind]);
        let (uri, endpoint) = (server.line(), Endpoint::bind(bind).unwrap());
        let connection = endpoint.connect_blocking(&uri, b"", Attribute::ReliableOrdered, 0, None).unwrap();
        let messages = (0..2000).map(|number| format!("{number:100}").into_bytes());
        messages.clone().for_each(|message| connection.send_silent(&message, 0).unwrap());
        for message in messages {
            match endpoint.wait_event_timeout(std::time::Duration::from_secs(20)) {
                Some(OwnedEvent::Recv { data, .. }) => assert_eq!(*data, message),
                other => panic!("expected a reply, got {other:?}"),
            }
        }
    }
}

fn check_echo(example: &str) {
    for bind in local_uris() {
        let mut server = run(example, &[bind]);
        let uri = server.line();
        let lines = ["hello", "", "grüße", &"x".repeat(16_384)];
        let mut client = run("echo_client", &[&uri]);
        writeln!(client.child.stdin.as_mut().unwrap(), "{}", lines.join("\n")).unwrap();
        assert_eq!(client.succeeds(), lines);

        let mut client = run("echo_client", &[&uri, bind]);
        writeln!(client.child.stdin.as_mut().unwrap(), "{}", "x".repeat(16_385)).unwrap();
        client.fails_with("over the limit of 16384");
    }
}

#[test]
fn workers_keep_each_connection_in_order() {
    for bind in local_uris() {
        let mut server = run("workers", &["serve", bind]);
        let uri = server.line();
        for client in [(); 6].map(|()| run("workers", &["ask", &uri, bind])) {
            assert_eq!(client.succeeds(), ["1000 replies in order, and the total is 500500"]);
        }
    }
}

#[test]
fn file_copy_delivers_the_same_bytes() {
    let folder = scratch("file-copy");
    let [source, copy] = ["source", "copy"].map(|name| folder.join(name).to_str().unwrap().to_owned());
    for bind in local_uris() {
        for len in [0, (9 << 20) + 17] {
            let bytes: Vec<_> = (0..len).map(|index: u32| (index % 251) as u8).collect();
            fs::write(&source, &bytes).unwrap();
            let mut receiver = run("file_copy", &["receive", &copy, bind]);
            let sender = run("file_copy", &["send", &source, &receiver.line(), bind]);
            let summary = format!("{len} bytes, CRC-32 {:08x}", crc32fast::hash(&bytes));
            assert_eq!(sender.succeeds(), [format!("sent {summary}")]);
            assert_eq!(receiver.succeeds(), [format!("received {summary}")]);
            run("file_copy", &["receive", &copy, bind]).fails_with("exists");
            assert!(fs::read(&copy).unwrap() == bytes);
            fs::remove_file(&copy).unwrap();
        }
    }
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn file_copy_leaves_no_partial_file_when_the_sender_dies() {
    let folder = scratch("file-copy-cut");
    let copy = folder.join("copy");
    let mut receiver = run("file_copy", &["receive", copy.to_str().unwrap(), "sm://"]);
    let mut sender = run("file_copy", &["send", "/dev/stdin", &receiver.line(), "sm://"]);
    sender.child.stdin.as_mut().unwrap().write_all(&vec![7; 3 << 19]).unwrap();
    wait_until("a chunk is stored", || fs::metadata(&copy).unwrap().len() > 0);
    drop(sender);
    receiver.fails_with("file_copy: the ");
    fs::remove_dir(folder).unwrap();
}

#[test]
fn all_to_all_runs_with_16_ranks_under_mpirun() {
    if Command::new("mpirun.mpich").arg("--version").output().is_err() {
        return skip("there is no mpirun.mpich: install mpich");
    }
    let Some(namespace) = Namespace::new() else { return };
    let folder = scratch("all-to-all");
    for bind in [None, Some("tcp://127.0.0.1:0")] {
        let mut mpirun = namespace.command("mpirun.mpich");
        mpirun.args(["-hosts", "localhost", "-n", "16"]).arg(path("all_to_all")).arg(&folder).args(bind);
        let lines = start(&mut mpirun).succeeds();
        assert_eq!(lines.len(), 16, "{lines:?}");
        for rank in 0..16 {
            assert!(
                lines.contains(&format!("rank {rank} of 16: 15 blocks of 65536 bytes arrived intact")),
                "{lines:?}"
            );
        }
    }
    fs::remove_dir(folder).unwrap();
}

#[test]
fn all_to_all_takes_its_rank_from_slurm_or_open_mpi() {
    let folder = scratch("all-to-all-launchers");
    let rank = |variables: &[(&str, &str)]| {
        start(Command::new(path("all_to_all")).arg(&folder).arg("sm://").env_clear().envs(variables.iter().copied()))
    };
    rank(&[]).fails_with("mpirun or srun");
    let first = rank(&[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "2")]);
    let second = rank(&[("OMPI_COMM_WORLD_RANK", "1"), ("OMPI_COMM_WORLD_SIZE", "2")]);
    assert!(first.succeeds()[0].starts_with("rank 0 of 2") && second.succeeds()[0].starts_with("rank 1 of 2"));
    fs::remove_dir(folder).unwrap();
}

#[test]
fn the_deployment_pages_commands_print_what_it_shows() {
    let Some(_namespace) = Namespace::new() else { return };
    let page = include_str!("../docs/deployment.md");
    let block = |start| page.split_once(start).unwrap().1.split_once("```").unwrap().0;
    // The first paragraph builds the examples and finds them.
    let commands = block("```sh\n").split_once("\n\n").unwrap().1;
    let programs = ["echo_server", "keyed_client"].map(path);
    let mut unshare = Command::new("unshare");
    unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    // The server is the shell's child, and so ends with it whatever happens.
    unshare.args(["--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]);
    unshare.arg(format!("PATH=$0:$PATH; mount -t tmpfs scratch /run || exit; exec 2>&1\n{commands}"));
    let lines = start(unshare.arg(programs[0].parent().unwrap())).succeeds();
    let without_pid = |line: &str| line.split(' ').filter(|word| word.parse::<u32>().is_err()).collect::<String>();
    let shown: Vec<_> = block("```text\n").lines().map(without_pid).collect();
    assert_eq!(lines.iter().map(|line| without_pid(line)).collect::<Vec<_>>(), shown);
}

#[test]
#[cfg(feature = "tokio")]
fn the_object_store_returns_values_of_every_size_to_clients_that_overlap() {
    for bind in local_uris() {
        let mut server = run("object_store", &["serve", bind]);
        let uri = server.line();
        for lines in [(); 2].map(|()| run("object_store", &["try", &uri])).map(Running::succeeds) {
            assert_eq!(lines, [100, 10_000, 1 << 20, 64 << 20].map(|len| format!("stored and fetched {len} bytes")));
        }
    }
}

#[test]
fn the_pool_of_cache_pages_survives_a_writer_that_is_stopped_and_killed() {
    use rustix::process::{Pid, Signal, kill_process};
    for bind in local_uris() {
        let mut pool = run("cache_pages", &["pool", bind]);
        let uri = pool.line();
        let mut writer = run("cache_pages", &["write", &uri, "1000000"]);
        let signal = |signal, writer: &Running| kill_process(Pid::from_child(&writer.child), signal).unwrap();
        assert_eq!(pool.line(), "filled: 512 of 512 pages");
        // A writer that is stopped between two requests has no pages to lose, so it may take a few tries.
        wait_until("the pool takes pages back from a stopped writer", || {
            signal(Signal::STOP, &writer);
            run("cache_pages", &["write", &uri, "2"]).succeeds();
            std::thread::sleep(std::time::Duration::from_millis(1500));
            let is_late = pool.lines_so_far().iter().any(|line| line.starts_with("late: "));
            signal(Signal::CONT, &writer);
            // It uses every page again, and so finds any that was written late.
            (0..8).for_each(|_| assert!(pool.line().starts_with("filled: ")));
            is_late
        });
        writer.child.kill().unwrap();
        run("cache_pages", &["write", &uri, "8"]).succeeds();
        assert_eq!(pool.child.try_wait().unwrap(), None);
    }
}

#[test]
fn gpu_pages_runs_on_the_stand_in_for_the_driver() {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/cuda-for-the-example");
    start(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gpu/stand-in")).arg(folder)).succeeds();
    let lines = start(Command::new(path("gpu_pages")).env("LD_LIBRARY_PATH", folder)).succeeds();
    assert_eq!(lines, ["4 pages went from cuda:0 to cuda:1"]);
}

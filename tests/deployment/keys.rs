//! Endpoints that admit only peers with their key.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::{fs, thread};

use crate::assert_is;
use crate::hosts::*;
use crate::support::system::Usage;
use crate::support::*;

const SECRET: &str = "correct horse battery staple";

fn keyed(key: &str) -> Builder {
    Endpoint::builder().key(key)
}

fn every_link() -> Vec<String> {
    let network = ip_schemes().into_iter().map(|scheme| format!("{scheme}127.0.0.1:0"));
    network.chain(["sm://".into(), "ipc:///run/socket".into()]).collect()
}

fn boards_of(process: u32) -> usize {
    fs::read_to_string(format!("/proc/{process}/maps")).unwrap().matches("fabricci-ready-bitmap").count()
}

#[test]
fn peers_with_the_same_key_connect_and_all_others_are_told_why_not() {
    isolated(|| {
        for link in every_link() {
            let server = keyed(SECRET).bind(&link).unwrap();
            for (builder, cause) in [(Endpoint::builder(), "the client has none"), (keyed("guess"), "keys differ")] {
                let error = refusal(&builder.facing(server.uri()).unwrap(), server.uri(), PATIENCE);
                assert_is!(&error, Error::Authentication { .. });
                assert_names(&error, cause);
            }
            let client = keyed(SECRET).facing(server.uri()).unwrap();
            client.connect(server.uri(), b"the payload", Attribute::ReliableUnordered, 0, None).unwrap();
            // It is the server's first event, so the others raised none.
            let request = server.request();
            assert_eq!((request.payload(), request.attribute()), (&b"the payload"[..], Attribute::ReliableUnordered));
            request.accept(0);
            let (to_client, to_server) = (server.accepted().unwrap(), client.connected().unwrap());
            Pair { client, server, to_server, to_client }.assert_works();

            let open = Endpoint::bind(&link).unwrap();
            let error = refusal(&keyed(SECRET).facing(open.uri()).unwrap(), open.uri(), PATIENCE);
            assert_is!(&error, Error::Authentication { .. });
            assert_names(&error, "the server has none");
            open.assert_quiet();
        }
    });
}

#[test]
fn the_key_guards_every_listener_and_refused_peers_hold_nothing() {
    isolated(|| {
        let echo = Echo::from(Process::spawn("", |_| {
            let builder = keyed(SECRET).same_host(true).also_listen("ipc:///run/socket").max_requests(1);
            serve(&builder.bind("tcp://0.0.0.0:5555").unwrap());
        }));
        let ways = [(false, "tcp://localhost:5555"), (true, "tcp://localhost:5555"), (false, "ipc:///run/socket")];
        let open = |key| ways.map(|(near, uri)| (keyed(key).same_host(near).facing(uri).unwrap(), uri));
        let members = open(SECRET);
        members.iter().for_each(|(member, uri)| _ = talk(member, uri));
        eventually("the server has the two local members' boards beside its own", || boards_of(echo.id()) == 3);
        let (before, strangers) = (Usage::of(echo.id()), open("guess"));
        for (stranger, uri) in strangers.iter().cycle().take(60) {
            assert_is!(refusal(stranger, uri, PATIENCE), Error::Authentication { .. });
        }
        before.await_return(echo.id());
    });
}

/// Whether the endpoint at a socket file passes a descriptor to a client that opens rings and then says nothing.
fn shares_a_file_with_a_silent_client(path: &str) -> bool {
    use rustix::net::*;
    let open = || socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    let receive = |socket: &OwnedFd| {
        sockopt::set_socket_timeout(socket, sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
        let (mut note, mut space) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let len = recvmsg(socket, &mut [IoSliceMut::new(&mut note)], &mut control, RecvFlags::empty()).unwrap().bytes;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        (len != 0).then_some((note, file))
    };
    // The rings are those of a real client, which is never run again.
    let (listener, lender) = (open(), format!("{path}.lender"));
    bind(&listener, &SocketAddrUnix::new(&lender).unwrap()).and_then(|()| listen(&listener, 1)).unwrap();
    let client = keyed("guess").progress(fabricci::Progress::Manual).bind("sm://").unwrap();
    client.ask(&format!("ipc://{lender}"));
    let (note, rings) = receive(&accept(&listener).unwrap()).unwrap();

    let (socket, rings) = (open(), [rings.as_ref().unwrap().as_fd()]);
    connect(&socket, &SocketAddrUnix::new(path).unwrap()).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&rings));
    sendmsg(&socket, &[IoSlice::new(&note)], &mut control, SendFlags::empty()).unwrap();
    std::iter::from_fn(|| receive(&socket)).any(|(_, file)| file.is_some())
}

#[test]
fn only_a_peer_that_has_proved_itself_gets_memory_that_others_share() {
    isolated(|| {
        let server = keyed(SECRET).bind("ipc:///run/keyed").unwrap();
        assert!(!shares_a_file_with_a_silent_client("/run/keyed"));

        let boards = || boards_of(std::process::id());
        let member = keyed(SECRET).bind("sm://").unwrap();
        let before = boards();
        let _connections = member.pair_with(&server);
        eventually("each end has the other's board", || boards() == before + 2);
    });
}

/// Carries one connection to `target`, and returns all that passed: towards it, and back.
fn record(listener: TcpListener, target: &str) -> [Vec<u8>; 2] {
    let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(target).unwrap());
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut all, mut piece) = (Vec::new(), [0; 4096]);
        while let Ok(len @ 1..) = from.read(&mut piece) {
            all.extend(&piece[..len]);
            to.write_all(&piece[..len]).ok();
        }
        to.shutdown(Shutdown::Both).ok();
        all
    };
    thread::scope(|scope| {
        let back = scope.spawn(|| copy(&far, &near));
        [copy(&near, &far), back.join().unwrap()]
    })
}

#[test]
fn even_in_clear_the_key_never_travels_or_prints_and_the_payload_waits_for_the_proofs() {
    isolated(|| {
        let keyed = |key| keyed(key).encryption(fabricci::Encryption::Off);
        let contains = |bytes: &[u8], text: &str| bytes.windows(text.len()).any(|window| window == text.as_bytes());
        for (server, admits) in [(keyed(SECRET), true), (keyed("another"), false), (Endpoint::builder(), false)] {
            let _server = server.bind("tcp://127.0.0.1:5555").map(|server| (server.event_channel(0), server)).unwrap();
            let listener = TcpListener::bind("127.0.0.1:5556").unwrap();
            let recorder = thread::spawn(|| record(listener, "127.0.0.1:5555"));
            let client = keyed(SECRET).bind("tcp://127.0.0.1:0").unwrap();
            client.connect("tcp://127.0.0.1:5556", b"the payload", Attribute::ReliableOrdered, 0, None).unwrap();
            if admits {
                drop(_server.0.as_ref().unwrap().recv_timeout(PATIENCE).unwrap());
            }
            client.connected().unwrap_err();
            let [sent, answered] = recorder.join().unwrap();
            assert_eq!(contains(&sent, "the payload"), admits);
            assert!(!contains(&sent, SECRET) && !contains(&answered, SECRET));
        }
        assert_eq!(format!("{:?}", keyed(SECRET)), format!("{:?}", keyed("another")));
    });
}

#[test]
fn a_key_file_holds_bytes_or_trimmed_text_and_a_bad_one_is_named() {
    isolated(|| {
        let from_file = || Endpoint::builder().key_file("/run/key").bind("sm://");
        assert_names(&from_file().unwrap_err(), "the key file \"/run/key\": No such file");
        for (text, cause) in [("\n".into(), "the key is empty"), ("x".repeat(5000), "over the limit of 4096")] {
            fs::write("/run/key", text).unwrap();
            assert_names(&from_file().unwrap_err(), cause);
        }
        assert_names(&keyed("").bind("sm://").unwrap_err(), "the key is empty");
        let server = keyed(SECRET).bind("sm://").unwrap();
        for end in ["", "\n", "\r\n", " \n\t\n"] {
            fs::write("/run/key", format!("{SECRET}{end}")).unwrap();
            from_file().unwrap().pair_with(&server).1.disconnect();
        }
        fs::write("/run/key", format!("\u{feff}{SECRET}\r\n")).unwrap();
        from_file().unwrap().pair_with(&server);
        // Random bytes may start or end like white space, and must match the same bytes given to `key`.
        let bytes = b" \xff\x00\n";
        fs::write("/run/key", bytes).unwrap();
        from_file().unwrap().pair_with(&Endpoint::builder().key(bytes).bind("sm://").unwrap());
    });
}

#[test]
fn a_configuration_file_gives_an_unchanged_program_all_the_settings() {
    isolated(|| {
        fs::write("/run/the #1 key", SECRET).unwrap();
        configure(
            "[store]\ntransport = tcp\nip = 0.0.0.0\nport = 5555\nsame_host = yes\n\
             advertise = \"tcp://store.example:7777\"\nipc = '/run/a socket'\nkey_file = \"the #1 key\"  # beside this file",
        );
        let echo = Echo::from(Process::spawn("", |_| serve(&Endpoint::new().unwrap())));
        assert_eq!(echo.uri, "tcp://store.example:7777");
        for uri in ["ipc:///run/a%20socket", "tcp://localhost:5555"] {
            assert_eq!(talk(&keyed(SECRET).same_host(true).facing(uri).unwrap(), uri).transport(), Transport::Sm);
            assert_is!(refusal(&Endpoint::facing(uri).unwrap(), uri, PATIENCE), Error::Authentication { .. });
        }
        configure("[store]\ntransport = tcp\nkey_file = absent");
        assert_is!(Endpoint::new(), Err(Error::Config { ref reason, .. }) if reason.contains("/run/absent"));
    });
}

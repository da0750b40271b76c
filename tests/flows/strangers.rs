//! Flows that reach the wrong server, and sockets that have no right to join.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::support::*;
use crate::*;

const GREETING_LEN: usize = 16;
/// A header, the channel's number and the secret.
const JOIN_LEN: usize = 8 + 4 + 16;

fn read<const LEN: usize>(mut socket: &TcpStream) -> [u8; LEN] {
    let mut bytes = [0; LEN];
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

fn rest_of(mut socket: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_connection_carries_on_when_its_flows_reach_another_server_or_none() {
    let other = builder().bind(TCP).unwrap();
    // This one has a connection with the same number, and flows on offer.
    let (busy, busy_network) = capped_pair(builder().flows(2), builder(), Cap::EachFlow);
    let deaf = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM, None).unwrap();
    rustix::net::bind(&deaf, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let refusing = format!("tcp://{}", TcpListener::from(deaf.try_clone().unwrap()).local_addr().unwrap());
    for (uri, relayed) in [(other.uri(), 4), (busy.server.uri(), 4), (&refusing, 1)] {
        let (pair, network) = usual_pair();
        network.lead_to(uri);
        if uri == busy.server.uri() {
            Initiator::client(&busy).spread(Bulk::Write, &busy_network, 2);
        }
        Initiator::client(&pair).write_plenty();
        let have_failed = || network.flows().len() == relayed && network.open_flows().len() == 1;
        Initiator::client(&pair).transfer_until(Bulk::Write, "the flows have been refused", have_failed);
        assert!(network.flows()[1..].iter().all(|flow| flow.carried() < KIB));
        pair.assert_works();
    }
    other.assert_quiet();
    busy.assert_works();
}

#[test]
fn only_the_holders_of_both_secrets_make_a_flow_and_only_once() {
    let (pair, network) = usual_pair();
    let mock = TcpListener::bind("127.0.0.1:0").unwrap();
    network.lead_to(&format!("tcp://{}", mock.local_addr().unwrap()));
    Initiator::client(&pair).transfer_until(Bulk::Write, "the client has dialled", || network.flows().len() == 4);
    let [silent, mut wrong_answer, mut no_answer] = [(); 3].map(|()| mock.accept().unwrap().0);
    let [greeting, ..] = [&silent, &wrong_answer, &no_answer].map(read::<GREETING_LEN>);
    [&wrong_answer, &no_answer].into_iter().for_each(|mut socket| socket.write_all(&greeting).unwrap());
    let [join, _] = [&wrong_answer, &no_answer].map(read::<JOIN_LEN>);

    let show = |join: &[u8]| {
        let mut socket = TcpStream::connect(tcp_address(pair.server.uri()).unwrap()).unwrap();
        socket.write_all(&[&greeting, join].concat()).unwrap();
        assert_eq!(read(&socket), greeting);
        socket
    };
    // The flow's number, the channel's, and each end of the secret.
    for at in [7, 8, 11, 12, JOIN_LEN - 1] {
        let mut forged = join;
        forged[at] ^= 1;
        assert_eq!(rest_of(&show(&forged)), []);
    }
    let admitted = show(&join);
    let mut joined = read::<{ 8 + 16 }>(&admitted);
    assert_eq!(rest_of(&show(&join)), [], "a ticket worked twice");

    joined[8] ^= 1;
    wrong_answer.write_all(&joined).unwrap();
    // A message of one byte.
    no_answer.write_all(&[1, 0x10, 0, 0, 0, 0, 0, 0, b'x']).unwrap();
    // The silent one gets no ticket, and is closed when the connection is idle.
    for socket in [wrong_answer, no_answer, silent] {
        assert_eq!(rest_of(&socket), []);
    }
    pair.assert_works();
}

#[test]
fn a_peer_that_keeps_asking_for_flows_is_dropped_before_its_answers_pile_up() {
    let mock = TcpListener::bind("127.0.0.1:0").unwrap();
    let (client, server) = (builder().bind(TCP).unwrap(), builder().bind(TCP).unwrap());
    client.ask(&format!("tcp://{}", mock.local_addr().unwrap()));
    let greeting = read::<GREETING_LEN>(&mock.accept().unwrap().0);
    let [ask, retire, retired] = [2, 6, 7].map(|flags| [0, flags, 0, 0, 0, 0, 0, 0]);
    let mut socket = TcpStream::connect(tcp_address(server.uri()).unwrap()).unwrap();
    socket.write_all(&[&greeting[..], &[ask, retire, retired].concat().repeat(1000)].concat()).unwrap();
    let mut answers = Vec::new();
    socket.set_read_timeout(Some(ms(5000))).unwrap();
    let outcome = socket.read_to_end(&mut answers);
    assert!(answers.len() < KIB, "{} bytes", answers.len());
    assert!(outcome.is_ok() || outcome.unwrap_err().kind() == std::io::ErrorKind::ConnectionReset);
}

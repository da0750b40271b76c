"""The one stream of events."""

import pytest

import fabricci
from fabricci.events import Connect, ConnectRequest, Disconnected, KeepaliveTimedOut, Recv, Send, Wake, Writable
from support import LONG, Pair, echo, in_thread, python


def test_a_conversation_is_taken_apart_by_match(endpoint: fabricci.Endpoint, link: str) -> None:
    seen: list[object] = []
    with fabricci.Endpoint(link) as client:
        client.start_connect(endpoint.uri, b"hello", context="dial")
        match endpoint.next_event(LONG):
            case ConnectRequest(request) if request.payload == b"hello":
                accepted = request.accept()
        for event in client.events():
            match event:
                case Connect(connection, "dial", None) if connection:
                    connection.start_send(b"ping", context=("any", "object"))
                case Send(_, context, None):
                    seen.append(context)
                    assert endpoint.next_event(LONG) == Recv(accepted, b"ping")  # type: ignore[arg-type]
                    accepted.send(b"pong")
                    accepted.close()
                case Recv(_, message):
                    seen.append(bytes(message))
                case Disconnected(_, reason):
                    seen.append(reason)
                    client.close()
    assert seen == [("any", "object"), b"pong", "closed"]


def test_failures_are_events_with_their_contexts(pair: Pair, link: str) -> None:
    with fabricci.Endpoint(link) as gone, gone.allocate(8) as stale:
        pass
    pair.client.start_connect(gone.uri, context=1)
    event = pair.client.next_event(LONG)
    assert isinstance(event, Connect) and (event.context, type(event.error)) == (1, fabricci.Unreachable)
    pair.to_server.start_write(pair.client.allocate(8), stale.handle, context=0)
    event = pair.client.next_event(LONG)
    assert isinstance(event, Send) and (event.context, type(event.error)) == (0, fabricci.RmaFailed)


def test_writable_follows_full(pair: Pair) -> None:
    pair.to_client.pause()
    pair.to_server.queue_limit = 1
    with pytest.raises(fabricci.Full):
        for _ in range(10_000):
            pair.to_server.start_send(bytes(60_000))
    pair.to_client.resume()
    for _ in range(pair.to_server.counters().messages_sent):
        pair.to_client.recv(LONG)
    assert pair.client.next_event(LONG) == Writable(pair.to_server)
    pair.to_server.start_send(b"fits")


def test_events_that_other_waits_met_keep_their_order(pair: Pair) -> None:
    for data in (b"1", b"2"):
        pair.to_server.start_send(data).wait(LONG)
    pair.to_client.start_send(b"reply", context="sent").wait(LONG)
    events = [pair.server.next_event(0) for _ in range(3)]
    assert [bytes(event.message) if isinstance(event, Recv) else type(event) for event in events] == [b"1", b"2", Send]


def test_recv_takes_a_connection_out_of_the_events_and_close_ends_them(pair: Pair) -> None:
    for data in (b"1", b"2"):
        pair.to_server.start_send(data, context="unwanted").wait(LONG)
    assert pair.to_client.recv(LONG) == b"1"
    pair.to_server.close()
    for endpoint in (pair.server, pair.client):
        with pytest.raises(TimeoutError):
            endpoint.next_event(0.02)
    assert [bytes(message) for message in pair.to_client] == [b"2"]


def test_a_peer_that_came_and_went_before_the_first_event_was_taken_is_not_lost(pair: Pair) -> None:
    pair.to_server.send(b"result")
    pair.client.close()
    del pair.to_client
    with pytest.raises(TimeoutError):
        pair.server.accept(0.05)
    received, ended = pair.server.next_event(5), pair.server.next_event(5)
    assert isinstance(received, Recv) and received.message == b"result"
    assert ended == Disconnected(received.connection, "closed")


def test_wake_reaches_a_waiting_thread(endpoint: fabricci.Endpoint) -> None:
    waiting = in_thread(endpoint.next_event)
    endpoint.wake("stop")
    assert waiting.result(LONG) == Wake("stop")


def test_a_frozen_peer_is_silent_and_a_killed_one_is_lost(endpoint: fabricci.Endpoint, link: str) -> None:
    peer = python(echo, link)
    connection = endpoint.connect(peer.line())
    peer.freeze()
    connection.keepalive = 0.05
    assert endpoint.next_event(LONG) == KeepaliveTimedOut(connection)
    peer.kill()
    assert endpoint.next_event(LONG) == Disconnected(connection, "lost")

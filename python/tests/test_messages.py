"""Connecting, sending and receiving with the blocking classes."""

import array
import mmap
import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import fabricci
from support import LONG, MIB, Pair, echo, in_thread, pattern, python


def test_every_kind_and_size_of_buffer_comes_back_from_another_process(endpoint: fabricci.Endpoint, link: str) -> None:
    peer = python(echo, link)
    with endpoint.connect(peer.line()) as connection, mmap.mmap(-1, MIB) as mapped:
        mapped[:] = pattern(MIB)
        for length in (0, 1, 65536, 65537, 20 * MIB):
            data = pattern(length, length)
            for buffer in (data, bytearray(data), memoryview(data), np.frombuffer(data, np.uint8)):
                connection.send(buffer)
                assert bytes(connection.recv(LONG)) == data
        others: list[Any] = [array.array("d", [1.5, 2.5]), np.eye(300), np.array(7), np.arange(3).astype("M8[s]")]
        for other, data in [*((other, other.tobytes()) for other in others), (mapped, mapped[:])]:
            connection.send(other)
            assert bytes(connection.recv(LONG)) == data
    peer.finish()


def test_a_message_of_two_gibibytes_needs_no_setting() -> None:
    pair = Pair("sm://")
    with pair.server, pair.client, mmap.mmap(-1, (2 << 30) + 1, mmap.MAP_PRIVATE) as mapped:
        mapped[-4:] = b"end!"
        with pytest.raises(ValueError, match="over the limit of 2147483648"):
            pair.to_server.send(mapped)
        with memoryview(mapped)[:-1] as longest:
            pair.to_server.send(longest)
        message = pair.to_client.recv(LONG)
        assert (len(message), bytes(memoryview(message)[-3:])) == (2 << 30, b"end")


def test_a_buffer_may_be_changed_and_resized_once_send_returns(pair: Pair) -> None:
    for length in [10, MIB] * 20:
        buffer = bytearray(pattern(length))
        pair.to_server.send(buffer)
        buffer[-1] ^= 1
        buffer.clear()
        assert bytes(pair.to_client.recv(LONG)) == pattern(length)


def test_a_message_is_a_read_only_buffer_that_outlives_everything(pair: Pair) -> None:
    pair.to_server.send(np.arange(4.0))
    message = pair.to_client.recv(LONG)
    assert message == np.arange(4.0).tobytes()
    assert message != b"other"
    assert repr(message).startswith("<Message of 32 bytes")
    values = np.frombuffer(message)
    del message
    pair.server.close()
    assert (values.tolist(), values.flags.writeable, values.flags.aligned) == ([0, 1, 2, 3], False, True)


def test_iteration_gives_all_that_was_sent_and_ends_with_the_connection(pair: Pair) -> None:
    sent = [str(number).encode() for number in range(3000)]
    for data in sent:
        pair.to_server.send(data)
    pair.to_server.close()
    assert [bytes(message) for message in pair.to_client] == sent
    with pytest.raises(fabricci.Disconnected, match="the peer closed") as end:
        pair.to_client.recv()
    assert end.value.reason == "closed"
    assert pair.to_client.counters().messages_received == pair.to_server.counters().messages_sent == 3000
    with pytest.raises(ConnectionError, match="this program closed it"):
        pair.to_server.send(b"late")


def test_waits_time_out_and_lose_nothing(pair: Pair) -> None:
    for wait in (pair.to_client.recv, pair.server.accept, pair.server.next_request, pair.server.next_event):
        for timeout in (0, 0.01):
            with pytest.raises(TimeoutError, match="waiting for"):
                wait(timeout)
        with pytest.raises(ValueError, match="zero or more seconds"):
            wait(-1)
    pair.to_server.start_send(b"here").wait(LONG)
    assert pair.to_client.recv(0) == b"here"


def test_a_request_can_be_looked_at_and_answered_once(endpoint: fabricci.Endpoint, link: str) -> None:
    with fabricci.Endpoint(facing=endpoint.uri) as client:
        refused = in_thread(lambda: client.connect(endpoint.uri, b"stranger"))
        request = endpoint.next_request(LONG)
        assert (request.payload, request.peer_uri) == (b"stranger", client.uri)
        match request.origin:
            case fabricci.Process(pid, uid):
                assert (link, pid, uid) == ("sm://", os.getpid(), os.geteuid())
            case origin:
                assert isinstance(origin, fabricci.Address) and origin.host == "127.0.0.1"
        with pytest.raises(ValueError, match="over the limit of 1024"):
            request.reject(bytes(1025))
        request.reject(b"who?")
        with pytest.raises(fabricci.Rejected, match="who") as rejection:
            refused.result()
        assert pickle.loads(pickle.dumps(rejection.value)).reason == b"who?"
        with pytest.raises(fabricci.Closed, match="answered already"):
            request.accept()

        welcome = in_thread(lambda: client.connect(endpoint.uri, attribute="reliable_unordered"))
        connection = endpoint.next_request(LONG).accept()
        assert connection.attribute == welcome.result().attribute == "reliable_unordered"
        assert link.startswith(connection.transport)
        with pytest.raises(TimeoutError):
            client.connect(endpoint.uri, timeout=0.05)


def test_only_peers_with_the_key_get_in(link: str, tmp_path: Path) -> None:
    (tmp_path / "key").write_bytes(b"k" * 32 + b"\n")
    with fabricci.Endpoint(link, key=b"k" * 32) as server:
        with fabricci.Endpoint(link, key=b"x" * 32) as stranger, pytest.raises(fabricci.AuthenticationFailed):
            stranger.connect(server.uri)
        with fabricci.Endpoint(link, key_file=tmp_path / "key") as friend:
            accepting = in_thread(lambda: server.accept(LONG))
            friend.connect(server.uri).send(b"in")
            assert accepting.result().recv(LONG) == b"in"


def test_settings_take_effect(link: str, tmp_path: Path) -> None:
    ipc = f"ipc://{tmp_path}/socket"
    with fabricci.Endpoint(link, also_listen=[ipc], max_send_size=100, send_timeout=None, keepalive=9) as server:
        assert server.uris == [server.uri, ipc]
        with fabricci.Endpoint(facing=ipc, dial_only=True) as client:
            client.start_connect(ipc)
            connection = server.accept(LONG)
            assert (connection.max_send_size, connection.send_timeout, connection.keepalive) == (100, None, 9)
            connection.send_timeout, connection.keepalive, connection.queue_limit = 1.5, None, 4096
            assert (connection.send_timeout, connection.keepalive, connection.queue_limit) == (1.5, None, 4096)
            assert (client.uri, server.counters().connections_opened) == ("", 1)
    device = next(device for device in fabricci.devices() if device.transport == "sm")
    with fabricci.Endpoint(device=device.name) as endpoint:
        assert endpoint.uri.startswith("sm://")


@pytest.mark.parametrize("is_paused", [False, True])
def test_unread_messages_hold_back_only_their_sender(pair: Pair, is_paused: bool) -> None:
    accepting = in_thread(lambda: pair.server.accept(LONG))
    other, other_end = pair.client.connect(pair.server.uri), accepting.result()
    reading = in_thread(lambda: other_end.recv(LONG))
    if is_paused:
        pair.to_client.pause()
    pair.to_server.queue_limit, sent = 100_000, 0
    with pytest.raises(TimeoutError, match="nothing was sent"):
        while sent < 2000:
            pair.to_server.send(pattern(60_000, sent), timeout=0.1)
            sent += 1
    other.send(b"past them")
    assert reading.result() == b"past them"
    if is_paused:
        with pytest.raises(TimeoutError):
            pair.to_client.recv(0)
        pair.to_client.resume()
    sending = in_thread(lambda: pair.to_server.send(pattern(60_000, sent)))
    for number in range(sent + 1):
        assert bytes(pair.to_client.recv(LONG)) == pattern(60_000, number)
    sending.result()


def test_the_bytes_of_a_key_file_are_the_same_key_as_the_file(link: str, tmp_path: Path) -> None:
    path = tmp_path / "key"
    path.write_bytes(b"k" * 32 + b"\n")
    with fabricci.Endpoint(link, key_file=path) as server, fabricci.Endpoint(link, key=path.read_bytes()) as client:
        accepting = in_thread(lambda: server.accept(LONG))
        client.connect(server.uri).send(b"in")
        assert accepting.result().recv(LONG) == b"in"

"""Flushing, waiting for room or for the end, and handing an address to a successor."""

import asyncio
import dataclasses
import os

import pytest

import fabricci
from fabricci import aio
from support import LONG, MIB, Pair, connected, echo, in_thread, pattern, python


def fill(connection: fabricci.Connection | aio.Connection, length: int) -> int:
    """Starts sends until one finds no room, and gives their number."""
    connection.queue_limit, count = 2 * length, 0
    try:
        while True:
            connection.start_send(bytes(length))
            count += 1
    except fabricci.Full:
        return count


def test_flush_waits_for_arrival_and_tells_of_a_loss(endpoint: fabricci.Endpoint, link: str) -> None:
    peer = python(echo, link)
    connection = endpoint.connect(peer.line())
    connection.flush(LONG)
    peer.freeze()
    connection.send(pattern(MIB))
    with pytest.raises(fabricci.TimedOut, match="earlier sends to arrive"):
        connection.flush(0.05)
    assert not connection.closed
    peer.kill()
    with pytest.raises(fabricci.Disconnected):
        connection.flush(LONG)
    assert (connection.wait_closed(LONG), connection.closed) == ("lost", True)


def test_a_flushed_message_has_arrived(pair: Pair) -> None:
    for count in range(1, 20):
        pair.to_server.send(pattern(1000))
        pair.to_server.flush(LONG)
        assert pair.to_client.counters().messages_received == count


def test_closed_is_true_at_both_ends_and_takes_no_message(pair: Pair) -> None:
    with pytest.raises(fabricci.TimedOut, match="the connection to end"):
        pair.to_client.wait_closed(0)
    waiting = in_thread(lambda: pair.to_server.wait_closed(LONG))
    pair.to_server.send(b"last")
    pair.to_server.close()
    assert (waiting.result(), pair.to_client.wait_closed(LONG)) == ("closed", "closed")
    assert (pair.to_server.closed, pair.to_client.closed, pair.server.closed) == (True, True, False)
    assert list(pair.to_client) == [b"last"]
    pair.server.close()
    assert (pair.to_client.closed, pair.server.closed) == (True, True)


@pytest.mark.parametrize("length", [1000, MIB])
def test_wait_writable_waits_until_a_refused_start_would_succeed(pair: Pair, length: int) -> None:
    pair.to_server.wait_writable(0)
    pair.to_client.pause()
    sent = 0
    # The `Writable` events are never taken, which must not end a later wait.
    for _ in range(3):
        with pytest.raises(fabricci.TimedOut, match="room"):
            while True:
                sent += fill(pair.to_server, length)
                pair.to_server.wait_writable(0.05)
                pair.to_server.start_send(bytes(length))
                sent += 1
        waiting = in_thread(lambda: pair.to_server.wait_writable(LONG))
        pair.to_client.resume()
        while sent:
            assert len(pair.to_client.recv(LONG)) == length
            sent -= 1
        waiting.result()
        pair.to_client.pause()
    fill(pair.to_server, length)
    pair.to_client.close()
    pair.to_server.wait_closed(LONG)
    with pytest.raises(fabricci.Disconnected):
        pair.to_server.wait_writable(LONG)
    pair.to_server.close()


def test_tasks_await_room_arrival_and_the_end(link: str) -> None:
    async def produce(connection: aio.Connection, reader: aio.Connection) -> int:
        # Otherwise a quick link might never be full.
        reader.pause()
        connection.queue_limit, refusals = MIB, 0
        for number in range(50):
            while True:
                try:
                    connection.start_send(pattern(MIB // 2, number))
                    break
                except fabricci.Full:
                    refusals += 1
                    reader.resume()
                    await connection.wait_writable(LONG)
        await connection.flush(LONG)
        assert connection.counters().queued_operations == 0
        connection.close()
        return refusals

    async def consume(connection: aio.Connection) -> list[bytes]:
        return [bytes(message) async for message in connection]

    async def main() -> None:
        async with connected(link) as (ours, theirs):
            tasks = produce(ours, theirs), consume(theirs), theirs.wait_closed(LONG)
            refusals, messages, reason = await asyncio.gather(*tasks)
            assert 0 < refusals <= 50
            assert (messages, reason) == ([pattern(MIB // 2, number) for number in range(50)], "closed")

    asyncio.run(main())


def test_a_successor_binds_while_the_old_server_drains(pair: Pair) -> None:
    accepting = in_thread(lambda: pair.server.accept(LONG))
    pair.server.stop_listening()
    with pytest.raises(fabricci.Closed, match="stopped listening"):
        accepting.result()
    with fabricci.Endpoint(pair.server.uri) as successor:
        accepting = in_thread(lambda: successor.accept(LONG))
        for ours, theirs in [
            (pair.client.connect(successor.uri), accepting.result()),
            (pair.to_server, pair.to_client),
        ]:
            ours.send(b"hello")
            assert theirs.recv(LONG) == b"hello"


def test_a_task_that_accepts_hears_that_listening_has_stopped(link: str) -> None:
    async def main() -> None:
        async with aio.Endpoint(link) as endpoint:
            asyncio.get_running_loop().call_later(0.02, endpoint.stop_listening)
            with pytest.raises(fabricci.Closed, match="stopped listening"):
                await endpoint.accept(LONG)

    asyncio.run(main())


def test_an_error_names_the_origin_of_a_peer_that_only_dials(endpoint: fabricci.Endpoint) -> None:
    accepting = in_thread(lambda: endpoint.accept(LONG))
    with fabricci.Endpoint(facing=endpoint.uri, dial_only=True) as client:
        client.connect(endpoint.uri)
    origin = accepting.result().origin
    name = f"{origin.host}:{origin.port}" if isinstance(origin, fabricci.Address) else f"process {os.getpid()}"
    with pytest.raises(fabricci.Disconnected, match=f"the connection with {name}"):
        accepting.result().recv(LONG)


def test_counters_are_listed_by_name_and_rma_tells_its_method(pair: Pair) -> None:
    methods = [pair.to_server.rma_method]
    with pair.client.allocate(100) as ours, pair.server.allocate(100) as theirs:
        pair.to_server.write(ours, theirs.handle)
    assert [*methods, pair.to_server.rma_method] == [None, "copy" if pair.to_server.transport == "sm" else "frames"]
    counts = dict(pair.client.counters().items())
    assert (counts["bytes_written"], len(counts)) == (100, len(dataclasses.fields(fabricci.Counters)))

"""Peers that die or freeze, and objects that are closed or dropped in any order."""

import contextlib
import signal
import time
from collections.abc import Callable

import pytest

import fabricci
from support import LONG, MIB, Pair, echo, in_thread, own_pool, python


def test_a_killed_peer_fails_every_wait(endpoint: fabricci.Endpoint, link: str) -> None:
    peer = python(own_pool, link, MIB)
    connection = endpoint.connect(peer.line())
    handle, region = connection.recv(LONG), endpoint.allocate(MIB)
    peer.freeze()

    def flood() -> None:
        while True:
            connection.send(bytes(60_000))

    transfer = connection.start_write(region, handle)
    waits = [in_thread(wait) for wait in (connection.recv, transfer.wait, flood, lambda: connection.send(region))]
    assert not transfer.done()
    peer.kill()
    for wait in waits:
        with pytest.raises(ConnectionError, match="died"):
            wait.result(LONG)
    with pytest.raises(fabricci.Disconnected) as end:
        list(connection)
    assert end.value.reason == "lost"


def test_a_frozen_peer_runs_out_the_keepalive_and_the_send_timeout(endpoint: fabricci.Endpoint, link: str) -> None:
    peer = python(echo, link)
    connection = endpoint.connect(peer.line())
    peer.freeze()
    connection.keepalive = 0.05
    with pytest.raises(fabricci.Disconnected, match="silent") as end:
        for _ in range(round(LONG / 0.02)):
            with contextlib.suppress(TimeoutError):
                connection.recv(0.02)
    assert end.value.reason == "timed_out"

    peer = python(echo, link)
    connection = endpoint.connect(peer.line())
    peer.freeze()
    connection.send_timeout = 0.05
    with pytest.raises(TimeoutError, match="waiting for the peer"):
        connection.send(bytearray(64 * MIB))
    with pytest.raises(fabricci.Disconnected, match="took nothing"):
        connection.recv()


def test_close_raises_for_what_a_frozen_peer_never_got_and_a_with_block_prints(
    link: str, capfd: pytest.CaptureFixture[str]
) -> None:
    for ending in ("close", "with"):
        peer = python(echo, link)
        with fabricci.Endpoint(link, linger=0.2) as endpoint:
            connection = endpoint.connect(peer.line())
            peer.freeze()
            for _ in range(3):
                connection.send(bytes(MIB))
            if ending == "close":
                with pytest.raises(fabricci.Undelivered, match="3 of its sends") as lost:
                    endpoint.close()
                assert lost.value.count == 3
        assert capfd.readouterr().err.count("3 of its sends") == (ending == "with")


@pytest.mark.parametrize("length", [8 * MIB, 16_384])
def test_two_peers_that_each_send_and_then_read_finish_the_swap(pair: Pair, length: int) -> None:
    def swap(connection: fabricci.Connection) -> int:
        for _ in range(48 * MIB // length):
            connection.send(bytearray(length))
        return sum(len(connection.recv(LONG)) for _ in range(48 * MIB // length))

    swaps = [in_thread(lambda: swap(pair.to_server)), in_thread(lambda: swap(pair.to_client))]
    assert [each.result(LONG) for each in swaps] == [48 * MIB] * 2


def drop_beside_a_paused_reader(link: str) -> None:
    server, client = fabricci.Endpoint(link), fabricci.Endpoint(link)
    client.start_connect(server.uri)
    server.accept(LONG).pause()
    event = client.next_event(LONG)
    assert isinstance(event, fabricci.events.Connect) and event.connection
    event.connection.send(bytes(MIB))
    try:
        print("dropping", flush=True)
        del client, event
        while True:
            time.sleep(0.01)
    except KeyboardInterrupt:
        print("interrupted", flush=True)


def test_ctrl_c_ends_the_wait_of_a_dropped_endpoint(link: str) -> None:
    program = python(drop_beside_a_paused_reader, link)
    assert program.line() == "dropping"
    time.sleep(0.3)
    start = time.monotonic()
    program.process.send_signal(signal.SIGINT)
    assert program.line() == "interrupted"
    assert time.monotonic() - start < 10


def test_a_buffer_whose_send_failed_may_be_resized(pair: Pair) -> None:
    pair.to_client.pause()
    buffer = bytearray(64 * MIB)
    transfer = pair.to_server.start_send(buffer)
    pair.to_client.close()
    with pytest.raises(fabricci.Disconnected):
        transfer.wait(LONG)
    pair.client.close()
    buffer.clear()


def test_closing_ends_the_waits_of_other_threads(pair: Pair) -> None:
    reading = in_thread(pair.to_client.recv)
    others = [in_thread(wait) for wait in (pair.server.accept, pair.server.next_event)]
    pair.to_client.close()
    with pytest.raises(fabricci.Disconnected, match="this program closed it"):
        reading.result(LONG)
    pair.server.close()
    for wait in others:
        with pytest.raises(fabricci.Closed, match="endpoint is closed"):
            wait.result(LONG)


def test_any_order_of_closing_and_deleting_leaves_views_valid(link: str) -> None:
    def program(link: str) -> None:
        import contextlib
        import random
        from typing import Any

        from support import Pair, in_thread

        def use(things: dict[str, Any]) -> None:
            with contextlib.suppress(fabricci.Error, KeyError):
                things["to_server"].start_send(things["allocated"])
            with contextlib.suppress(fabricci.Error, KeyError):
                things["to_server"].start_read(things["allocated"], things["registered"].handle)
            with contextlib.suppress(fabricci.Error, KeyError):
                things["to_server"].write(things["allocated"], things["window"].handle, timeout=0.01)

        for seed in range(25):
            things = vars(Pair(link))
            things["allocated"] = things["client"].allocate(MIB)
            things["registered"] = things["server"].register(bytearray(MIB))
            things["window"] = things["registered"].window(things["to_client"], [(0, MIB)])
            things["to_server"].send(bytes(MIB))
            things["message"] = things["to_client"].recv(LONG)
            views = [memoryview(things[name]) for name in ("allocated", "message")]
            steps = [(name, closes) for name in things for closes in (False, True)]
            random.Random(seed).shuffle(steps)
            for name, closes in steps:
                using = in_thread(lambda: use(things))  # noqa: B023
                if not closes:
                    del things[name]
                elif hasattr(things.get(name), "__exit__"):
                    things[name].__exit__()
                using.result()
            assert all(view == bytes(MIB) for view in map(bytes, views))
        print("survived")

    assert python(program, link).finish(may_lose_sends=True) == "survived"


def test_a_finalizer_that_a_send_sets_off_may_use_the_endpoint(pair: Pair) -> None:
    class Chatty(bytearray):
        def __del__(self) -> None:
            pair.to_server.send(b"freed")

    pair.to_server.start_send(Chatty(MIB))
    assert len(pair.to_client.recv(LONG)) == MIB
    assert pair.to_client.recv(LONG) == b"freed"


def test_ctrl_c_interrupts_every_wait_within_100_ms(link: str) -> None:
    def program(link: str) -> None:
        import signal

        from support import Pair

        pair = Pair(link)
        pair.to_client.pause()
        stalled = pair.to_server.start_send(bytes(64 * MIB))
        with pair.server, fabricci.Endpoint(link, linger=LONG * 2, send_timeout=None) as lingering:
            lingering.start_connect(pair.server.uri)
            pair.server.accept().pause()
            event = lingering.next_event()
            assert isinstance(event, fabricci.events.Connect) and event.connection
            event.connection.send(bytes(64 * MIB))
            waits: list[Callable[[], object]] = [pair.to_server.recv, pair.server.accept, pair.client.next_event]
            waits += [stalled.wait, lingering.close, lambda: pair.client.connect(pair.server.uri, timeout=LONG * 2)]
            # An alarm raises as Ctrl-C does, and cannot come before the wait has begun to be tried.
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            for wait in waits:
                try:
                    due = time.monotonic() + 0.02
                    signal.setitimer(signal.ITIMER_REAL, 0.02)
                    wait()
                except KeyboardInterrupt:
                    print(time.monotonic() - due)

    # A busy machine can only make an answer later, so each wait has three tries.
    delays = [LONG] * 6
    for _ in range(3):
        if max(delays) >= 0.1:
            tried = map(float, python(program, link).finish(may_lose_sends=True).split())
            delays = [min(both) for both in zip(delays, tried, strict=True)]
    assert max(delays) < 0.1


def test_a_real_ctrl_c_ends_a_server_that_waits(link: str) -> None:
    peer = python(echo, link)
    peer.line()
    peer.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in peer.process.communicate(timeout=LONG)[1]
    assert peer.process.returncode == -signal.SIGINT


def test_a_linger_of_none_outlasts_a_peer_that_is_silent_for_longer_than_the_default_allows(link: str) -> None:
    peer = python(echo, link)
    endpoint = fabricci.Endpoint(link, linger=None)
    connection = endpoint.connect(peer.line())
    peer.freeze()
    transfer = connection.start_send(b"last")
    closing = in_thread(endpoint.close)
    time.sleep(2.5)
    assert not closing.done()
    peer.process.send_signal(signal.SIGCONT)
    closing.result(LONG)
    transfer.wait(0)

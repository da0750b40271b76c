"""What an endpoint holds, and that dropped objects give it back."""
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

import array
import asyncio
import contextlib
import gc
import os
import sys
import time
import warnings
import weakref

import pytest

import fabricci
from fabricci import aio
from support import LONG, MIB, pattern, python


def test_messages_that_nobody_reads_stay_within_the_budget(link):
    def receiver(link):
        from support import memory

        with fabricci.Endpoint(link, max_receive_bytes=32 * MIB) as endpoint:
            print(endpoint.uri, flush=True)
            before = memory("VmRSS")
            connections = [endpoint.accept(LONG) for _ in range(30)]
            with contextlib.suppress(TimeoutError):
                endpoint.accept(1)
            print((memory("VmHWM") - before) // MIB, flush=True)
            print(sum(bytes(connection.recv(LONG)) == pattern(8 * MIB) for connection in connections))

    peer, data = python(receiver, link), pattern(8 * MIB)
    with fabricci.Endpoint(link) as endpoint:
        uri = peer.line()
        for _ in range(30):
            endpoint.connect(uri).send(data)
        # Beside the budget, each connection has its rings or buffers.
        assert int(peer.line()) <= 32 + 30
        assert peer.finish() == "30"


def test_spare_memory_is_freed_before_more_is_asked_for(link):
    def receiver(link):
        from support import memory

        with fabricci.Endpoint(link) as endpoint:
            print(endpoint.uri, flush=True)
            connection, before = endpoint.accept(LONG), memory("VmRSS")
            while len(connection.recv(LONG)):
                connection.send(b"next")
            print((memory("VmHWM") - before) // MIB)

    peer, data = python(receiver, link), memoryview(bytes(200 * MIB))
    with fabricci.Endpoint(link) as endpoint:
        connection = endpoint.connect(peer.line())
        for length in range(4, 201, 28):
            connection.send(data[: length * MIB])
            connection.recv(LONG)
        connection.send(b"")
        assert int(peer.finish()) <= 200 + 80


@pytest.mark.parametrize("reads", [False, True], ids=["never read", "read once"])
@pytest.mark.parametrize("drops_first", [False, True], ids=["ended first", "dropped first"])
def test_ended_connections_whose_objects_are_dropped_are_freed(link, reads, drops_first):
    def program(link, reads, drops_first):
        from support import Pair, in_thread, memory

        pair, data = Pair(link), bytes(2 * MIB)
        before = memory("VmRSS")
        for _ in range(60):
            connecting = in_thread(lambda: pair.client.connect(pair.server.uri))
            theirs, ours = pair.server.accept(LONG), connecting.result()
            if reads:
                ours.send(b"header")
                theirs.recv(LONG)
            if drops_first:
                del theirs
            ours.start_send(data).wait(LONG)
            ours.close()
            with contextlib.suppress(TimeoutError):
                pair.server.accept(0.002)
            theirs = None
        deadline = time.monotonic() + 15
        while memory("VmRSS") > before + 40 * MIB and time.monotonic() < deadline:
            time.sleep(0.05)
        print((memory("VmRSS") - before) // MIB)

    assert int(python(program, link, reads, drops_first).finish()) <= 40


@pytest.mark.parametrize("kind", ["bytearray", "array", "view"])
def test_a_buffer_that_refers_to_its_own_region_is_collected(pair, kind):
    class Buffer(bytearray):
        pass

    class Array(array.array):
        pass

    buffer = Array("B", bytes(8)) if kind == "array" else Buffer(8)
    buffer.region = pair.server.register(memoryview(buffer) if kind == "view" else buffer)
    handle, reference, source = buffer.region.handle, weakref.ref(buffer), pair.client.register(b"01234567")
    gc.collect()
    pair.to_server.write(source, handle)
    assert bytes(buffer) == b"01234567"
    del buffer
    gc.collect()
    assert reference() is None
    with pytest.raises(fabricci.RmaFailed):
        pair.to_server.write(source, handle)


def test_a_started_rma_keeps_its_region_only_until_it_ends(pair):
    class Buffer(bytearray):
        pass

    source, target = Buffer(pattern(16 * MIB)), bytearray(16 * MIB)
    reference, region = weakref.ref(source), pair.server.register(target)
    pair.to_server.start_write(pair.client.register(source), region.handle, message=b"done")
    del source
    assert pair.to_client.recv(LONG) == b"done" and target == pattern(16 * MIB)
    pair.to_server.start_send(b"behind it").wait(LONG)
    assert reference() is None


def test_an_asyncio_endpoint_that_nothing_refers_to_is_closed_with_a_warning(link):
    async def use_one():
        with pytest.raises(TimeoutError):
            await aio.Endpoint(link).accept(0.01)

    async def main():
        async with aio.Endpoint(link):
            pass
        before = len(os.listdir("/proc/self/fd"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(5):
                await use_one()
            gc.collect()
        assert [warning.category for warning in caught] == [ResourceWarning] * 5
        while len(os.listdir("/proc/self/fd")) > before:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(main(), LONG))


def test_a_task_that_only_its_wait_refers_to_is_not_collected(link):
    async def serve(endpoint):
        async with endpoint:
            connection = await endpoint.accept()
            await connection.send(await connection.recv())

    async def main():
        endpoint = aio.Endpoint(link)
        uri = endpoint.uri
        asyncio.create_task(serve(endpoint))  # noqa: RUF006
        del endpoint
        await asyncio.sleep(0.01)
        gc.collect()
        async with aio.Endpoint(link) as client:
            connection = await client.connect(uri)
            await connection.send(b"alive")
            assert await connection.recv(LONG) == b"alive"

    asyncio.run(main())


def test_a_region_s_finalizer_runs_no_python_code_that_could_swallow_ctrl_c(endpoint):
    buffer, calls = bytearray(8), []
    region = endpoint.register(buffer)
    sys.settrace(lambda frame, *_: calls.append(frame.f_code.co_name))
    del region
    sys.settrace(None)
    assert calls == []
    buffer.append(0)

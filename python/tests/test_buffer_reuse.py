"""Once the program can see that a call or a transfer has ended, its buffer is the program's again."""
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

import asyncio
import signal
import sys
import time

import numpy as np
import pytest

import fabricci
from fabricci import aio
from fabricci.events import Send
from support import LONG, MIB, Program, connected, echo, in_thread, own_pool, pattern, python, source_of


def test_a_transfer_on_a_closed_connection_ends_only_when_it_has_done_with_its_buffer(pair):
    pair.to_client.pause()
    array = np.full(8 * MIB, 1, np.uint8)
    transfer = pair.to_server.start_send(array)
    pair.to_server.close()
    resuming = in_thread(pair.to_client.resume)
    reading = in_thread(lambda: [bytes(message) for message in pair.to_client])
    while not transfer.done():
        pass
    array[:] = 2
    resuming.result(LONG)
    assert reading.result(LONG) == [b"\1" * array.size]


@pytest.mark.parametrize("way", ["cancelled", "timed out"])
def test_an_awaited_send_that_is_given_up_still_delivers_the_old_bytes(link, way):
    async def main():
        async with connected(link) as (sender, receiver):
            receiver.pause()
            buffer = bytearray(pattern(8 * MIB))
            sending = sender.send(buffer, timeout=0.02 if way == "timed out" else None)
            with pytest.raises((asyncio.TimeoutError, TimeoutError)):
                await asyncio.wait_for(sending, 0.02 if way == "cancelled" else LONG)
            buffer[:] = bytes(8 * MIB)
            buffer.clear()
            receiver.resume()
            assert bytes(await receiver.recv(LONG)) == pattern(8 * MIB)

    asyncio.run(main())


@pytest.mark.parametrize("way", [KeyboardInterrupt, TimeoutError])
def test_a_blocking_send_that_is_given_up_still_delivers_the_old_bytes(pair, way):
    pair.to_client.pause()
    buffer = bytearray(pattern(8 * MIB))
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    if way is KeyboardInterrupt:
        in_thread(lambda: (wait_for_a_queue(pair.to_server), signal.raise_signal(signal.SIGVTALRM)))
    with pytest.raises(way):
        pair.to_server.send(buffer, timeout=0.02 if way is TimeoutError else LONG)
    signal.signal(signal.SIGVTALRM, handler)
    buffer[:] = bytes(8 * MIB)
    buffer.clear()
    pair.to_client.resume()
    assert bytes(pair.to_client.recv(LONG)) == pattern(8 * MIB)


def wait_for_a_queue(connection):
    while not connection.counters().queued_operations:
        pass


@pytest.mark.parametrize("call", ["read", "write"])
def test_an_rma_that_has_timed_out_leaves_its_region_alone(endpoint, link, call):
    owner = python(own_pool, link, 64 * MIB)
    connection = endpoint.connect(owner.line())
    handle, buffer = connection.recv(LONG), np.full(64 * MIB, 254, np.uint8)
    region = endpoint.register(buffer)
    owner.freeze()
    with pytest.raises(TimeoutError):
        getattr(connection, call)(region, handle, timeout=0.02)
    buffer[:] = 255
    owner.process.send_signal(signal.SIGCONT)
    theirs = np.zeros_like(buffer)
    connection.read(endpoint.register(theirs), handle)
    assert (buffer == 255).all()
    assert not (theirs == 255).any()


@pytest.mark.parametrize("way", ["done", "event"])
def test_a_buffer_may_be_resized_once_its_send_is_seen_to_have_ended(pair, way):
    reading = in_thread(lambda: sum(1 for _ in pair.to_client))
    for _ in range(50):
        buffer = bytearray(MIB)
        transfer = pair.to_server.start_send(buffer, context=way if way == "event" else None)
        if way == "event":
            assert pair.client.next_event(LONG) == Send(pair.to_server, way, None)
        while way == "done" and not transfer.done():
            pass
        buffer.clear()
    pair.to_server.close()
    assert reading.result(LONG) == 50


def test_the_send_of_an_array_does_not_wait_for_the_peer_s_answer(endpoint, link):
    peer = python(echo, link)
    connection = endpoint.connect(peer.line())
    peer.freeze()
    array = np.full(65_537, 1, np.uint8)
    connection.send(array, timeout=5)
    array[:] = 2
    peer.process.send_signal(signal.SIGCONT)
    assert connection.recv(LONG) == b"\1" * array.size


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_write_that_failed_unseen_fails_the_next_fenced_one(pair, is_kept):
    ours, theirs = pair.client.allocate(8), pair.server.allocate(8)
    with pair.server.allocate(8) as stale:
        pass
    transfer = pair.to_server.start_write(ours, stale.handle)
    while not transfer.done():
        pass
    if not is_kept:
        del transfer
    with pytest.raises(TimeoutError):
        pair.to_server.recv(0.01)
    with pytest.raises(fabricci.RmaFailed):
        pair.to_server.write(ours, theirs.handle, fence=True, message=b"all there")
    pair.to_server.send(b"after")
    assert pair.to_client.recv(LONG) == b"after"


def test_a_failure_that_was_seen_stops_no_later_fence(pair):
    ours, theirs = pair.client.allocate(8), pair.server.allocate(8)
    with pair.server.allocate(8) as stale, pytest.raises(fabricci.RmaFailed):
        stale.close()
        pair.to_server.start_write(ours, stale.handle).wait(LONG)
    pair.to_server.write(ours, theirs.handle, fence=True, message=b"all there")
    assert pair.to_client.recv(LONG) == b"all there"


@pytest.mark.parametrize("flag", ["neg", "conj"])
def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused(pair, flag):
    """A stand-in for PyTorch's lazy negation and conjugation."""

    class Lazy:
        def __dlpack__(self, **options):
            return np.array([2.0]).__dlpack__(**options)

        def is_neg(self):
            return flag == "neg"

        def is_conj(self):
            return flag == "conj"

    for use in (pair.to_server.send, pair.client.register):
        with pytest.raises(fabricci.InvalidArgument, match=f"resolve_{flag}"):
            use(Lazy())


def test_pages_written_into_a_mapped_file_on_a_full_disk_fail(link, tmp_path):
    def program(link, folder):
        import subprocess

        import numpy as np

        from support import Pair

        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", folder], check=True)
        pair, pool = Pair(link), np.memmap(f"{folder}/pool", mode="w+", shape=4 * MIB)
        ours, theirs = pair.client.register(pattern(4 * MIB)), pair.server.register(pool)
        try:
            pair.to_server.write_pages(ours, theirs.handle, 1024, range(2048), range(0, 4096, 2))
        except fabricci.RmaFailed:
            pair.to_server.send(b"alive")
            print(bytes(pair.to_client.recv(LONG)))

    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-c", source_of(program, link, str(tmp_path))]
    assert Program(*command).finish() == "b'alive'"


def test_a_peer_that_was_stopped_never_fetches_what_is_stored_after_a_write_timed_out(endpoint, link):
    peer = python(own_pool, link, MIB)
    connection = endpoint.connect(peer.line())
    handle, source = connection.recv(LONG), np.full(MIB, 1, np.uint8)
    region = endpoint.register(source)
    connection.write(region, handle)
    peer.freeze()
    with pytest.raises(TimeoutError):
        connection.write(region, handle, timeout=0.05)
    source[:] = 2
    peer.process.send_signal(signal.SIGCONT)
    connection.read(region, handle)
    assert set(source) == {1}


def test_cancelling_the_await_of_a_transfer_takes_its_buffer_back(link):
    async def main():
        async with connected(link) as (sender, receiver):
            receiver.pause()
            buffer = bytearray(pattern(8 * MIB))
            with pytest.raises((asyncio.TimeoutError, TimeoutError)):
                await asyncio.wait_for(sender.start_send(buffer), 0.02)
            buffer[:] = bytes(8 * MIB)
            buffer.clear()
            receiver.resume()
            assert bytes(await receiver.recv(LONG)) == pattern(8 * MIB)

    asyncio.run(main())


@pytest.mark.parametrize("call", ["revoke", "counters"])
def test_the_finalizer_of_a_sent_buffer_may_use_what_its_thread_is_calling(link, call):
    def program(link, call):
        import contextlib
        import time

        from support import Pair, in_thread

        class Buffer(bytearray):
            def __del__(self):
                alive.pop()
                if is_calling:
                    window.revoke() if call == "revoke" else pair.client.close()

        pair, alive, is_calling, end = Pair(link), [], False, time.monotonic() + 0.5
        region = pair.client.allocate(4096)
        in_thread(lambda: [None for _ in pair.to_client])
        with contextlib.suppress(fabricci.Closed):
            while time.monotonic() < end:
                if len(alive) < 2:
                    alive.append(1)
                    pair.to_server.start_send(Buffer(200_000))
                window, is_calling = region.window(pair.to_server, [(0, 10)]), True
                window.revoke() if call == "revoke" else pair.client.counters()
                is_calling = False
        print("ended")

    assert python(program, link, call).finish(may_lose_sends=True) == "ended"


async def cancel_asleep(task, endpoint, is_woken):
    """Cancels a task that sleeps in a call, or one that has been woken there and has yet to run."""
    while not endpoint._waiters._sleepers:
        assert not task.done()
        await asyncio.sleep(0)
    if is_woken:
        endpoint._waiters.wake_all()
    assert task.cancel()


@pytest.mark.parametrize("is_woken", [False, True])
def test_cancelling_a_task_frees_the_buffer_of_its_recv_into_at_once(link, is_woken):
    async def main():
        async with aio.Endpoint(link) as server, aio.Endpoint(link) as client:
            sender, receiver = await asyncio.gather(client.connect(server.uri), server.accept(LONG))
            data, buffer = pattern(8 * MIB), bytearray(8 * MIB)
            receiving = asyncio.create_task(receiver.recv_into(buffer))
            await asyncio.sleep(0.01)
            sender.start_send(data)
            # The loop stands still meanwhile, so the task cannot take the message.
            deadline = time.monotonic() + LONG
            while buffer[MIB : 2 * MIB] != data[MIB : 2 * MIB] and buffer[-MIB:] != data[-MIB:]:
                assert time.monotonic() < deadline, "nothing landed in the buffer"
            await cancel_asleep(receiving, server, is_woken)
            buffer[:] = bytes(8 * MIB)
            assert bytes(await receiver.recv(LONG)) == data
            await asyncio.wait([receiving])
            assert (receiving.cancelled(), buffer) == (True, bytes(8 * MIB))

    asyncio.run(main())


@pytest.mark.parametrize("is_woken", [False, True])
@pytest.mark.parametrize("call", ["send", "start_send"])
def test_cancelling_a_task_frees_the_buffer_of_its_send_at_once(link, call, is_woken):
    async def send(sender, buffer):
        await getattr(sender, call)(buffer)

    async def main():
        async with aio.Endpoint(link) as server, aio.Endpoint(link) as client:
            sender, receiver = await asyncio.gather(client.connect(server.uri), server.accept(LONG))
            receiver.pause()
            buffer = bytearray(pattern(8 * MIB))
            await cancel_asleep(asyncio.create_task(send(sender, buffer)), client, is_woken)
            buffer[:] = bytes(8 * MIB)
            receiver.resume()
            assert bytes(await receiver.recv(LONG)) == pattern(8 * MIB)

    asyncio.run(main())


@pytest.mark.parametrize("call", ["read", "write"])
def test_cancelling_a_task_frees_the_region_of_its_rma_at_once(link, call):
    async def main():
        async with aio.Endpoint(link) as endpoint:
            owner = python(own_pool, link, 8 * MIB)
            connection = await endpoint.connect(owner.line())
            handle, buffer = await connection.recv(LONG), np.full(8 * MIB, 254, np.uint8)
            region, theirs = endpoint.register(buffer), np.zeros_like(buffer)
            owner.freeze()
            await cancel_asleep(asyncio.create_task(getattr(connection, call)(region, handle)), endpoint, False)
            buffer[:] = 255
            owner.process.send_signal(signal.SIGCONT)
            # The loop stands still meanwhile, so the cancelled task does not run.
            check, deadline = connection.start_read(endpoint.register(theirs), handle), time.monotonic() + LONG
            while not check.done():
                assert time.monotonic() < deadline
            check.result()
            assert (buffer == 255).all()
            assert not (theirs == 255).any()

    asyncio.run(main())


def test_a_cancelled_wait_for_room_holds_nothing_up(link):
    async def main():
        async with connected(link) as (sender, receiver):
            receiver.pause()
            sender.queue_limit = MIB
            sender.start_send(bytes(8 * MIB))
            with pytest.raises(fabricci.Full):
                sender.start_send(b"refused")
            with pytest.raises((asyncio.TimeoutError, TimeoutError)):
                await asyncio.wait_for(sender.wait_writable(), 0.02)
            receiver.resume()
            assert len(await receiver.recv(LONG)) == 8 * MIB
            await sender.flush(LONG)

    asyncio.run(main())

"""The classes of `fabricci.aio`."""

import asyncio
import inspect
import random
import sys
import threading
import time
from typing import no_type_check

import numpy as np
import pytest

import fabricci
from fabricci import aio
from fabricci.events import ConnectRequest, Recv, Wake
from support import LONG, MIB, connected, echo, own_pool, pattern, python


@pytest.mark.parametrize("name", ["Endpoint", "Connection", "ConnectRequest", "Transfer"])
def test_the_classes_have_the_shape_of_the_blocking_ones(name: str) -> None:
    def shape(kind: type) -> dict[str, object]:
        members = ((name, member) for name, member in inspect.getmembers(kind) if not name.startswith("_"))
        return {name: callable(member) and inspect.signature(member).parameters for name, member in members}

    ours, blocking = shape(getattr(aio, name)), shape(getattr(fabricci, name))
    assert blocking == {member: ours[member] for member in blocking}
    assert ours.keys() - blocking.keys() <= set(dir(asyncio.Future) if name == "Transfer" else ["register_async"])


def test_many_tasks_talk_at_once_with_no_other_thread(link: str) -> None:
    async def serve(server: aio.Endpoint) -> None:
        async with await server.accept(LONG) as connection:
            async for message in connection:
                await connection.send(message)

    async def ask(client: aio.Endpoint, uri: str, seed: int) -> None:
        with await client.connect(uri) as connection:
            for length in (0, 10, 100_000, 10):
                await connection.send(bytearray(pattern(length, seed)))
                assert bytes(await connection.recv(LONG)) == pattern(length, seed)

    async def main() -> None:
        async with aio.Endpoint(link) as server, aio.Endpoint(link) as client:
            threads = set(threading.enumerate())
            await asyncio.gather(*(serve(server) for _ in range(50)), *(ask(client, server.uri, n) for n in range(50)))
            assert set(threading.enumerate()) <= threads

    asyncio.run(main())


def test_cancelling_and_timing_out_lose_no_message(link: str) -> None:
    async def send(connection: aio.Connection) -> None:
        for number in range(300):
            await connection.send(str(number).encode())
            await asyncio.sleep(0.0005 * (number % 3))

    async def main() -> None:
        async with connected(link) as (sender, receiver):
            sending, chance = asyncio.create_task(send(sender)), random.Random(0)
            received: list[int] = []
            interruptions = 0
            while len(received) < 300:
                task = asyncio.create_task(receiver.recv(chance.choice([None, 0, 0.0002])))
                for _ in range(chance.randrange(4)):
                    await asyncio.sleep(0)
                task.cancel()
                try:
                    received.append(int(bytes(await task)))
                except (asyncio.CancelledError, fabricci.TimedOut):
                    interruptions += 1
            await sending
            assert received == list(range(300)) and interruptions

    asyncio.run(main())


def test_a_task_that_never_has_to_sleep_lets_others_run(link: str) -> None:
    async def main() -> None:
        async with aio.Endpoint(link) as endpoint:
            connection = await endpoint.connect(python(echo, link).line())
            timer = asyncio.create_task(asyncio.sleep(0.02))
            while not timer.done():
                await connection.send(b"again")
                assert await connection.recv(LONG) == b"again"

    asyncio.run(main())


def test_senders_that_wait_for_room_keep_their_order(link: str) -> None:
    async def main() -> None:
        async with connected(link) as (sender, receiver):
            sender.queue_limit = 1
            receiver.pause()
            lengths = random.Random(0).choices([1, 60_000, 200_000], k=200)
            sends = [
                asyncio.create_task(sender.send(bytes([number]) * length)) for number, length in enumerate(lengths)
            ]
            assert (await asyncio.wait(sends, timeout=0.05))[1]
            receiver.resume()
            assert [memoryview(await receiver.recv(LONG))[0] for _ in sends] == list(range(200))
            await asyncio.gather(*sends)

    asyncio.run(main())


def test_pages_move_and_a_killed_peer_fails_the_waits(link: str) -> None:
    async def main() -> None:
        owner, pool = python(own_pool, link, MIB), np.zeros((4, 1024), np.uint8)
        async with aio.Endpoint(link) as endpoint:
            connection, region = await endpoint.connect(owner.line()), endpoint.register(pool)
            handle = await connection.recv(LONG)
            await connection.read_pages(region, handle, 1024, [3, 2], [0, 1])
            await connection.start_write_pages(region, handle, 1024, [3], [9])
            await connection.read(region, handle, 1024, remote_offset=9 * 1024)
            assert pool[0].tobytes() + pool[2].tobytes() == pattern(2048)
            owner.freeze()
            waits = asyncio.gather(connection.recv(), connection.send(bytearray(64 * MIB)), return_exceptions=True)
            asyncio.get_running_loop().call_later(0.01, owner.kill)
            assert [type(end) for end in await waits] == [fabricci.Disconnected] * 2

    asyncio.run(main())


def test_a_wait_for_room_ends_with_a_peer_that_left_many_messages_unread(link: str) -> None:
    def burst(link: str) -> None:
        with fabricci.Endpoint(link) as endpoint:
            print(endpoint.uri, flush=True)
            connection = endpoint.accept(LONG)
            connection.pause()
            sys.stdin.readline()
            [connection.start_send(b"unread") for _ in range(2000)][-1].wait(LONG)
            print("sent", flush=True)
            sys.stdin.readline()

    async def flood(connection: aio.Connection) -> None:
        while True:
            await connection.send(bytes(60_000))

    async def main() -> None:
        peer = python(burst, link)
        async with aio.Endpoint(link) as endpoint:
            connection = await endpoint.connect(peer.line())
            connection.queue_limit = 1
            flooding, sent = asyncio.create_task(flood(connection)), -1
            while sent != (sent := connection.counters().messages_sent):
                await asyncio.sleep(0.1)
            # The loop stands still, so the messages and the end are all there before the task sees any.
            print(file=peer.process.stdin, flush=True)
            peer.line()
            peer.kill()
            time.sleep(0.1)
            with pytest.raises(fabricci.Disconnected):
                await asyncio.wait_for(flooding, 10)
            assert [bytes(await connection.recv(LONG)) for _ in range(2000)] == [b"unread"] * 2000

    asyncio.run(main())


def test_closing_ends_the_waits_of_other_tasks(link: str) -> None:
    async def main() -> None:
        async with connected(link) as (ours, _):
            asyncio.get_running_loop().call_later(0.01, ours.close)
            assert [message async for message in ours] == []
        async with aio.Endpoint(link) as endpoint:
            accepting = asyncio.create_task(endpoint.accept())
            await asyncio.wait([accepting], timeout=0.01)
        with pytest.raises(fabricci.Closed):
            await accepting

    asyncio.run(main())


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_cancelled_connect_leaves_no_connection(host: str) -> None:
    async def main() -> None:
        async with aio.Endpoint("tcp://127.0.0.1:0") as server, aio.Endpoint("tcp://127.0.0.1:0") as client:
            connecting = asyncio.create_task(client.connect(server.uri.replace("127.0.0.1", host)))
            request = await server.next_request(LONG)
            connecting.cancel()
            await asyncio.wait([connecting])
            waiting = asyncio.create_task(client.next_event())
            with pytest.raises(fabricci.Disconnected):
                await request.accept().recv(LONG)
            assert waiting.cancel()

    asyncio.run(main())


def test_events_come_on_one_loop_after_another(link: str) -> None:
    endpoint = aio.Endpoint(link)

    async def woken() -> object:
        threading.Timer(0.01, endpoint.wake, ["by a thread"]).start()
        return await endpoint.next_event(LONG)

    async def served() -> bytes:
        async with endpoint, aio.Endpoint(link) as client:
            connecting = asyncio.create_task(client.connect(endpoint.uri))
            async for event in endpoint.events():
                match event:
                    case ConnectRequest(request):
                        request.accept()
                        await (await connecting).send(b"hello")
                    case Recv(_, message):
                        await endpoint.close()
        return bytes(message)

    assert asyncio.run(woken()) == Wake("by a thread")
    assert asyncio.run(served()) == b"hello"


@no_type_check
def test_asyncio_s_wait_takes_transfers(link):
    async def main():
        async with connected(link) as (sender, receiver):
            receiver.pause()
            quick, slow = sender.start_send(b"quick"), sender.start_send(bytes(64 * MIB))
            assert await asyncio.wait([quick, slow], return_when=asyncio.FIRST_COMPLETED) == ({quick}, {slow})
            assert await asyncio.wait([slow], timeout=0.01) == (set(), {slow})
            receiver.close()
            assert await asyncio.wait([quick, slow], return_when=asyncio.FIRST_EXCEPTION) == ({quick, slow}, set())
            assert (quick.result(), type(slow.exception())) == (None, fabricci.Disconnected)

    asyncio.run(main())


def test_a_wait_for_a_transfer_outlasts_the_linger_that_delivers_it(link: str) -> None:
    async def main() -> None:
        async with aio.Endpoint(link) as server, aio.Endpoint(link) as client:
            sender, receiver = await asyncio.gather(client.connect(server.uri), server.accept(LONG))
            receiver.pause()
            waiting = asyncio.ensure_future(sender.start_send(bytearray(8 * MIB)))
            closing = asyncio.create_task(client.close())
            assert not (await asyncio.wait([waiting, closing], timeout=0.05))[0]
            receiver.resume()
            assert len(await receiver.recv(LONG)) == 8 * MIB
            await asyncio.wait_for(asyncio.gather(waiting, closing), LONG)

    asyncio.run(main())

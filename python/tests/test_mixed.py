"""Every call, mixed by seeded chance with cancellation, closing, forks and the reuse of buffers.

A message is its length, its number and then one repeated byte that follows from both, so each byte can be checked.
`FABRICCI_SEEDS` asks for more seeds.
"""
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

import asyncio
import contextlib
import os
import random
import struct
import sys
import threading

import numpy as np
import pytest

import fabricci
from fabricci import aio
from fabricci.events import ConnectRequest, Disconnected, Recv, Wake
from support import LONG, MIB, Program, in_thread, memory

BUDGET, LONGEST, PAGE, PAGES, CLIENTS = 8 * MIB, 3 * MIB, 4096, 256, 4
# What a buffer is refilled with as soon as it is free. No message or page holds it.
REFILL = 255
REPORT = b"report"


def message(number, length):
    return bytearray(struct.pack("QQ", length, number) + bytes([(number + length) % REFILL]) * (length - 16))


def number_of(data):
    length, number = struct.unpack_from("QQ", data)
    body = np.frombuffer(data, np.uint8)[16:]
    assert len(data) == length and (not body.size or body.min() == body.max() == (number + length) % REFILL)
    return number


class Server:
    """Lends each peer a pool, checks its messages, and reports their numbers. It reads by events or by `recv`."""

    def __init__(self, link, seed):
        self.endpoint = fabricci.Endpoint(link, max_receive_bytes=BUDGET)
        self.chance, self.loans, self.numbers, self.readers = random.Random(seed), {}, {}, []

    def run(self):
        print(self.endpoint.uri, flush=True)
        before = memory("VmRSS")
        for event in self.endpoint.events():
            match event:
                case ConnectRequest(request) if request.payload == b"stop":
                    request.reject()
                    break
                case ConnectRequest(request):
                    with contextlib.suppress(fabricci.Disconnected):
                        self.welcome(request.accept())
                case Recv(connection, data):
                    self.take(connection, data)
                    if self.chance.random() < 0.1:
                        connection.pause()
                        threading.Timer(0.02, self.wake, [connection]).start()
                case Wake(connection):
                    connection.resume()
                case Disconnected(connection, _):
                    self.end(connection)
            event = data = None
        for reader in self.readers:
            reader.result(LONG)
        self.endpoint.close()
        print(memory("VmHWM") - before)

    def wake(self, connection):
        with contextlib.suppress(fabricci.Closed):
            self.endpoint.wake(connection)

    def welcome(self, connection):
        size, chance = PAGE * PAGES, self.chance
        loan = self.endpoint.allocate(size) if chance.random() < 0.5 else self.endpoint.register(bytearray(size))
        self.loans[connection], self.numbers[connection] = loan, []
        if chance.random() < 0.5:
            loan = self.loans[connection] = loan.window(connection, [(0, size)])
        if chance.random() < 0.5:
            with contextlib.suppress(TimeoutError):
                connection.recv(0)
            self.readers.append(in_thread(lambda: self.read(connection)))
        connection.send(loan.handle)

    def read(self, connection):
        with contextlib.suppress(fabricci.Disconnected):
            while True:
                with contextlib.suppress(TimeoutError):
                    self.take(connection, connection.recv(0.001))
        self.end(connection)

    def take(self, connection, data):
        numbers = self.numbers[connection]
        if data == REPORT:
            connection.send(np.array(numbers, np.int64))
        else:
            numbers.append(number_of(data))
            assert len(numbers) == 1 or numbers[-2] < numbers[-1]

    def end(self, connection):
        del self.loans[connection], self.numbers[connection]


class Client:
    """One connection after another, of blocking calls in the loop's executor or of awaited ones."""

    def __init__(self, endpoint, uri, seed):
        self.endpoint, self.uri, self.chance = endpoint, uri, random.Random(seed)
        self.is_awaited = isinstance(endpoint, aio.Endpoint)

    async def call(self, method, *arguments, **options):
        if self.is_awaited:
            return await method(*arguments, **options)
        return await asyncio.to_thread(method, *arguments, **options)

    async def try_briefly(self, method, *arguments, **options):
        """Returns whether the call got to its end before it was cancelled or timed out."""
        patience = self.chance.choice([0, 1e-4, 1e-3, 1e-2, LONG])
        try:
            if self.is_awaited and self.chance.random() < 0.5:
                await asyncio.wait_for(method(*arguments, **options), patience)
            else:
                await self.call(method, *arguments, timeout=patience, **options)
        except (TimeoutError, asyncio.TimeoutError):
            assert patience < LONG
            return False
        return True

    async def finish(self, start, *arguments, **options):
        """Sees a transfer to its end in any way. Returns false if there was no room for it."""
        try:
            transfer = start(*arguments, **options)
        except fabricci.Full:
            return False
        while not (transfer.done() or await self.try_briefly(transfer.wait)):
            await asyncio.sleep(0)
        return True

    async def run(self):
        for _ in range(3):
            if self.is_awaited:
                connecting = asyncio.ensure_future(self.endpoint.connect(self.uri))
                await asyncio.sleep(self.chance.choice([0, 1e-3]))
                if not connecting.cancel():
                    connecting.result().close()
            await self.converse(await self.call(self.endpoint.connect, self.uri))

    async def converse(self, connection):
        self.connection, self.handle = connection, await self.call(connection.recv, LONG)
        connection.queue_limit = self.chance.choice([None, 1, 100_000])
        self.started, self.promised, self.pool = 0, set(), np.zeros((PAGES, PAGE), np.uint8)
        for _ in range(25):
            await self.chance.choice([self.send, self.send, self.send_many, self.move_pages, self.fork, self.listen])()
        await self.call(connection.send, REPORT)
        assert self.promised <= set(np.frombuffer(await self.call(connection.recv, LONG), np.int64).tolist())
        buffer = self.next_message()
        with contextlib.suppress(fabricci.Full):
            transfer = connection.start_send(buffer)
            connection.close()
            await self.call(transfer.wait, LONG)
            buffer[:] = bytes([REFILL]) * len(buffer)
        connection.close()

    def next_message(self):
        self.started += 1
        return message(self.started, self.chance.randint(16, self.chance.choice([100, 70_000, 300_000, LONGEST])))

    async def send(self):
        buffer, number = self.next_message(), self.started
        data = self.chance.choice([bytes, memoryview, lambda buffer: np.frombuffer(buffer, np.uint8)])(buffer)
        if self.chance.random() < 0.5:
            is_sent = await self.try_briefly(self.connection.send, data)
        else:
            is_sent = await self.finish(self.connection.start_send, data)
        buffer[:] = bytes([REFILL]) * len(buffer)
        if is_sent:
            self.promised.add(number)

    async def send_many(self):
        if self.is_awaited:
            await asyncio.gather(*(self.connection.send(self.next_message()) for _ in range(4)))
            self.promised.update(range(self.started - 3, self.started + 1))

    async def listen(self):
        with pytest.raises(TimeoutError):
            await self.call(self.chance.choice([self.connection.recv, self.endpoint.accept]), 1e-3)

    async def move_pages(self):
        """Writes some pages, refills ours, and reads the whole pool back."""
        chance, connection, size = self.chance, self.connection, PAGE * PAGES
        region = self.endpoint.allocate(size) if chance.random() < 0.5 else None
        ours = np.frombuffer(region or bytearray(size), np.uint8).reshape(PAGES, PAGE)
        region = region or self.endpoint.register(ours)
        ours[:] = value = chance.randrange(REFILL)
        pages = chance.sample(range(PAGES), chance.randint(1, PAGES))
        ranges = [(page * PAGE, page * PAGE + PAGE) for page in pages]
        name, shape = chance.choice([("pages", (PAGE, pages, pages)), ("ranges", (ranges, ranges))])
        if chance.random() < 0.5:
            has_landed = await self.try_briefly(getattr(connection, f"write_{name}"), region, self.handle, *shape)
        else:
            has_landed = await self.finish(getattr(connection, f"start_write_{name}"), region, self.handle, *shape)
        ours[:] = REFILL
        if not await self.try_briefly(connection.read, region, self.handle):
            ours[:] = REFILL
            await asyncio.sleep(0.002)
            assert ours.min() == REFILL
            await self.call(connection.read, region, self.handle)
        is_new = np.isin(np.arange(PAGES), pages)[:, None] & (ours == value)
        assert (is_new | (ours == self.pool)).all()
        assert not has_landed or is_new[pages].all()
        self.pool = ours.copy()

    async def fork(self):
        if self.chance.random() < 0.3:
            if (child := os.fork()) == 0:
                with contextlib.suppress(BaseException):
                    self.connection.close()
                    asyncio.run(self.endpoint.close()) if self.is_awaited else self.endpoint.close()
                    with pytest.raises(fabricci.Closed):
                        self.connection.start_send(b"from the child")
                    os._exit(0)
                os._exit(1)
            assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("FABRICCI_SEEDS", "2"))))
def test_no_mix_of_calls_gives_a_wrong_byte_or_breaks_the_budget(link, seed):
    async def main():
        with fabricci.Endpoint(link) as blocking:
            async with aio.Endpoint(link) as awaited:
                clients = [Client([blocking, awaited][at % 2], uri, seed * CLIENTS + at) for at in range(CLIENTS)]
                await asyncio.gather(*(client.run() for client in clients))
            with pytest.raises(fabricci.Rejected):
                blocking.connect(uri, b"stop")

    server = Program(sys.executable, "-c", f"import test_mixed; test_mixed.Server({link!r}, {seed}).run()")
    uri = server.line()
    try:
        asyncio.run(main())
    except fabricci.Disconnected:
        server.finish()
        raise
    # Past the budget there is one message for each reader, the pools, and the rings and buffers of the links.
    assert int(server.finish()) < BUDGET + CLIENTS * (LONGEST + PAGE * PAGES + 4 * MIB)

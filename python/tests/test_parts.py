"""Messages in parts, receiving into a buffer, and regions of many buffers."""

import asyncio
import gc
import operator
import weakref
from typing import Any

import numpy as np
import pytest

import fabricci
from support import LONG, MIB, Pair, connected, in_thread, memory, pattern

SIZES = [[], [0], [5, 0, 7], [40_000, 40_000], [8, MIB], [MIB, 1, 2, 70_000, 0, 3], [1000] * 300]


def test_a_message_acts_as_bytes_do(pair: Pair) -> None:
    texts = [b"", b"a", b"ab", b"b", "größe".encode()]
    for text in texts:
        pair.to_server.send(text)
    messages: list[Any] = [pair.to_client.recv(LONG) for _ in texts]
    for text, message in zip(texts, messages, strict=True):
        assert (hash(message), list(message), message.decode()) == (hash(text), list(text), text.decode())
        assert (b"ab" in message, 98 in message) == (b"ab" in text, 98 in text)
        for cut in [slice(None), slice(1, -1), slice(None, None, -2), slice(9, 20)]:
            assert (type(message[cut]), message[cut]) == (bytes, text[cut])
        for compare in [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]:
            expected = [compare(text, other) for other in texts]
            assert [compare(message, other) for other in texts] == expected
            assert [compare(message, other) for other in messages] == expected
            assert [compare(text, other) for other in messages] == expected
    assert ({b"ab": 1}[messages[2]], messages[2][-1], messages[4].decode("ascii", "ignore")) == (1, 98, "gre")
    with pytest.raises(IndexError):
        messages[1][1]


def test_parts_arrive_as_one_message_and_may_change_once_sent(pair: Pair) -> None:
    for sizes in SIZES:
        parts = [bytearray(pattern(size, seed)) for seed, size in enumerate(sizes)]
        whole, receiving = b"".join(parts), in_thread(lambda: [pair.to_client.recv(LONG) for _ in range(3)])
        pair.to_server.start_send(parts).wait(LONG)
        pair.to_server.send(tuple(map(bytes, parts)))
        pair.to_server.send(parts)
        for part in parts:
            part[:] = bytes(len(part) + 1)
        assert receiving.result() == [whole] * 3


def test_long_parts_are_not_copied_and_arrive_whole_after_a_timeout(pair: Pair) -> None:
    body, array = bytes(pattern(64 * MIB)), np.ones(8 * MIB, np.uint8)
    pair.to_client.pause()
    before = memory("VmRSS")
    pair.to_server.send([b"header", body])
    assert memory("VmRSS") - before < 32 * MIB
    pair.to_client.resume()
    assert memoryview(pair.to_client.recv(LONG))[6:].tobytes() == body
    pair.to_client.pause()
    with pytest.raises(fabricci.TimedOut):
        for _ in range(100):
            pair.to_server.send([b"header", array, array], timeout=0.05)
    array[:] = 0
    pair.to_server.close()
    pair.to_client.resume()
    assert {bytes(message) for message in pair.to_client} == {b"header" + b"\1" * (16 * MIB)}


def test_bad_parts_send_nothing(endpoint: fabricci.Endpoint, link: str) -> None:
    with fabricci.Endpoint(link, max_send_size=10) as server:
        accepting = in_thread(lambda: server.accept(LONG))
        connection: Any = endpoint.connect(server.uri)
        for parts, error, text in [
            ([b"a", "text"], TypeError, r"data\[1\]: .* not str"),
            ([b"a", [b"b"]], TypeError, "not list"),
            ([b"a", np.zeros(4, np.uint8)[::2]], fabricci.InvalidArgument, r"data\[1\]: .*strided"),
            ([b"a", bytes(10)], fabricci.InvalidArgument, "11 bytes, over the limit of 10"),
        ]:
            for send in [connection.send, connection.start_send]:
                with pytest.raises(error, match=text):
                    send(parts)
        connection.close()
        assert list(accepting.result()) == []


@pytest.mark.parametrize("length", [0, 100, 70_000, 4 * MIB])
def test_recv_into_fills_a_buffer_and_keeps_a_message_that_does_not_fit(pair: Pair, length: int) -> None:
    array = np.zeros(length // 4 + 10, np.uint32)
    with pytest.raises(fabricci.TimedOut):
        pair.to_client.recv_into(array, timeout=0.01)
    with pytest.raises(fabricci.InvalidArgument, match="read-only"):
        pair.to_client.recv_into(bytes(length))
    receiving = in_thread(lambda: pair.to_client.recv_into(array, timeout=LONG))
    pair.to_server.send(pattern(length))
    assert (receiving.result(), array.tobytes()[:length]) == (length, pattern(length))

    pair.to_server.send(pattern(length + 41, 1))
    pair.to_server.close()
    with pytest.raises(fabricci.BufferTooSmall) as refusal:
        pair.to_client.recv_into(array, timeout=LONG)
    larger = bytearray(refusal.value.needed)
    assert (pair.to_client.recv_into(larger), bytes(larger)) == (length + 41, pattern(length + 41, 1))
    larger.clear()
    with pytest.raises(fabricci.Disconnected, match="closed"):
        pair.to_client.recv_into(array, timeout=LONG)


def test_a_cancelled_recv_into_loses_nothing_and_frees_its_buffer(link: str) -> None:
    async def main() -> None:
        async with connected(link) as (ours, theirs):
            for turns in range(12):
                data, abandoned, kept = pattern(8 * MIB, turns), bytearray(8 * MIB), bytearray(8 * MIB + 1)
                receiving = asyncio.create_task(theirs.recv_into(abandoned))
                await asyncio.sleep(0)
                await ours.send([data[:5], data[5:]])
                for _ in range(turns):
                    await asyncio.sleep(0)
                if not receiving.cancel():
                    assert (receiving.result(), bytes(abandoned)) == (len(data), data)
                    continue
                await asyncio.wait([receiving])
                abandoned[:] = bytes(8 * MIB + 1)
                assert (await theirs.recv_into(kept, timeout=LONG), bytes(kept[:-1])) == (len(data), data)
                assert abandoned == bytes(8 * MIB + 1)
            await ours.send(b"")
            assert await theirs.recv_into(bytearray(), timeout=LONG) == 0

    asyncio.run(main())


def test_rma_and_windows_cross_the_seams_of_a_list_of_buffers(pair: Pair) -> None:
    data = pattern(3 * MIB)
    cuts = [0, 1000, 1000, MIB + 1, 2 * MIB, 3 * MIB]
    targets = [bytearray(stop - start) for start, stop in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    sources = (data[:77], np.frombuffer(data[77:], np.uint8))
    with pair.client.register(sources) as ours, pair.server.register(targets) as theirs:
        assert (len(ours), len(theirs)) == (3 * MIB, 3 * MIB)
        pair.to_server.write(ours, theirs.handle)
        assert b"".join(targets) == data
        with theirs.window_of_pages(pair.to_client, 600, np.array([1747, 1])) as window:
            pair.to_server.write(ours, window.handle, len(window))
        expected = bytearray(data)
        expected[600:1200], expected[1747 * 600 : 1748 * 600] = data[600:1200], data[:600]
        back = [np.zeros(MIB, np.uint8) for _ in range(3)]
        pair.to_server.read(pair.client.register(back), theirs.handle)
        assert np.concatenate(back).tobytes() == expected
        with pytest.raises(fabricci.InvalidArgument, match="piece 1 is page 3,"):
            theirs.window_of_pages(pair.to_client, MIB, [2, 3])
        with pytest.raises(BufferError):
            targets[3].clear()
    targets[3].clear()


def test_a_list_is_writable_only_if_all_its_buffers_are(pair: Pair) -> None:
    mixed: list[bytes | bytearray] = [bytearray(4), b"four"]
    for writable in (True, None):
        with pytest.raises(fabricci.InvalidArgument, match=r"buffer\[1\]: .*read-only"):
            pair.server.register(mixed, writable=writable)
    for theirs in (pair.server.register(mixed, writable=False), pair.server.register([b"all", b"constant"])):
        with pytest.raises(fabricci.RmaFailed, match="does not allow"):
            pair.to_server.write(pair.client.allocate(4), theirs.handle)
    with pytest.raises(fabricci.InvalidArgument, match="empty list"):
        pair.server.register([])
    assert len(pair.server.register([b"", b""])) == 0


def test_a_region_keeps_its_buffers_and_is_collected_in_a_cycle_with_one(endpoint: fabricci.Endpoint) -> None:
    class Layer(bytearray):
        region: fabricci.Region

    layers = [Layer(10), Layer(10)]
    region = layers[1].region = endpoint.register(layers)
    alive = [weakref.ref(layer) for layer in layers]
    layers.clear()
    gc.collect()
    assert all(layer() for layer in alive)
    del region
    gc.collect()
    assert not any(layer() for layer in alive)

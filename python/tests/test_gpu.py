"""Arrays on a GPU. Each test has its own process, on the stand-in for the driver unless FABRICCI_REAL_GPU is 1."""

import os
import subprocess
import sys
from collections.abc import Callable

import pytest

from support import LONG, MIB, ROOT, Program, source_of

IS_REAL = os.environ.get("FABRICCI_REAL_GPU") == "1"
Run = Callable[..., None]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    folder = tmp_path_factory.mktemp("cuda")
    subprocess.run([ROOT / "tests/gpu/stand-in", folder], check=True)
    return {"LD_LIBRARY_PATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])}


@pytest.fixture
def run(stand_in: dict[str, str]) -> Run:
    def run(function: Callable[..., None], *arguments: object, is_real: bool = IS_REAL) -> None:
        command = (sys.executable, "-X", "faulthandler", "-c", source_of(function, *arguments))
        Program(*command, env={} if is_real else stand_in).finish()

    return run


def move_pages(link: str, kind: str) -> None:
    import weakref

    import fake_cuda
    from support import Pair

    pair, make = Pair(link), getattr(fake_cuda, kind)
    source, target, host = make((4, 256), 7), make((4, 256), 0), bytearray(range(256)) * 8
    is_alive = weakref.ref(source)
    with pair.client.register(source, writable=True) as ours, pair.server.register(target, writable=True) as theirs:
        del source
        assert (len(ours), len(pair.client.register(make((0, 3), 0)))) == (2048, 0)
        pair.to_server.write_pages(ours, theirs.handle, 512, [0, 1], [3, 1], message=b"done")
        assert pair.to_client.recv(LONG) == b"done"
        assert target.seen() == (bytes(512) + b"\7" * 512) * 2
        with pair.server.register(host) as plain, theirs.window(pair.to_client, [(512, 1024)]) as window:
            pair.to_server.read(ours, plain.handle)
            pair.to_server.write(ours, window.handle, 512)
        assert target.seen()[512:1024] == host[:512]
        assert is_alive() is not None
    assert is_alive() is None


@pytest.mark.parametrize("kind", ["DlpackArray", "InterfaceArray"])
def test_an_array_is_registered_after_its_stream_and_kept_alive(run: Run, link: str, kind: str) -> None:
    run(move_pages, link, kind)


def move_layers(link: str) -> None:
    import pytest

    import fabricci
    from fake_cuda import DlpackArray, InterfaceArray
    from support import Pair

    pair = Pair(link)
    sources = [DlpackArray((2, 256), 1), DlpackArray((0, 256), 0), DlpackArray((2, 256), 2)]
    targets = [InterfaceArray((1, 256), 0), InterfaceArray((3, 256), 0)]
    with pair.client.register(sources) as ours, pair.server.register(targets) as theirs:
        with theirs.window_of_pages(pair.to_client, 1024, [1, 0]) as window:
            pair.to_server.write(ours, window.handle, message=b"done")
            assert pair.to_client.recv(LONG) == b"done"
        assert [layer.seen() for layer in targets] == [b"\2" * 512, b"\2" * 512 + b"\1" * 1024]
    with pytest.raises(fabricci.InvalidArgument, match="the host's memory, and the first in the GPU"):
        pair.client.register((sources[0], bytearray(8)), writable=False)


def test_a_list_of_arrays_is_one_region(run: Run, link: str) -> None:
    run(move_layers, link)


def refuse_arrays() -> None:
    import ctypes

    import pytest

    import fabricci
    from fake_cuda import DlpackArray, InterfaceArray, Memory
    from support import Pair

    pair, host, small = Pair("sm://"), ctypes.create_string_buffer(12), Memory((MIB,), 0)
    changes: dict[str, dict[str, object]] = {
        "strided": {"strides": (2, 6)},
        "mask": {"mask": object()},
        "not plain bytes": {"typestr": "|O8"},
        "stream 0": {"stream": 0},
        "out of range": {"data": (-1, False)},
        "does not lend": {"data": None},
        "not in a GPU's memory": {"data": (ctypes.addressof(host), False)},
        "past the end": {"data": (small.address.value + 2 * MIB - 11, False)},
    }
    for cause, change in changes.items():
        with pytest.raises(fabricci.InvalidArgument, match=cause):
            pair.client.register(InterfaceArray((2, 3), 0, **change))
    assert len(pair.client.register(InterfaceArray((2, 1, 3), 0, strides=(6, 99, 2)))) == 12
    assert len(pair.client.register(InterfaceArray((2, 3, 4), 0, strides=(8, 16, 2)))) == 48

    class Mapped(bytearray):
        __cuda_array_interface__ = InterfaceArray((1,), 0).__cuda_array_interface__

    assert len(pair.client.register(Mapped(5))) == 5

    constant = InterfaceArray((6,), 0, data=(small.address.value, True))
    with pytest.raises(fabricci.InvalidArgument, match="read-only"):
        pair.client.register(constant, writable=True)
    with pair.client.register(constant) as region, pytest.raises(fabricci.InvalidArgument, match="allocated"):
        memoryview(region)
    with pytest.raises(fabricci.InvalidArgument, match="register_gpu"):
        pair.client.register((ctypes.c_char * 12).from_address(small.address.value))

    permuted = DlpackArray((2, 3, 4), 0)
    permuted.strides = (4, 8, 1)
    assert len(pair.client.register(permuted)) == 48

    strided, other = DlpackArray((2, 3), 0), DlpackArray((2, 3), 0)
    strided.strides, other.device = (1, 3), (10, 0)
    with pytest.raises(fabricci.InvalidArgument, match="strided"):
        pair.client.register(strided)
    with pytest.raises((fabricci.InvalidArgument, TypeError), match=r"DLPack type 10|no buffer"):
        pair.client.register(other)
    with pytest.raises((fabricci.InvalidArgument, TypeError), match=r"DLPack type 2|no buffer"):
        pair.to_server.send(DlpackArray((2, 3), 0))
    assert not DlpackArray.lent


def test_a_wrong_array_is_refused_with_its_cause(run: Run) -> None:
    run(refuse_arrays)


def use_cupy_buffers() -> None:
    import contextlib
    import ctypes
    import sys
    import types

    from fake_cuda import DlpackArray, buffer_that_counts_items
    from support import Pair

    pair, items, waits = Pair("sm://"), (ctypes.c_int32 * 6)(*range(6)), []
    pair.to_server.send(buffer_that_counts_items(items))
    assert pair.to_client.recv(LONG) == bytes(items)
    assert len(pair.client.register(buffer_that_counts_items(items))) == 24

    class Array(bytearray):
        """A buffer that DLPack knows too, as CuPy's arrays are with CUPY_ENABLE_UMP=1."""

        device, lender = contextlib.nullcontext(), DlpackArray((4,), 7)
        __dlpack__, __dlpack_device__ = lender.__dlpack__, lender.__dlpack_device__

    stream = types.SimpleNamespace(synchronize=lambda: waits.append(True))
    sys.modules["cupy"] = cupy = types.ModuleType("cupy")
    vars(cupy).update(ndarray=Array, cuda=types.SimpleNamespace(get_current_stream=lambda: stream))
    assert (len(pair.client.register(Array(3))), waits) == (3, [True])
    Array.lender.device = (13, 0)
    with pair.client.register(Array(3)) as ours, pair.server.register(b"abcdefgh") as theirs:
        pair.to_server.read(ours, theirs.handle)
    assert Array.lender.seen() == b"abcdefgh"


def test_cupy_s_arrays_in_memory_that_the_processor_can_use_are_whole_and_waited_for(run: Run) -> None:
    run(use_cupy_buffers)


def stall_and_fail() -> None:
    import os
    import signal
    import time
    import warnings

    import pytest

    import fabricci
    from fake_cuda import InterfaceArray, driver
    from support import Pair, in_thread

    warnings.filterwarnings("ignore", "This process.*is multi-threaded")
    pair, array = Pair("sm://"), InterfaceArray((4,), 0)
    ours, theirs = pair.client.register(bytearray(b"abcdefgh")), pair.server.register(array)
    driver().stand_in_fail(1)
    with pytest.raises(fabricci.RmaFailed, match="the peer's GPU failed"):
        pair.to_server.write(ours, theirs.handle)
    window = theirs.window(pair.to_client, [(0, 8)])
    for handle, take_back in ((window.handle, window.revoke), (theirs.handle, theirs.close)):
        driver().stand_in_stall(1)
        transfer = pair.to_server.start_write(ours, handle)
        while not driver().stand_in_count(b"queued"):
            time.sleep(0.001)
        waiting = in_thread(take_back)
        time.sleep(0.1)
        assert not waiting.done()
        if not (child := os.fork()):
            signal.alarm(10)
            window.revoke()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        driver().stand_in_stall(0)
        waiting.result(LONG)
        assert array.seen() == b"abcdefgh"
        transfer.wait(LONG)


def test_a_failed_copy_raises_and_closing_waits_for_copies_without_the_gil(run: Run) -> None:
    run(stall_and_fail, is_real=False)


def drop_while_stalled() -> None:
    import threading
    import time

    import fabricci
    from fake_cuda import InterfaceArray, driver
    from support import Pair

    pair, array = Pair("sm://"), InterfaceArray((4,), 0)
    ours, theirs = pair.client.register(bytearray(b"abcdefgh")), pair.server.register(array)
    held: list[fabricci.Region | fabricci.Window] = [theirs, theirs.window(pair.to_client, [(0, 8)])]
    del theirs
    while held:
        driver().stand_in_stall(1)
        transfer = pair.to_server.start_write(ours, held[-1].handle)
        while not driver().stand_in_count(b"queued"):
            time.sleep(0.001)
        threading.Timer(0.1, driver().stand_in_stall, [0]).start()
        held.pop()
        assert not driver().stand_in_count(b"queued")
        transfer.wait(LONG)


def test_dropping_a_window_or_a_region_waits_for_copies_without_the_gil(run: Run) -> None:
    run(drop_while_stalled, is_real=False)


def register_while_stalled() -> None:
    import asyncio

    from fabricci import aio
    from fake_cuda import DlpackArray, InterfaceArray, driver
    from support import connected

    async def main() -> None:
        async with aio.Endpoint("sm://") as endpoint:
            array = InterfaceArray((4,), 7)
            driver().stand_in_stall(1)
            registering = asyncio.create_task(endpoint.register_async(array))
            async with connected("sm://") as (sender, receiver):
                await sender.send(b"the loop runs")
                assert await receiver.recv(LONG) == b"the loop runs"
            assert not registering.done()
            driver().stand_in_stall(0)
            assert (len(await registering), array.seen()) == (8, b"\7" * 8)
            joined = await endpoint.register_async([DlpackArray((2,), 0), InterfaceArray((3,), 0)], writable=False)
            assert len(joined) == 10
            assert len(await endpoint.register_async(b"host")) == 4

    asyncio.run(main())


def test_the_loop_runs_while_a_registration_waits_for_the_gpu(run: Run) -> None:
    run(register_while_stalled, is_real=False)

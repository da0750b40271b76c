"""Regions, pages, windows and transfers."""

import contextlib
import gc
import mmap
import signal
import sys
import time
import weakref
from typing import Any

import numpy as np
import pytest

import fabricci
from support import LONG, MIB, ROOT, Pair, Program, own_pool, pattern, python, source_of


class Tensor:
    """Lends an array by DLPack alone. An old producer knows no versions."""

    def __init__(self, array: Any, is_old: bool = False) -> None:
        self.array, self.is_old = array, is_old

    def __dlpack__(self, **options: Any) -> Any:
        if self.is_old and options:
            raise TypeError("unexpected keyword")
        return self.array.__dlpack__(**options)


def test_scattered_pages_move_both_ways_while_their_owner_sleeps(endpoint: fabricci.Endpoint, link: str) -> None:
    owner = python(own_pool, link, 4 * MIB)
    connection = endpoint.connect(owner.line())
    handle, expected = connection.recv(LONG), np.frombuffer(pattern(4 * MIB), np.uint8).reshape(-1, 1024).copy()
    random = np.random.default_rng(0)
    pool = np.zeros_like(expected)
    with endpoint.register(pool) as region:
        for form in (list, iter, np.int64, np.uint32, np.int16, ">i4", "strided"):
            ours, theirs = random.permutation(4096)[:500], random.permutation(4096)[:500]
            pool[:] = random.integers(256, size=pool.shape, dtype=np.uint8)

            def given(pages: Any, form: Any = form) -> Any:
                if form in (list, iter):
                    return form(pages.tolist())
                return pages.repeat(2)[::2] if form == "strided" else pages.astype(form)

            connection.write_pages(region, handle, 1024, given(ours), given(theirs))
            expected[theirs] = pool[ours]
        order = random.permutation(4096)
        connection.read_pages(region, handle, 1024, range(4096), order)
    assert (pool == expected[order]).all()
    assert connection.counters().bytes_read == 4 * MIB
    owner.finish()


def test_offsets_ranges_and_a_completion_message(pair: Pair) -> None:
    target = bytearray(b"." * 10)
    with pair.client.register(b"0123456789") as ours, pair.server.register(target) as theirs:
        pair.to_server.start_write(ours, theirs.handle, 2, local_offset=3, remote_offset=8, message=b"done")
        assert pair.to_client.recv(LONG) == b"done"
        assert target == b"........34"
        pair.to_server.write_ranges(ours, theirs.handle, [(0, 1), (7, 10)], np.array([[0, 2], [4, 6]]))
        assert target == b"07..89..34"
        with pair.client.allocate(4) as back:
            pair.to_server.read_ranges(back, theirs.handle, [(0, 4)], [(8, 10), (0, 2)])
            assert bytes(back) == b"3407"


def test_transfers_are_waited_for_later_in_any_order(pair: Pair) -> None:
    theirs = pair.server.allocate(8 * MIB)
    # Nothing but the transfers keeps these regions.
    transfers = [
        pair.to_server.start_write(pair.client.register(pattern(MIB, part)), theirs.handle, remote_offset=part * MIB)
        for part in range(8)
    ]
    ours = pair.client.allocate(8)
    failing = pair.to_server.start_read(ours, theirs.handle, remote_offset=8 * MIB)
    for transfer in reversed(transfers):
        transfer.wait(LONG)
        assert transfer.done()
    assert bytes(theirs) == b"".join(pattern(MIB, part) for part in range(8))
    for _ in range(2):
        with pytest.raises(fabricci.RmaFailed, match="out of the bounds"):
            failing.wait(LONG)


def test_a_window_lends_its_ranges_until_it_is_revoked(pair: Pair) -> None:
    pool = bytearray(b"." * 10)
    with pair.server.register(pool, readable=False, writable=False) as region, pair.client.register(b"abcd") as ours:
        with pytest.raises(fabricci.RmaFailed, match="does not allow"):
            pair.to_server.write(ours, region.handle)
        with region.window(pair.to_client, [(8, 10), (1, 3)]) as window:
            assert len(window) == 4
            pair.to_server.write(ours, window.handle)
        with pytest.raises(fabricci.RmaFailed, match="stale"):
            pair.to_server.write(ours, window.handle, 1, local_offset=3)
    assert pool == b".cd.....ab"


def test_a_region_keeps_its_owner_alive_and_unresizable(endpoint: fabricci.Endpoint) -> None:
    growing, mapped, array = bytearray(10), mmap.mmap(-1, 4096), np.zeros(10)
    regions, is_alive = [endpoint.register(owner) for owner in (growing, mapped, array)], weakref.ref(array)
    with pytest.raises(BufferError):
        growing.append(0)
    with pytest.raises(BufferError):
        mapped.close()
    with pytest.raises(ValueError, match="resize"):
        array.resize(1000)
    del array
    gc.collect()
    assert is_alive() is not None
    for region in regions:
        region.close()
    growing.append(0)
    mapped.close()
    assert is_alive() is None


@pytest.mark.parametrize("view", [lambda array: array, lambda array: array[8:], memoryview])
def test_an_array_cannot_be_resized_by_force_under_a_region_or_a_send(pair: Pair, view: Any) -> None:
    array = np.zeros(MIB, np.uint8)
    with pair.client.register(view(array)), pytest.raises(ValueError, match="resize"):
        array.resize(1, refcheck=False)
    transfer = pair.to_server.start_send(view(array))
    with pytest.raises(ValueError, match="resize"):
        array.resize(1, refcheck=False)
    transfer.wait(LONG)
    array.resize(1, refcheck=False)


def test_the_mapping_behind_a_registered_array_cannot_be_closed(endpoint: fabricci.Endpoint) -> None:
    with mmap.mmap(-1, 4096) as mapped:
        array = np.ndarray(4096, np.uint8, buffer=mapped)
        with endpoint.register(array), pytest.raises(BufferError):
            mapped.close()


def test_a_view_outlives_its_closed_region_which_peers_no_longer_reach(pair: Pair) -> None:
    with pair.client.register(b"ab") as ours:
        with pair.server.allocate(MIB) as theirs:
            view = np.frombuffer(theirs, np.uint8)
            pair.to_server.write(ours, theirs.handle)
        with pytest.raises(fabricci.RmaFailed, match="stale"):
            pair.to_server.write(ours, theirs.handle, remote_offset=2)
    with pytest.raises(fabricci.Closed, match="region is closed"):
        memoryview(theirs)
    with pytest.raises(fabricci.Closed, match="region is closed"):
        pair.to_server.write(ours, theirs.handle)
    del theirs
    pair.server.close()
    view[-1] = 1
    assert (bytes(view[:4]), view.sum()) == (b"ab\0\0", ord("a") + ord("b") + 1)


@pytest.mark.parametrize("is_old", [False, True])
def test_tensors_are_sent_and_written_in_place_by_dlpack(pair: Pair, is_old: bool) -> None:
    source, target = np.arange(12, dtype=np.float32).reshape(3, 4), np.zeros((4, 4), np.float32)
    pair.to_server.send(Tensor(source, is_old))
    assert pair.to_client.recv(LONG) == source.tobytes()
    is_alive = weakref.ref(source)
    with pair.client.register(Tensor(source, is_old)) as ours, pair.server.register(Tensor(target[1:])) as theirs:
        del source
        pair.to_server.write(ours, theirs.handle)
        assert is_alive() is not None
    assert is_alive() is None
    assert target.ravel().tolist() == [0] * 4 + list(range(12))
    with pytest.raises(ValueError, match="strided"):
        pair.client.register(Tensor(target[:, ::2], is_old))
    target.flags.writeable = False
    with pytest.raises(ValueError, match=r"read-?only"):
        pair.client.register(Tensor(target, is_old), writable=True)


@pytest.mark.parametrize("lend", [np.asarray, Tensor])
def test_a_dense_array_is_registered_as_it_lies_whatever_the_order_of_its_axes(pair: Pair, lend: Any) -> None:
    base = np.zeros((2, 3, 4), np.int16)
    for seed, axes in enumerate([(2, 1, 0), (1, 0, 2)]):
        permuted = lend(base.transpose(axes))
        with pair.client.register(pattern(48, seed)) as ours, pair.server.register(permuted) as theirs:
            pair.to_server.write(ours, theirs.handle)
        assert base.tobytes() == pattern(48, seed)
        for use in (pair.to_server.send, pair.to_server.recv_into):
            with pytest.raises(ValueError, match="column-major or permuted"):
                use(permuted)
    with pytest.raises(ValueError, match="register the array that it is a view of"):
        pair.client.register(lend(base.T[:2]))


def test_a_tensor_that_cannot_say_whether_it_is_writable_is_so_only_on_request(pair: Pair) -> None:
    target = np.zeros(2, np.uint8)
    with pair.client.register(b"ab") as ours:
        with pair.server.register(Tensor(target, is_old=True)) as theirs, pytest.raises(fabricci.RmaFailed):
            pair.to_server.write(ours, theirs.handle)
        with pair.server.register(Tensor(target, is_old=True), writable=True) as theirs:
            pair.to_server.write(ours, theirs.handle)
    assert target.tobytes() == b"ab"


def test_a_copy_of_a_tensor_is_sent_but_never_written(pair: Pair) -> None:
    class Copying(Tensor):
        def __dlpack__(self, **options: Any) -> Any:
            return self.array.__dlpack__(**options | {"copy": True})

    class CopyingUnlessForbidden(Tensor):
        def __dlpack__(self, **options: Any) -> Any:
            return (self.array if options.get("copy") is False else self.array.copy()).__dlpack__(**options)

    array = np.arange(2, dtype=np.uint8)
    pair.to_server.send(Copying(array))
    for use in (pair.server.register, pair.to_client.recv_into):
        with pytest.raises(ValueError, match="only a copy"):
            use(Copying(array))
    array[:] = 9
    pair.to_client.recv_into(CopyingUnlessForbidden(array), LONG)
    assert array.tolist() == [0, 1]


def test_ctrl_c_in_a_tensor_s_own_code_is_not_taken_for_its_refusal(endpoint: fabricci.Endpoint) -> None:
    class Interrupted:
        def __dlpack__(self, **options: Any) -> Any:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        endpoint.register(Interrupted())


def close_while_the_adapter_reads(kind: str) -> None:
    import threading

    from support import own_pool, python

    owner = python(own_pool, "ofi://cxi/", MIB)
    with fabricci.Endpoint("ofi://cxi/") as endpoint:
        connection = endpoint.connect(owner.line())
        handle = connection.recv(LONG)
        region = endpoint.allocate(MIB) if kind == "allocated" else endpoint.register(bytearray(MIB))
        connection.read(region, handle)
        owner.freeze()
        transfer = connection.start_read(region, handle)
        # Unless the timer's thread runs during the close, the adapter gives up on the frozen peer after 4 s.
        threading.Timer(0.3, owner.process.send_signal, [signal.SIGCONT]).start()
        start = time.monotonic()
        region.close()
        assert 0.25 < time.monotonic() - start < 3.5
        with contextlib.suppress(fabricci.RmaFailed):
            transfer.wait(LONG)
        connection.read(endpoint.allocate(MIB), handle)
    owner.finish()


@pytest.mark.parametrize("kind", ["registered", "allocated"])
def test_other_threads_run_while_a_close_waits_for_an_adapter(kind: str) -> None:
    source = source_of(close_while_the_adapter_reads, kind)
    Program(ROOT / "scripts/with-strict-provider", "cxi-2", sys.executable, "-c", source).finish()

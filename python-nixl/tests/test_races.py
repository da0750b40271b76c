"""What holds when other threads, finalizers, signals and the end of a process come at the worst moment."""

import contextlib
import functools
import gc
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import pytest

import fabricci
from nixl import _bindings as bindings
from nixl import _node
from nixl._api import nixl_agent
from nixl_support import LONG, Remote, Side, eventually, run_program

StartRemote = Callable[..., Remote]


@contextlib.contextmanager
def at_switch_point(number: int, action: Callable[[], object]) -> Iterator[list[bool]]:
    """Acts at one of the points where Python may run a signal handler or another thread. The list says if it did."""
    points, acted = itertools.count(), list[bool]()

    def profile(frame: FrameType, event: str, argument: object) -> None:
        is_ours = frame.f_globals["__name__"].startswith(("nixl.", "fabricci."))
        if is_ours and event in ("call", "c_return") and next(points) == number:
            acted.append(True)
            action()

    sys.setprofile(profile)
    try:
        yield acted
    finally:
        sys.setprofile(None)


def interrupt() -> None:
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_stale", [False, True], ids=["good", "stale"])
def test_an_interrupt_anywhere_leaves_the_agent_usable_and_the_outcome_true(local: Side, is_stale: bool) -> None:
    other = Side("other")
    local.agent.add_remote_agent(other.metadata())
    local.move("WRITE", [local.layer(3)], [other.layer(3)], "other")
    if is_stale:
        other.deregister(1)
    for point in range(150):
        other.fill(None)
        handle = local.make("WRITE", local.page_rows()[:128], other.page_rows()[:128], "other", b"bytes")
        with contextlib.suppress(KeyboardInterrupt, bindings.nixlBackendError), at_switch_point(point, interrupt):
            local.agent.transfer(handle)
            while local.agent.check_xfer_state(handle) == "PROC":
                pass
        is_done = False
        with contextlib.suppress(bindings.nixlNotPostedError, bindings.nixlBackendError):
            local.finish(handle)
            is_done = True
        local.agent.send_notif("other", b"end")
        arrived = [message for _, message in other.notifications(1)]
        while arrived[-1] != b"end":
            arrived += [message for _, message in other.notifications(1)]
        assert arrived == [b"bytes", b"end"] or (arrived == [b"end"] and not is_done)
        if b"bytes" in arrived:
            assert np.array_equal(other.contents()[:128], local.contents()[:128])


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("end", ["release", "failure"])
def test_an_rma_that_an_interrupt_hid_touches_no_memory_after_its_transfer_has_ended(
    start_remote: StartRemote, monkeypatch: pytest.MonkeyPatch, operation: str, end: str
) -> None:
    remote, local = start_remote("remote", 1, 32, 1 << 20), Side("local", 1, 32, 1 << 20)
    local.agent.add_remote_agent(remote.metadata())
    handle = local.make(operation, [local.layer(0)], [remote.layer(0)])
    local.run(handle)
    method = f"start_{operation.lower()}_ranges"
    start, calls = getattr(fabricci.Connection, method), itertools.count()

    def start_and_interrupt(*arguments: Any, **keywords: Any) -> fabricci.Transfer:
        if not next(calls):
            start(*arguments, **keywords)
            interrupt()
        if end == "failure":
            raise fabricci.Unavailable("out of memory")
        transfer: fabricci.Transfer = start(*arguments, **keywords)
        return transfer

    monkeypatch.setattr(fabricci.Connection, method, start_and_interrupt)
    remote.freeze()
    with pytest.raises(KeyboardInterrupt):
        local.agent.transfer(handle)
    thawing = threading.Timer(0.2, remote.thaw)
    thawing.start()
    if end == "release":
        local.agent.release_xfer_handle(handle)
    else:
        with pytest.raises(bindings.nixlBackendError, match="out of memory"):
            local.finish(handle)
    local.layers[0][:] = 2
    thawing.join()
    connection = local.agent._peers.find("remote").link.connection
    assert connection
    connection.flush(LONG)
    assert (local.layers[0].min(), remote.contents().max()) == (2, 0)


def test_an_interrupted_deregistration_ends_all_of_its_list_or_none(link: str) -> None:
    owner, writer = Side("owner", 3), Side("writer", 1)
    writer.fill(1)
    descs = owner.agent.get_reg_descs([(*owner.layer(index), "") for index in range(3)], "DRAM")
    for point in itertools.count():
        writer.agent.add_remote_agent(owner.metadata())
        handles = [writer.make("WRITE", [writer.layer(0)], [owner.layer(index)], "owner") for index in range(3)]
        with contextlib.suppress(KeyboardInterrupt), at_switch_point(point, interrupt) as acted:
            owner.agent.deregister_memory(descs)
        with contextlib.suppress(bindings.nixlNotFoundError):
            owner.agent.deregister_memory(descs)
        for index, handle in enumerate(handles):
            with pytest.raises(bindings.nixlBackendError):
                writer.run(handle)
            assert not owner.call_agent("check_remote_metadata", "owner", [owner.layer(index)])
        assert not owner.contents().any()
        if not acted:
            break
        owner.agent.register_memory(descs)


@pytest.mark.parametrize("rival", ["transfer", "release_xfer_handle"])
def test_a_handle_that_two_threads_use_at_once_leaves_nothing_running_after_its_release(
    start_remote: StartRemote, rival: str
) -> None:
    remote, local = start_remote("remote", 1), Side("local", 1)
    local.agent.add_remote_agent(remote.metadata())
    remote.fill(1)
    ours, theirs = [local.layer(0)], [remote.layer(0)]
    # While the peer is frozen, the link is dialling, so every job waits.
    remote.freeze()

    def call(method: str, handle: object) -> None:
        refusals = bindings.nixlRepostActiveError, bindings.nixlInvalidParamError, bindings.nixlCancelledError
        with contextlib.suppress(*refusals):
            local.call_agent(method, handle)

    for point in range(30):
        handle = local.make("READ", ours, theirs)
        with at_switch_point(point, functools.partial(call, rival, handle)) as acted:
            call("transfer", handle)
        if rival == "transfer" or not acted:
            local.agent.release_xfer_handle(handle)
    remote.thaw()
    local.move("READ", [(ours[0][0], 0, 0)], [(theirs[0][0], 0, 0)])
    assert not local.contents().any()


def test_an_interrupt_while_dialling_loses_no_later_notification_and_no_connection(link: str) -> None:
    other = Side("other", 1)
    counters = other.agent._node.endpoint.counters
    for point in range(20):
        agent = nixl_agent("local")
        agent.add_remote_agent(other.metadata())
        with contextlib.suppress(KeyboardInterrupt), at_switch_point(point, interrupt):
            agent.make_connection("other")
        agent.send_notif("other", b"hello")
        assert other.notifications(1) == [("local", b"hello")]
        eventually(lambda: counters().connections_opened - counters().connections_closed == 1)


def test_a_write_that_our_thread_is_starting_reads_no_memory_after_its_release(
    local: Side, start_remote: StartRemote, monkeypatch: pytest.MonkeyPatch
) -> None:
    other, is_starting, is_reused = start_remote("other"), threading.Event(), threading.Event()
    start = fabricci.Connection.start_write_ranges

    def start_late(*arguments: Any, **keywords: Any) -> fabricci.Transfer:
        is_starting.set()
        is_reused.wait(0.2)
        return start(*arguments, **keywords)

    monkeypatch.setattr(fabricci.Connection, "start_write_ranges", start_late)
    local.agent.add_remote_agent(other.metadata())
    local.layers[0][:] = 1
    theirs = other.page_rows()[:1]
    other.freeze()
    handle = local.start("WRITE", local.page_rows()[:1], theirs, "other")
    other.thaw()
    assert is_starting.wait(LONG)
    local.agent.release_xfer_handle(handle)
    local.layers[0][:] = 2
    is_reused.set()
    local.agent.send_notif("other", b"end")
    assert other.contents_when_notified().max() < 2


def test_two_threads_add_a_restarted_peer_and_neither_undoes_the_other(local: Side) -> None:
    handles = []

    def add_and_prepare(other: Side) -> None:
        local.agent.add_remote_agent(other.metadata())
        handles.append(local.make("READ", [local.layer(0)], [other.layer(0)], "other"))

    local.agent.add_remote_agent(Side("other", 1).metadata())
    for point in itertools.count():
        other = Side("other", 1)
        metadata = other.metadata()
        with at_switch_point(point, functools.partial(add_and_prepare, other)) as acted:
            local.agent.add_remote_agent(metadata)
        if not acted:
            break
        local.run(handles.pop())
    counters = local.agent._node.endpoint.counters
    local.move("READ", [local.layer(0)], [other.layer(0)], "other")
    eventually(lambda: counters().connections_opened - counters().connections_closed == 1)


@pytest.mark.parametrize("is_late_first", [False, True])
def test_two_threads_add_a_dead_agent_and_its_successor_which_stays(local: Side, is_late_first: bool) -> None:
    dead, live = Side("other", 1).metadata(), Side("other", 1)

    def add_late() -> None:
        with contextlib.suppress(bindings.nixlNotAllowedError):
            local.agent.add_remote_agent(dead)

    add_live = functools.partial(local.agent.add_remote_agent, live.metadata())
    first, second = (add_late, add_live) if is_late_first else (add_live, add_late)
    for point in itertools.count():
        local.agent.remove_remote_agent("other")
        with at_switch_point(point, second) as acted:
            first()
        if not acted:
            break
        local.move("READ", [local.layer(0)], [live.layer(0)], "other")


def test_two_threads_look_for_one_notification_and_one_finds_it() -> None:
    agent, found = nixl_agent("local"), []

    def look() -> None:
        found.append(agent.check_remote_xfer_done("local", b"tag"))

    for point in itertools.count():
        agent.send_notif("local", b"tag")
        eventually(lambda: agent.update_notifs().get("local"))
        found.clear()
        with at_switch_point(point, look) as acted:
            look()
        assert found.count(True) == 1
        if not acted:
            break


def test_the_transfer_after_a_timeout_dials_again(start_remote: StartRemote, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(fabricci, "Endpoint", functools.partial(fabricci.Endpoint, peer_timeout=0.5))
    remote, local = start_remote("remote"), Side("local")
    local.agent.add_remote_agent(remote.metadata())
    handle = local.make("WRITE", [local.layer(0)], [remote.layer(0)])
    local.run(handle)
    remote.freeze()
    # Our thread, which hears of the connection's end, then cannot run before the second post.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(LONG)
    try:
        local.agent.transfer(handle)
        with pytest.raises(bindings.nixlRemoteDisconnectError):
            all(local.agent.check_xfer_state(handle) == "PROC" for _ in itertools.count())
        local.agent.transfer(handle)
    finally:
        sys.setswitchinterval(interval)
    remote.thaw()
    local.finish(handle)


def test_a_notification_that_is_lost_with_its_connection_is_logged(
    local: Side, start_remote: StartRemote, caplog: pytest.LogCaptureFixture
) -> None:
    other = start_remote("other")
    local.agent.add_remote_agent(other.metadata())
    local.move("READ", [local.layer(0)], [other.layer(0)], "other")
    other.freeze()
    local.agent.send_notif("other", b"anyone?")
    other.kill()
    eventually(lambda: "may not have arrived" in caplog.text)


def test_closing_gives_up_on_a_frozen_peer_and_says_so(
    start_remote: StartRemote, caplog: pytest.LogCaptureFixture, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_node, "CLOSING_SECONDS", 0.05)
    remote, connected, dialling = start_remote("remote"), Side("connected"), Side("dialling")
    theirs = [remote.layer(0)]
    for side in (connected, dialling):
        side.agent.add_remote_agent(remote.metadata())
    connected.move("WRITE", [connected.layer(0)], theirs)
    remote.freeze()
    with ThreadPoolExecutor(1) as pool:
        for side, name in ((dialling, "dialling"), (connected, "connected")):
            side.start("WRITE", [side.layer(0)], theirs, notification=b"goodbye")
            closing = pool.submit(delattr, side, "agent")
            eventually(lambda: f"{name!r} closed before 1 transfers" in caplog.text)  # noqa: B023
        # The endpoint would linger for 2 s more.
        remote.kill()
        closing.result()


def test_closing_waits_for_as_long_as_the_peer_takes_bytes(
    start_remote: StartRemote, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_node, "CLOSING_SECONDS", 0.5)
    remote, local = start_remote("remote", 1, 64, 1 << 20), Side("local", 1, 64, 1 << 20)
    local.agent.add_remote_agent(remote.metadata())
    ours, theirs = [local.layer(0)] * 16, [remote.layer(0)] * 16
    local.move("WRITE", ours[:1], theirs[:1])
    local.start("WRITE", ours, theirs, notification=b"done")
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(delattr, local, "agent")
        for _ in range(10):
            remote.freeze()
            time.sleep(0.06)
            remote.thaw()
            time.sleep(0.005)
        closing.result(LONG)
    assert remote.notifications(1) == [("local", b"done")]


def test_an_agent_that_is_collected_on_our_thread_sends_its_last_notification(
    local: Side, monkeypatch: pytest.MonkeyPatch
) -> None:
    accept, is_garbage = fabricci.ConnectRequest.accept, threading.Event()

    def collect_and_accept(request: fabricci.ConnectRequest) -> fabricci.Connection:
        is_garbage.wait(LONG)
        gc.collect()
        return accept(request)

    monkeypatch.setattr(fabricci.ConnectRequest, "accept", collect_and_accept)
    cycle: list[Any] = [nixl_agent("brief")]
    cycle.append(cycle)
    cycle[0].add_remote_agent(local.metadata())
    cycle[0].send_notif("local", b"goodbye")
    del cycle
    is_garbage.set()
    assert local.notifications(1) == [("brief", b"goodbye")]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_multiprocessing_worker_sends_its_last_notification(local: Side, tmp_path: Path, method: str) -> None:
    (tmp_path / "worker.py").write_text(f"""if True:
        import nixl
        def work():
            global agent
            agent = nixl.nixl_agent("worker")
            agent.add_remote_agent({local.metadata()!r})
            agent.send_notif("local", b"goodbye")
    """)
    run_program(f"""if True:
        import multiprocessing, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        sys.path.append({str(tmp_path)!r})
        import worker
        multiprocessing.get_context({method!r}).Process(target=worker.work).start()
    """)
    assert local.notifications(1) == [("worker", b"goodbye")]

"""What only this package promises."""

import gc
import mmap
import pickle
import subprocess
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

from nixl import _bindings as bindings
from nixl import _mappings
from nixl._api import nixl_agent, nixl_agent_config
from nixl_support import ROOT, Remote, Side, eventually, map_pages, run_program

MIB = 1 << 20
# Four layers of 16 MiB, each of which is more than a link holds while its reader is frozen.
LARGE = (4, 16, MIB)

StartRemote = Callable[..., Remote]


def layers(side: Side | Remote, *indices: int) -> list[tuple[int, int, int]]:
    return [side.layer(index) for index in indices]


def connected_pair(start_remote: StartRemote) -> tuple[Side, Remote]:
    """Both have dialled each other, so that freezing one stops transfers and not the dialling."""
    remote, local = start_remote("remote", *LARGE), Side("local", *LARGE)
    local.agent.add_remote_agent(remote.metadata())
    remote.call_agent("add_remote_agent", local.metadata())
    local.agent.send_notif("remote", b"")
    remote.call_agent("send_notif", "local", b"")
    assert (local.notifications(1), remote.notifications(1)) == ([("remote", b"")], [("local", b"")])
    return local, remote


def test_a_peer_is_dialled_on_first_use_and_over_shared_memory_if_it_can_be(link: str, local: Side) -> None:
    counters = local.agent._node.endpoint.counters
    assert counters().connections_opened == 0
    local.agent.send_notif("remote", b"")
    (connection,) = eventually(lambda: list(local.agent._node._links))
    assert connection.transport == {"host": "sm", "tcp": "tcp"}[link]


def test_a_killed_peer_fails_its_transfers_at_once_and_a_restarted_one_replaces_it(start_remote: StartRemote) -> None:
    local, first = connected_pair(start_remote)
    bystander = Side("bystander", *LARGE)
    local.agent.add_remote_agent(bystander.metadata())
    theirs = layers(first, 0, 1)
    first.freeze()
    doomed = [local.start(operation, layers(local, 0, 1), theirs, notification=b"!") for operation in ("WRITE", "READ")]
    local.move("WRITE", layers(local, 2), layers(bystander, 2), "bystander")
    with pytest.raises(bindings.nixlRepostActiveError):
        local.agent.transfer(doomed[0])
    first.kill()
    killed_at = time.monotonic()
    for handle in doomed:
        with pytest.raises(bindings.nixlRemoteDisconnectError, match="'remote'"):
            local.finish(handle)
    assert time.monotonic() - killed_at < 1

    second = start_remote("remote", 1, *LARGE[1:])
    local.agent.add_remote_agent(second.metadata())
    with pytest.raises(bindings.nixlNotFoundError, match="restarted"):
        local.agent.transfer(doomed[0])
    local.layers[0][:] = 7
    local.move("WRITE", layers(local, 0), layers(second, 0), notification=b"!")
    assert (second.contents_when_notified() == 7).all()


@pytest.mark.parametrize("way", ["lost", "unreachable", "removed"])
def test_a_successor_whose_clock_is_behind_replaces_a_peer_that_has_gone(local: Side, way: str) -> None:
    first, second = Side("other", 1), Side("other", 1)
    second.agent._node.started_at -= 3600 * 10**9
    local.agent.add_remote_agent(first.metadata())
    handle = local.make("READ", layers(local, 0), layers(first, 0), "other")
    if way == "lost":
        local.run(handle)
    del first.agent
    if way == "removed":
        local.agent.remove_remote_agent("other")
    else:
        with pytest.raises(bindings.nixlRemoteDisconnectError):
            local.run(handle)
    second.fill(2)
    local.move("READ", layers(local, 0), layers(second, 0), local.agent.add_remote_agent(second.metadata()))
    assert np.array_equal(local.layers[0], second.layers[0])


def test_such_a_successor_is_soon_taken_even_if_the_dead_peer_was_never_dialled(local: Side) -> None:
    first, second = Side("other", 1), Side("other", 1)
    second.agent._node.started_at -= 3600 * 10**9
    local.agent.add_remote_agent(first.metadata())
    del first.agent

    def is_taken() -> bool:
        try:
            return bool(local.agent.add_remote_agent(second.metadata()))
        except bindings.nixlNotAllowedError:
            return False

    eventually(is_taken)


def test_a_notification_for_a_dead_peer_is_logged(link: str, caplog: pytest.LogCaptureFixture) -> None:
    local = Side("local")
    local.agent.add_remote_agent(Side("gone").metadata())
    local.agent.send_notif("gone", b"anyone?")
    eventually(lambda: "a notification was not sent" in caplog.text)
    assert "'gone'" in caplog.text


def test_no_write_of_a_frozen_peer_lands_after_deregistration(start_remote: StartRemote) -> None:
    local, writer = connected_pair(start_remote)
    writer.fill(1)
    for _ in range(8):
        writer.start("WRITE", layers(writer, 0), layers(local, 0), "local")
    writer.start("WRITE", layers(writer, 1), layers(local, 1), "local", b"last")
    eventually(lambda: local.layers[0][0].any())
    writer.freeze()
    local.deregister(0)
    local.layers[0][:] = 0
    writer.thaw()
    assert local.notifications(1) == [("remote", b"last")]
    assert not local.layers[0].any()
    assert local.layers[1].all()


@pytest.mark.parametrize("way", ["deregister", "release"])
def test_no_read_of_ours_lands_after_its_end(start_remote: StartRemote, way: str) -> None:
    local, owner = connected_pair(start_remote)
    owner.fill(1)
    theirs = layers(owner, 0, 1)
    owner.freeze()
    late = local.start("READ", layers(local, 0), theirs[:1], notification=b"late")
    other = local.start("READ", layers(local, 1), theirs[1:], notification=b"other")
    if way == "deregister":
        local.deregister(0)
    else:
        local.agent.release_xfer_handle(late)
    local.layers[0][:] = 0
    owner.thaw()
    local.finish(other)
    assert not local.layers[0].any()
    assert local.layers[1].all()
    assert owner.notifications(1) == [("local", b"other")]
    with pytest.raises((bindings.nixlBackendError, bindings.nixlInvalidParamError), match=way):
        local.finish(late)


@pytest.mark.parametrize("way", ["deregister", "release"])
def test_no_write_of_ours_reads_memory_after_its_end(start_remote: StartRemote, way: str) -> None:
    local, owner = connected_pair(start_remote)
    theirs = layers(owner, 0, 1, 2)
    for layer in local.layers:
        layer[:] = 1
    owner.freeze()
    late = local.start("WRITE", layers(local, 0, 1), theirs[:2], notification=b"late")
    other = local.start("WRITE", layers(local, 2), theirs[2:], notification=b"other")
    if way == "deregister":
        local.deregister(0)
        local.deregister(1)
    else:
        local.agent.release_xfer_handle(late)
    local.layers[0][:] = local.layers[1][:] = 2
    owner.thaw()
    local.finish(other)
    assert owner.notifications(1) == [("local", b"other")]
    contents = owner.contents()
    assert contents.max() == contents[32:48].min() == 1


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_a_failed_transfer_sends_no_notification_and_fails_no_other(local: Side, operation: str) -> None:
    other = Side("other")
    local.agent.add_remote_agent(other.metadata())
    other.deregister(1)
    parts = {b"before": (0,), b"stale": (0, 1, 2), b"after": (2, 3)}
    handles = [local.make(operation, layers(local, *at), layers(other, *at), "other", tag) for tag, at in parts.items()]
    for handle in handles:
        try:
            local.agent.transfer(handle)
        except bindings.nixlBackendError:
            assert handle is handles[1]
    with pytest.raises(bindings.nixlBackendError, match="deregistered"):
        local.finish(handles[1])
    local.finish(handles[2])
    local.finish(handles[0])
    assert other.notifications(2) == [("local", b"before"), ("local", b"after")]
    assert np.array_equal(local.layers[3], other.layers[3])
    assert not other.layers[1].any()


def test_a_notification_follows_its_bytes_though_the_sender_drops_the_handle(start_remote: StartRemote) -> None:
    local, writer = connected_pair(start_remote)
    writer.fill(1)
    writer.begin("start", "WRITE", layers(writer, 0, 1, 2, 3), layers(local, 3, 2, 1, 0), "local", b"done")
    local.notifications(1)
    assert all(layer[-1].all() for layer in local.layers)


def test_more_transfers_than_the_send_queue_holds_wait_their_turn(start_remote: StartRemote) -> None:
    remote, local = start_remote("remote", 100, 1, 8), Side("local", 100, 1, 8)
    local.fill(1)
    local.agent.add_remote_agent(remote.metadata())
    local.move("READ", layers(local, 0), layers(remote, 0))
    handles = [local.make("WRITE", local.page_rows(), rows, notification=b"!") for rows in [remote.page_rows()] * 200]
    remote.freeze()
    assert {local.agent.transfer(handle) for handle in handles} == {"PROC"}
    assert local.agent._node.endpoint.counters().times_full
    remote.thaw()
    assert len(remote.notifications(200)) == 200
    assert np.array_equal(remote.contents(), local.contents())


def test_notifications_that_nobody_takes_hold_up_no_transfer(local: Side, remote: Remote) -> None:
    for _ in range(300):
        local.agent.send_notif("remote", bytes(MIB // 16))
    local.agent.send_notif("remote", bytes(MIB))
    local.move("READ", layers(local, 0), layers(remote, 0))
    assert len(remote.notifications(301)[-1][1]) == MIB


def test_threads_share_an_agent(local: Side, remote: Remote) -> None:
    theirs, metadata = layers(remote, 0, 1, 2, 3), remote.metadata()

    def work(layer: int) -> None:
        for turn in range(1, 40):
            local.deregister(layer)
            local.register(layer)
            local.agent.add_remote_agent(metadata)
            local.layers[layer][:] = turn + layer
            local.move("WRITE", layers(local, layer), [theirs[layer]], notification=b"!")
            local.layers[layer][:] = 0
            local.move("READ", layers(local, layer), [theirs[layer]])
            assert (local.layers[layer] == turn + layer).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert len(remote.notifications(4 * 39)) == 4 * 39


def test_metadata_may_arrive_in_any_order(local: Side) -> None:
    other = Side("other")
    other.fill(2)
    old = other.metadata()
    other.deregister(0)
    other.deregister(1)
    middle = other.metadata()
    other.register(1)
    newest = other.agent.get_partial_agent_metadata(other.agent.get_reg_descs([(*other.layer(1), "")], "DRAM"))
    for metadata in (newest, middle, old):
        local.agent.add_remote_agent(metadata)
    local.move("READ", layers(local, 1, 2), layers(other, 1, 2), "other")
    assert np.array_equal(local.contents()[64:192], other.contents()[64:192])
    with pytest.raises(bindings.nixlNotFoundError, match=f"65536 bytes at {other.layer(0)[0]:#x}.*'other'"):
        local.make("READ", layers(local, 0), layers(other, 0), "other")


def test_partial_metadata_drops_the_registrations_that_have_ended(local: Side) -> None:
    other = Side("other", 2)
    other.fill(2)
    local.agent.add_remote_agent(other.metadata())
    other.deregister(0)
    # As when an allocator gives out part of a freed block.
    part = (other.layer(0)[0] + 1024, 1024, 0)
    partials = []
    for _ in range(3):
        descs = other.agent.register_memory([(*part, "")], "DRAM")
        partials.append(other.agent.get_partial_agent_metadata(descs))
        local.agent.add_remote_agent(partials[-1])
        local.agent.add_remote_agent(partials[0])
        local.move("READ", [*local.page_rows()[:1].tolist(), local.layer(1)], [part, other.layer(1)], "other")
        other.agent.deregister_memory(descs)
    assert np.array_equal(local.layers[0][0], other.layers[0][1])
    assert len(local.agent._peers.find("other").table.records) == 2


def test_a_descriptor_is_found_among_overlapping_registrations(local: Side, remote: Remote) -> None:
    address, _, _ = local.layer(0)
    local.agent.register_memory([(address + 10, 5, 0, ""), (address, 20, 0, ""), (address + 99, 0, 0, "")], "DRAM")
    local.move("WRITE", [(address + 12, 100, 0)], [(remote.layer(0)[0], 100, 0)], notification=b"!")
    assert np.array_equal(remote.contents_when_notified()[0, :100], local.layers[0][0, 12:112])


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("peer", ["local", "neighbour"])
def test_a_transfer_within_a_process_gives_the_right_bytes_or_is_refused_for_an_overlap(
    link: str, operation: str, peer: str
) -> None:
    local, neighbour, random = Side("local", 1, 1, 64), Side("neighbour", 1), np.random.default_rng(1)
    memory, address, refusals = local.layers[0][0], local.layer(0)[0], 0
    for side in (local, neighbour):
        side.agent.register_memory([(address, 40, 0, ""), (address + 24, 40, 0, "")], "DRAM")
    local.deregister(0)
    local.agent.add_remote_agent(neighbour.metadata())
    for _ in range(200):
        memory[:] = np.arange(64)
        lengths, sources, targets = random.integers(0, 9, 2), random.integers(0, 56, 2), random.permutation(7)[:2] * 8
        read, written = (np.concatenate(list(map(np.arange, at, at + lengths))) for at in (sources, targets))
        lists = [np.stack([at + address, lengths, 0 * at], axis=1) for at in (sources, targets)]
        ours, theirs = lists if operation == "WRITE" else lists[::-1]
        expected = memory.copy()
        if np.isin(written[written != read], read).any():
            refusals += 1
            with pytest.raises(bindings.nixlInvalidParamError, match="overlaps a target"):
                local.make(operation, ours, theirs, peer)
        else:
            local.move(operation, ours, theirs, peer)
            expected[written] = read
        assert np.array_equal(memory, expected)
    assert 20 < refusals < 180


def test_the_same_addresses_in_a_forked_child_are_no_overlap(link: str) -> None:
    run_program("""if True:
        import os, warnings
        from nixl_support import Side
        warnings.simplefilter("ignore", DeprecationWarning)
        parent = Side("parent", 1)
        parent.fill(1)
        rows, expected, metadata = parent.page_rows(), parent.contents()[1:], parent.metadata()
        if not os.fork():
            child = Side("child", 1)
            child.agent.register_memory([(*parent.layer(0), "")], "DRAM")
            child.move("READ", rows[:-1], rows[1:], child.agent.add_remote_agent(metadata))
            os._exit(int((parent.contents()[:-1] != expected).any()))
        assert os.wait()[1] == 0
    """)


def test_only_the_latest_removed_peers_keep_their_connections(link: str) -> None:
    local, others = Side("local", 1), [Side(f"other {number}", 1) for number in range(20)]
    for other in [*others, others[-1]]:
        name = local.agent.add_remote_agent(other.metadata())
        local.move("READ", layers(local, 0), layers(other, 0), name)
        local.agent.remove_remote_agent(name)
    counters = local.agent._node.endpoint.counters
    eventually(lambda: counters().connections_closed == 4)
    assert counters().connections_opened == 20


def test_an_agent_that_is_dropped_sends_its_last_notification_and_leaves_no_thread(local: Side) -> None:
    gc.collect()
    before = set(threading.enumerate())
    brief = Side("brief")
    brief.agent.add_remote_agent(local.metadata())
    brief.agent.send_notif("local", b"goodbye")
    del brief
    assert local.notifications(1) == [("brief", b"goodbye")]
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_program_that_forks_and_exits_sends_its_last_notification(local: Side) -> None:
    run_program(f"""if True:
        import os, sys, warnings, nixl
        warnings.simplefilter("ignore", DeprecationWarning)
        agent = nixl.nixl_agent("brief")
        agent.add_remote_agent({local.metadata()!r})
        if not os.fork():
            sys.exit()
        assert os.wait()[1] == 0
        agent.send_notif("local", b"goodbye")
    """)
    assert local.notifications(1) == [("brief", b"goodbye")]


def test_a_forked_child_is_told_that_the_agent_is_its_parents(start_remote: StartRemote) -> None:
    remote = start_remote("remote", 1)
    metadata, theirs = remote.metadata(), layers(remote, 0)
    remote.freeze()
    output = run_program(f"""if True:
        import os, warnings, nixl_support
        warnings.simplefilter("ignore", DeprecationWarning)
        side = nixl_support.Side("parent", 1)
        agent = side.agent
        agent.add_remote_agent({metadata!r})
        running, unposted = (each("READ", [side.layer(0)], {theirs}) for each in (side.start, side.make))
        if not os.fork():
            for call in (
                lambda: agent.check_xfer_state(running),
                lambda: agent.transfer(unposted),
                lambda: agent.send_notif("remote", b"lost"),
                lambda: agent.make_connection("remote"),
                lambda: side.register(0),
                agent.get_new_notifs,
                agent.update_notifs,
                running.release,
                lambda: side.deregister(0),
            ):
                try:
                    print(call(), flush=True)
                except Exception as error:
                    print(type(error).__name__, "fork" in str(error), flush=True)
            os._exit(0)
        os._exit(os.wait()[1])
    """)
    assert output.splitlines() == ["nixlNotAllowedError True"] * 7 + ["None"] * 2


def tensor_on(storage: Any) -> Any:
    """As much of a PyTorch tensor as registering uses."""
    return SimpleNamespace(
        device=SimpleNamespace(type="cpu"),
        untyped_storage=lambda: storage,
        data_ptr=lambda: storage.ctypes.data,
        numel=lambda: storage.size,
        element_size=lambda: storage.itemsize,
        get_device=lambda: -1,
        is_contiguous=lambda: True,
    )


@pytest.mark.parametrize("is_listed_first", [False, True])
def test_a_dropped_tensor_keeps_its_memory_until_it_is_deregistered(local: Side, is_listed_first: bool) -> None:
    owner, tensor = nixl_agent("owner"), tensor_on(np.full(local.layers[0].shape, 7, np.uint8))
    storage = weakref.ref(tensor.untyped_storage())
    descs = owner.register_memory(owner.get_reg_descs([tensor]) if is_listed_first else [tensor])
    del tensor
    assert storage() is not None
    local.agent.add_remote_agent(owner.get_agent_metadata())
    local.move("READ", layers(local, 0), pickle.loads(pickle.dumps(descs)).trim(), "owner")
    assert (local.layers[0] == 7).all()
    owner.deregister_memory(descs)
    assert storage() is None


def test_a_tensor_that_is_dropped_with_its_agent_is_written_and_then_freed(local: Side) -> None:
    agent, tensor = nixl_agent("brief"), tensor_on(np.full(local.layers[0].shape, 7, np.uint8))
    storage = weakref.ref(tensor.untyped_storage())
    ours, theirs = agent.register_memory(tensor).trim(), agent.get_xfer_descs(layers(local, 0), "DRAM")
    del tensor
    assert storage() is not None
    agent.transfer(agent.initialize_xfer("WRITE", ours, theirs, agent.add_remote_agent(local.metadata()), b"done"))
    del agent
    assert (local.contents_when_notified()[: local.pages] == 7).all()
    eventually(lambda: storage() is None)


@pytest.mark.parametrize("mark", ["conj", "neg"])
def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused(local: Side, mark: str) -> None:
    tensor = tensor_on(local.layers[0])
    setattr(tensor, f"is_{mark}", lambda: True)
    for call in (local.agent.register_memory, local.agent.get_xfer_descs):
        with pytest.raises(bindings.nixlInvalidParamError, match=f"resolve_{mark}"):
            call([tensor])


def test_a_tag_may_be_text_and_descriptors_to_check_may_be_an_array(local: Side, remote: Remote) -> None:
    local.agent.send_notif("local", "request 1")
    eventually(lambda: local.agent.check_remote_xfer_done("local", "request"))
    assert local.call_agent("check_remote_metadata", "remote", remote.page_rows())
    assert not local.call_agent("check_remote_metadata", "remote", np.array([[8, 8, 0]]))


def test_the_configuration_file_gives_a_key_and_an_address(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def configured(name: str, key: str, port: int = 0) -> Side:
        (tmp_path / "key").write_text(key)
        (tmp_path / "cci.ini").write_text(f"[net]\ntransport = tcp\nip = 127.0.0.1\nport = {port}\nkey_file = key\n")
        monkeypatch.setenv("CCI_CONFIG", str(tmp_path / "cci.ini"))
        return Side(name, 1)

    owner, friend, stranger = configured("owner", "one", 7777), configured("friend", "one"), configured("other", "two")
    theirs = layers(owner, 0)
    for side in (friend, stranger):
        side.agent.add_remote_agent(owner.metadata())
    friend.move("READ", layers(friend, 0), theirs, "owner")
    with pytest.raises(bindings.nixlRemoteDisconnectError, match="keys differ"):
        stranger.move("READ", layers(stranger, 0), theirs, "owner")
    with pytest.raises(bindings.nixlBackendError, match="in use"):
        configured("rival", "one", 7777)

    # A successor at the same address is not reached with the old metadata.
    del owner
    successor = configured("owner", "one", 7777)
    eventually(lambda: friend.agent._node.endpoint.counters().connections_closed)
    with pytest.raises(bindings.nixlRemoteDisconnectError):
        friend.move("READ", layers(friend, 0), theirs, "owner")
    friend.agent.add_remote_agent(successor.metadata())
    friend.move("READ", layers(friend, 0), layers(successor, 0), "owner")


def test_damaged_metadata_and_descriptors_are_refused_and_never_unpickled(tmp_path: Path) -> None:
    class Trap:
        def __reduce__(self) -> tuple[Any, ...]:
            return Path.touch, (tmp_path / "unpickled",)

    agent, other = nixl_agent("local"), Side("other", 2)
    descs = agent.get_serialized_descs(agent.get_xfer_descs(layers(other, 0, 1), "DRAM"))
    readers: list[tuple[Callable[[bytes], object], bytes]]
    readers = [(agent.add_remote_agent, other.metadata()), (agent.deserialize_descs, descs)]
    for read, good in readers:
        with pytest.raises(bindings.nixlMismatchError, match="both ends must use"):
            read(pickle.dumps(Trap()))
        label, body = good[: good.index(b"\n") + 1], good[good.index(b"\n") + 1 : -4]
        for at in range(len(good)):
            for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
                with pytest.raises(bindings.nixlMismatchError):
                    read(bad)
        for bad in (b"", body[:-1], body + b"\0"):
            with pytest.raises(bindings.nixlMismatchError, match="malformed"):
                read(label + bad + zlib.crc32(bad).to_bytes(4, "little"))
    assert not agent.check_remote_metadata("other")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("descs", "mem_type", "cause"),
    [
        ([(4096, 1, 0)], None, "mem_type"),
        ([(4096, 1)], "DRAM", "address, length, device"),
        ([(4096, 1.5, 0)], "DRAM", "whole numbers"),
        ([(1 << 64, 1, 0)], "DRAM", "64-bit"),
        ([(4096, 1, 0), (4096, -1, 0)], "DRAM", "descriptor 1 has a negative"),
        (np.array([(4096, (1 << 64) - 4096, 0)], np.uint64), "DRAM", "huge"),
        (np.zeros((2, 3)), "DRAM", "Nx3 integer"),
        ("text", "DRAM", "not a str"),
    ],
)
def test_bad_descriptors_are_refused_with_the_cause(descs: object, mem_type: str | None, cause: str) -> None:
    with pytest.raises(bindings.nixlInvalidParamError, match=cause):
        nixl_agent("local").get_xfer_descs(descs, mem_type)


@pytest.mark.parametrize("desc", [(4096, 1, 0), (4096, 1.5, 0, ""), (4096, -1, 0, ""), (1 << 64, 1, 0, ""), 4096])
def test_bad_descriptors_are_not_registered(desc: object) -> None:
    with pytest.raises(bindings.nixlInvalidParamError, match=r"is a tuple|negative or huge"):
        nixl_agent("local").register_memory([desc], "DRAM")


def test_a_handle_of_the_wrong_type_or_agent_is_refused_and_stays_usable(local: Side) -> None:
    agent, other = local.agent, Side("other", 2)
    ours, theirs = (agent.prep_xfer_dlist(name, local.page_rows(), "DRAM") for name in ("", "local"))
    transfer, descs = agent.make_prepped_xfer("READ", ours, [0], theirs, [1]), agent.get_xfer_descs([], "DRAM")
    transfer_calls: list[Callable[[Any], object]] = [
        agent.transfer,
        agent.check_xfer_state,
        agent.get_xfer_telemetry,
        agent.query_xfer_backend,
        agent.release_xfer_handle,
    ]
    list_calls: list[Callable[[Any], object]] = [
        agent.release_dlist_handle,
        lambda side: agent.make_prepped_xfer("READ", side, [0], theirs, [1]),
        lambda side: agent.make_prepped_xfer("READ", ours, [0], side, [1]),
    ]
    for calls, other_kind, foreign in [
        (transfer_calls, ours, other.make("READ", layers(other, 0), layers(other, 1), "other")),
        (list_calls, transfer, other.agent.prep_xfer_dlist("", other.page_rows(), "DRAM")),
    ]:
        for call in calls:
            for wrong in (None, 1, descs, other_kind):
                with pytest.raises(bindings.nixlInvalidParamError, match=f"expected a .* not a {type(wrong).__name__}"):
                    call(wrong)
            with pytest.raises(bindings.nixlInvalidParamError, match="another agent's"):
                call(foreign)
    local.run(transfer)
    local.run(agent.make_prepped_xfer("READ", ours, [0], theirs, [1]))
    with pytest.raises(bindings.nixlInvalidParamError, match="expected a nixl_agent_config, not a dict"):
        nixl_agent("local", {"backends": []})  # type: ignore[arg-type]


def test_a_list_with_unmapped_memory_is_not_registered_even_in_part() -> None:
    side = Side("local", 1)
    side.deregister(0)
    with pytest.raises(bindings.nixlInvalidParamError, match=r"0x1000 .* not all mapped"):
        side.agent.register_memory([(*side.layer(0), ""), (4096, 4096, 0, "")], "DRAM")
    with pytest.raises(bindings.nixlNotFoundError):
        side.deregister(0)


@pytest.fixture(params=["query", "listing"])
def kernel(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Before Linux 6.11, the request that looks an address up is unknown."""
    if request.param == "listing":
        monkeypatch.setattr(_mappings, "_PROCMAP_QUERY", 0)


@pytest.mark.parametrize("rights", ["r", "rw", "wr", "wrw"])
def test_memory_with_a_read_only_page_is_never_written_from_either_end(kernel: None, link: str, rights: str) -> None:
    owner, peer = Side("owner", 1), Side("peer", 1)
    pages = map_pages(rights)
    whole, theirs = [(pages.ctypes.data, pages.nbytes, 0)], [(peer.layer(0)[0], pages.nbytes, 0)]
    owner.agent.register_memory([(*whole[0], "")], "DRAM")
    owner.agent.add_remote_agent(peer.metadata())
    peer.agent.add_remote_agent(owner.metadata())
    with pytest.raises(bindings.nixlInvalidParamError, match=r"'owner' .* read-only"):
        peer.make("WRITE", theirs, whole, "owner")
    with pytest.raises(bindings.nixlInvalidParamError, match=r"'owner' .* read-only"):
        owner.make("READ", whole, theirs, "peer")
    with pytest.raises(bindings.nixlInvalidParamError, match=r"'owner' .* read-only"):
        peer.make("WRITE", [(theirs[0][0], 0, 0)], [(whole[0][0], 0, 0)], "owner")
    # The owner refuses too, so it does not depend on the peer's check.
    peer.agent._peers.find("owner").table.has_read_only = False
    with pytest.raises(bindings.nixlBackendError):
        peer.move("WRITE", theirs, whole, "owner")
    assert (pages == 7).all()


def test_a_writable_registration_inside_a_read_only_one_is_written(kernel: None, local: Side) -> None:
    pages = map_pages("rwr")
    inner = (pages[1].ctypes.data, pages[1].nbytes, 0)
    local.agent.register_memory([(*inner, ""), (pages.ctypes.data, pages.nbytes, 0, "")], "DRAM")
    local.move("WRITE", [(local.layer(0)[0], inner[1], 0)], [inner], "local")
    assert np.array_equal(pages[1], local.layers[0].ravel()[: inner[1]])


def test_memory_that_cannot_all_be_read_is_not_registered(kernel: None, tmp_path: Path) -> None:
    agent, guarded = nixl_agent("local"), map_pages("w-w")
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(2 * mmap.PAGESIZE)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        file.truncate(1)
    refused = {
        "not readable": (guarded.ctypes.data, guarded.nbytes),
        "past the end of its file": (mapped.ctypes.data, mapped.nbytes),
        "0x1000 is not": (4096, 1),
        "not all mapped": (1 << 61, 1),
    }
    for cause, piece in refused.items():
        with pytest.raises(bindings.nixlInvalidParamError, match=cause):
            agent.register_memory([(*piece, 0, "")], "DRAM")
    agent.register_memory([(mapped.ctypes.data, 1, 0, "")], "DRAM")


def test_host_memory_is_not_registered_if_its_rights_cannot_be_found(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_mappings, "_PATH", "/proc/self/absent")
    with pytest.raises(bindings.nixlBackendError, match=r"cannot register .*/proc/self/absent"):
        Side("local")


def test_any_back_end_is_ours_but_storage_and_metadata_services_are_not_supported() -> None:
    agent = nixl_agent("local", nixl_agent_config(backends=["LIBFABRIC", "Mooncake"]))
    assert set(agent.backends) <= set(agent.get_plugin_list())
    calls: list[Callable[[], object]] = [
        lambda: agent.register_memory([(0, 10, 3, "")], "FILE"),
        lambda: agent.get_reg_descs([(0, 10, 3, "key")], "OBJ"),
        lambda: agent.fetch_remote_metadata("other"),
        lambda: nixl_agent("listener", nixl_agent_config(enable_listen_thread=True)),
    ]
    for call in calls:
        with pytest.raises(bindings.nixlNotSupportedError, match="not supported"):
            call()
    with pytest.raises(AttributeError, match="not supported"):
        getattr(bindings, "nixlAgent")  # noqa: B009


def test_the_example_of_the_manual_runs() -> None:
    source = (ROOT / "docs/nixl.md").read_text().split("```python\n")[1].split("```")[0]
    assert run_program(source) == "[0. 1. 2. 3.]\n"


def test_vram_moves_to_and_from_dram_on_the_stand_in_for_the_driver(link: str, tmp_path: Path) -> None:
    subprocess.run([ROOT / "tests/gpu/stand-in", tmp_path], check=True)
    source = """if True:
        import fake_cuda, pytest
        from nixl._bindings import nixlBackendError
        from nixl_support import Side

        one, other = Side("one"), Side("other")
        ours, theirs = fake_cuda.Memory((2048,), 7), fake_cuda.Memory((2048,), 0)
        for side, memory in ((one, ours), (other, theirs)):
            fake_cuda.call("cuStreamSynchronize", memory.stream)
            side.agent.register_memory([(memory.address.value, 4096, 0, "")], "VRAM")
        one.agent.add_remote_agent(other.metadata())

        def vram(memory, *offsets):
            return one.agent.get_xfer_descs([(memory.address.value + at, 1024, 0) for at in offsets], "VRAM")

        one.move("WRITE", vram(ours, 0, 1024), vram(theirs, 3072, 1024), "other", b"done")
        other.notifications(1)
        assert theirs.seen() == (bytes(1024) + b"\\7" * 1024) * 2
        one.move("READ", one.page_rows()[:2], vram(theirs, 1024, 2048), "other")
        assert one.contents()[:2].tobytes() == b"\\7" * 1024 + bytes(1024)
        one.move("READ", vram(ours, 0), one.page_rows()[1:2], "one")
        assert ours.seen() == bytes(1024) + b"\\7" * 3072
        with pytest.raises(nixlBackendError, match="VRAM"):
            one.agent.register_memory([(*one.layer(0), "")], "VRAM")
        print("moved")
    """
    assert run_program(source, LD_LIBRARY_PATH=str(tmp_path)) == "moved\n"

"""What programs can rely on in both packages. These tests run on NIXL itself as well as on ours."""

import pickle
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

from nixl import _bindings as bindings
from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t
from nixl_support import PAGE, Remote, Side, eventually, map_pages

StartRemote = Callable[..., Remote]


def prepare(local: Side, ours: Any, theirs: Any, peer: Any = "remote") -> tuple[Any, Any]:
    prepare = local.agent.prep_xfer_dlist
    return prepare("NIXL_INIT_AGENT", ours, "DRAM"), prepare(peer, theirs, "DRAM")


@pytest.mark.parametrize("as_indices", [np.ndarray.tolist, np.int32, np.int64], ids=["list", "int32", "int64"])
def test_pages_picked_by_index_are_written_and_read_back(
    local: Side, remote: Remote, as_indices: Callable[[Any], Any]
) -> None:
    ours, theirs = prepare(local, local.page_rows(), remote.page_rows())
    sources, targets, returns = (np.random.default_rng(seed).permutation(256)[:100] for seed in range(3))
    original, expected = local.contents(), np.zeros((256, PAGE), np.uint8)

    local.run(local.agent.make_prepped_xfer("WRITE", ours, as_indices(sources), theirs, as_indices(targets), b"done"))
    expected[targets] = original[sources]
    assert np.array_equal(remote.contents_when_notified(), expected)

    local.run(local.agent.make_prepped_xfer("READ", ours, as_indices(returns), theirs, as_indices(targets)))
    original[returns] = expected[targets]
    assert np.array_equal(local.contents(), original)


def test_a_strided_row_stands_for_its_count_of_descriptors(local: Side, remote: Remote) -> None:
    # Every other page of two layers, as 32 and 10 descriptors.
    rows = [(local.layer(layer)[0], PAGE, 0, 2 * PAGE, count) for layer, count in ((2, 32), (0, 10))]
    dense = [(remote.layer(layer)[0], PAGE, 0, PAGE, 64) for layer in range(4)]
    ours, theirs = prepare(local, np.array(rows, np.uint64), np.array(dense, np.uint64))
    local.run(local.agent.make_prepped_xfer("WRITE", ours, [0, 31, 32, 41], theirs, [255, 64, 63, 0], b"done"))
    expected = np.zeros((256, PAGE), np.uint8)
    expected[[255, 64, 63, 0]] = local.contents()[[128, 190, 0, 18]]
    assert np.array_equal(remote.contents_when_notified(), expected)
    with pytest.raises(bindings.nixlInvalidParamError):
        local.agent.make_prepped_xfer("WRITE", ours, [42], theirs, [0])


@pytest.mark.parametrize("stride_and_count", [(2 * PAGE, 100_000), (PAGE - 1, 2), (PAGE, 0)])
def test_a_strided_row_that_does_not_fit_is_refused(local: Side, stride_and_count: tuple[int, int]) -> None:
    with pytest.raises(bindings.nixlNotFoundError):
        local.agent.prep_xfer_dlist("", np.array([(local.layer(0)[0], PAGE, 0, *stride_and_count)], np.uint64), "DRAM")


def test_a_list_of_a_hundred_thousand_is_prepared_once_and_used_whole_or_in_part(link: str) -> None:
    one, other = Side("one", 1, 100_000, 8), Side("other", 1, 100_000, 8)
    one.fill(1)
    ours, theirs = prepare(one, one.page_rows(), other.page_rows(), one.agent.add_remote_agent(other.metadata()))
    one.run(one.agent.make_prepped_xfer("WRITE", ours, [99_999], theirs, [5], b"done"))
    assert np.array_equal(other.contents_when_notified()[5], one.contents()[-1])
    order = np.roll(np.arange(100_000, dtype=np.int32), 7)
    one.run(one.agent.make_prepped_xfer("WRITE", ours, np.sort(order), theirs, order, b"done"))
    assert np.array_equal(other.contents_when_notified()[order], one.contents())


def test_a_one_off_transfer_takes_pieces_of_any_length_and_alignment(local: Side, remote: Remote) -> None:
    pieces = [(3, 1, 1), (0, 4099, 30_001), (1, 7, 0), (0, 0, 13)]
    ours = [(local.layer(layer)[0] + offset, length, 0) for layer, offset, length in pieces]
    theirs = [(remote.layer(layer)[0] + offset + 2, length, 0) for layer, offset, length in pieces]
    local.move("WRITE", ours, theirs, notification=b"done")
    expected = np.zeros((4, 64 * PAGE), np.uint8)
    for layer, offset, length in pieces:
        expected[layer, offset + 2 :][:length] = local.layers[layer].ravel()[offset:][:length]
    assert np.array_equal(remote.contents_when_notified().ravel(), expected.ravel())


class Tensor:
    """As much of a PyTorch tensor as either package uses. scripts/try-ray passes real ones."""

    device = SimpleNamespace(type="cpu")

    def __init__(self, values: Any) -> None:
        self.array = np.array(values, np.float32)

    def __getitem__(self, index: int) -> object:
        return self.array[index]

    def data_ptr(self) -> int:
        return self.array.ctypes.data

    def numel(self) -> int:
        return self.array.size

    def element_size(self) -> int:
        return self.array.itemsize

    def get_device(self) -> int:
        return -1

    def is_contiguous(self) -> bool:
        return True


def test_tensors_are_registered_and_read_as_ray_does_it(link: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor))
    owner, reader = Side("owner", 1), Side("reader", 1)
    sources, targets = [Tensor([[1, 2], [3, 4]]), Tensor([5])], [Tensor([[0, 0], [0, 0]]), Tensor([0])]
    owner.agent.register_memory(sources)
    registered = [reader.agent.register_memory(target) for target in targets]

    theirs = reader.agent.deserialize_descs(owner.agent.get_serialized_descs(owner.agent.get_xfer_descs(sources)))
    assert [theirs[index][1] for index in range(theirs.descCount())] == [16, 4]
    reader.agent.add_remote_agent(owner.metadata())
    reader.move("READ", targets, theirs, "owner")
    assert [target.array.tolist() for target in targets] == [[[1, 2], [3, 4]], [5]]
    for descs in registered:
        reader.agent.deregister_memory(descs)


def test_descriptor_lists_are_the_same_from_tuples_and_arrays(local: Side) -> None:
    agent, rows = local.agent, [(4096, 16, 0), (1 << 46, 1 << 33, 3)]
    listed, registered = agent.get_xfer_descs(rows, "VRAM"), agent.get_reg_descs([(*row, "") for row in rows], "cuda")
    for dtype in (np.uint64, np.int64):
        assert agent.get_xfer_descs(np.array(rows, dtype), "VRAM") == listed
        assert agent.get_reg_descs(np.array(rows, dtype), "VRAM") == registered
    assert agent.get_xfer_descs(rows, "cpu") != listed
    assert (listed.descCount(), listed.isEmpty(), listed.getType()) == (2, False, bindings.VRAM_SEG)
    assert (listed[1], registered[1]) == (rows[1], (*rows[1], b""))
    assert registered.trim() == listed
    assert agent.get_xfer_descs(listed) is listed
    for descs in (listed, registered):
        assert agent.deserialize_descs(agent.get_serialized_descs(descs)) == descs
        assert pickle.loads(pickle.dumps(descs)) == descs


def test_an_agent_is_set_up_as_sglang_does_it(remote: Remote) -> None:
    config = nixl_agent_config(backends=[], num_threads=0, sync_mode=nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT)
    agent = nixl_agent("sglang", config)
    agent.create_backend("UCX", {})
    assert (agent.name, list(agent.backends)) == ("sglang", ["UCX"])
    assert "UCX" in agent.get_plugin_list()
    assert agent.get_backend_mem_types("UCX") == ["DRAM_SEG", "VRAM_SEG"]
    assert not agent.check_remote_metadata("remote")
    assert agent.add_remote_agent(remote.metadata()) == b"remote"
    assert agent.check_remote_metadata("remote")
    agent.make_connection("remote")
    agent.send_notif("remote", b"hello")
    assert remote.notifications(1) == [("sglang", b"hello")]
    with pytest.raises(ValueError, match="name"):
        nixl_agent("")


def test_notifications_keep_their_order_and_name_their_sender(local: Side, remote: Remote) -> None:
    messages = [b"", b"\0\xff", bytes(range(256)) * 20, *(b"%d" % number for number in range(200))]
    for message in messages:
        local.agent.send_notif(b"remote", message)
    local.agent.send_notif("remote", "text")
    assert remote.notifications(len(messages) + 1) == [("local", message) for message in [*messages, b"text"]]
    local.agent.send_notif("local", b"to myself")
    assert local.notifications(1) == [("local", b"to myself")]
    assert local.agent.get_new_notifs() == {}


def test_a_notification_is_looked_up_by_its_tag_and_taken_once(local: Side) -> None:
    other = Side("other", 1)
    other.agent.add_remote_agent(local.metadata())
    for message in (b"first:1", b"second:2"):
        other.agent.send_notif("local", message)
    eventually(lambda: local.agent.check_remote_xfer_done("other", b"second"))
    assert not local.agent.check_remote_xfer_done("other", b"second")
    assert not local.agent.check_remote_xfer_done("other", b":1")
    assert local.agent.update_notifs() == {"other": [b"first:1"]}
    assert local.agent.check_remote_xfer_done("other", b":1", tag_is_prefix=False)


def test_a_handle_is_posted_again_with_its_latest_notification(local: Side, remote: Remote) -> None:
    handle = local.make("WRITE", [local.layer(0)], [remote.layer(0)], notification="first")
    for seed, (given, expected) in enumerate([(b"", b"first"), (b"second", b"second"), (b"", b"second")]):
        local.fill(seed)
        local.agent.transfer(handle, given)
        local.finish(handle)
        assert remote.notifications(1) == [("local", expected)]
        assert np.array_equal(remote.contents()[:64], local.layers[0])
    local.agent.release_xfer_handle(handle)
    handle.release()


def test_many_transfers_run_at_once_and_outlive_their_prepared_lists(local: Side, remote: Remote) -> None:
    ours, theirs = prepare(local, local.page_rows(), remote.page_rows())
    handles = [local.agent.make_prepped_xfer("WRITE", ours, [page], theirs, [255 - page], b"!") for page in range(256)]
    local.agent.release_dlist_handle(ours)
    local.agent.release_dlist_handle(theirs)
    for handle in handles:
        local.agent.transfer(handle)
    for handle in handles:
        local.finish(handle)
    assert len(remote.notifications(256)) == 256
    assert np.array_equal(remote.contents(), local.contents()[::-1])


def test_telemetry_counts_bytes_merged_descriptors_and_microseconds(local: Side, remote: Remote) -> None:
    ours, theirs = prepare(local, local.page_rows(), remote.page_rows())
    handle = local.agent.make_prepped_xfer("READ", ours, [0, 1, 2, 9], theirs, [4, 5, 7, 8])
    for ask in (local.agent.check_xfer_state, local.agent.get_xfer_telemetry):
        with pytest.raises(bindings.nixlNotPostedError):
            ask(handle)
    before = time.monotonic() * 1e6
    local.run(handle)
    after, telemetry = time.monotonic() * 1e6, local.agent.get_xfer_telemetry(handle)
    assert (telemetry.totalBytes, telemetry.descCount) == (4 * PAGE, 3)
    # NIXL's clock runs a little apart from ours, so these bounds check only the origin and the unit.
    assert before - 1e6 <= telemetry.startTime <= after + 1e6
    assert 0 <= telemetry.postDuration <= telemetry.xferDuration <= 2 * (after - before)
    assert local.agent.query_xfer_backend(handle) == "UCX"


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_an_agent_transfers_to_itself(local: Side, operation: str) -> None:
    source = local.layers[operation == "READ"].copy()
    local.move(operation, [local.layer(0)], [local.layer(1)], "local")
    assert np.array_equal(local.layers[0], source)
    assert np.array_equal(local.layers[1], source)
    ours, theirs = prepare(local, local.page_rows(), local.page_rows(), "local")
    local.run(local.agent.make_prepped_xfer(operation, ours, [130], theirs, [200]))
    assert np.array_equal(local.contents()[130], local.contents()[200])


def test_a_transfer_to_itself_may_touch_its_source_or_leave_a_page_where_it_is(local: Side) -> None:
    rows, expected = local.page_rows(), local.contents()
    local.move("WRITE", rows[[1, 1, 5]], rows[[0, 2, 5]], "local")
    expected[[0, 2]] = expected[1]
    assert np.array_equal(local.contents(), expected)


def test_read_only_memory_is_the_source_of_a_read_and_of_a_write(local: Side) -> None:
    owner, pages = Side("owner", 1), map_pages("r")
    source = [(pages.ctypes.data, PAGE, 0)]
    owner.agent.register_memory([(*source[0], "")], "DRAM")
    owner.agent.add_remote_agent(local.metadata())
    local.agent.add_remote_agent(owner.metadata())
    local.move("READ", local.page_rows()[:1], source, "owner")
    owner.move("WRITE", source, local.page_rows()[1:2], "local", b"done")
    assert (local.contents_when_notified()[:2] == 7).all()


def test_a_descriptor_outside_registered_memory_is_refused(local: Side, remote: Remote) -> None:
    (ours, length, _), (theirs, _, _) = local.layer(0), remote.layer(0)
    for shift, size, device in [(-1, 2, 0), (length - 1, 2, 0), (0, length + 1, 0), (0, 1, 1)]:
        good_ours, good_theirs = (ours, min(size, length), 0), (theirs, min(size, length), 0)
        with pytest.raises(bindings.nixlNotFoundError, match="NIXL_ERR_NOT_FOUND"):
            local.agent.prep_xfer_dlist("", [good_ours, (ours + shift, size, device)], "DRAM")
        with pytest.raises(bindings.nixlNotFoundError):
            local.agent.prep_xfer_dlist("remote", [good_theirs, (theirs + shift, size, device)], "DRAM")
    with pytest.raises(bindings.nixlNotFoundError):
        local.make("WRITE", [(ours, 2, 0)], [(theirs - 1, 2, 0)])
    assert local.agent.check_remote_metadata("remote", local.agent.get_xfer_descs([(theirs, length, 0)], "DRAM"))
    assert not local.agent.check_remote_metadata("remote", local.agent.get_xfer_descs([(theirs - 1, 2, 0)], "DRAM"))


def test_sides_that_do_not_match_are_refused(local: Side, remote: Remote) -> None:
    short = (remote.layer(1)[0], 5, 0)
    ours, theirs = prepare(local, [local.layer(0)], [remote.layer(0), short])
    for indices in [([0], [1]), ([1], [0]), ([-1], [0]), ([0], [2]), ([0, 0], [0]), ([], [])]:
        with pytest.raises(bindings.nixlInvalidParamError):
            local.agent.make_prepped_xfer("WRITE", ours, indices[0], theirs, indices[1])
    for sides in [(theirs, ours), (ours, ours)]:
        with pytest.raises(bindings.nixlInvalidParamError):
            local.agent.make_prepped_xfer("WRITE", sides[0], [0], sides[1], [0])
    for wrong in ([short], [remote.layer(0), remote.layer(1)]):
        with pytest.raises(bindings.nixlInvalidParamError):
            local.make("READ", [local.layer(0)], wrong)


def test_bad_metadata_and_unknown_agents_are_refused(local: Side) -> None:
    with pytest.raises(bindings.nixlMismatchError):
        local.agent.add_remote_agent(b"not metadata")
    with pytest.raises(bindings.nixlInvalidParamError):
        local.agent.add_remote_agent(local.metadata())
    with pytest.raises(bindings.nixlNotFoundError):
        local.agent.send_notif("stranger", b"")
    with pytest.raises(bindings.nixlNotFoundError):
        local.make("READ", [local.layer(0)], [local.layer(1)], "stranger")
    with pytest.raises(bindings.nixlNotSupportedError):
        local.agent.query_memory([(*local.layer(0), "")], "UCX", "DRAM")


def test_memory_is_deregistered_one_descriptor_at_a_time_and_as_often_as_it_was_registered(local: Side) -> None:
    local.register(1)
    for _ in range(2):
        local.move("WRITE", [local.layer(0)], [local.layer(1)], "local")
        local.deregister(1)
    with pytest.raises(bindings.nixlNotFoundError):
        local.make("WRITE", [local.layer(0)], [local.layer(1)], "local")
    with pytest.raises(bindings.nixlNotFoundError):
        local.deregister(1)
    local.move("WRITE", [local.layer(0)], [local.layer(2)], "local")
    assert np.array_equal(local.layers[0], local.layers[2])


def test_later_metadata_adds_memory_and_leaves_prepared_lists_usable(local: Side) -> None:
    other = Side("other", 3)
    other.fill(2)
    other.deregister(2)
    partial = other.agent.get_partial_agent_metadata(other.agent.get_reg_descs([(*other.layer(0), "")], "DRAM"), True)
    local.agent.add_remote_agent(partial)
    ours, theirs = prepare(local, [local.layer(0)], [other.layer(0)], "other")
    with pytest.raises(bindings.nixlNotFoundError):
        local.make("READ", [local.layer(1)], [other.layer(1)], "other")
    other.register(2)
    local.agent.add_remote_agent(other.metadata())
    local.move("READ", [local.layer(1), local.layer(2)], [other.layer(1), other.layer(2)], "other")
    local.run(local.agent.make_prepped_xfer("READ", ours, [0], theirs, [0]))
    assert np.array_equal(local.contents()[:192], other.contents())


def test_a_removed_agent_is_unknown_until_it_is_added_again(local: Side, remote: Remote) -> None:
    ours, theirs = prepare(local, [local.layer(0)], [remote.layer(0)])
    handle = local.agent.make_prepped_xfer("READ", ours, [0], theirs, [0])
    local.run(handle)
    for _ in range(2):
        local.agent.remove_remote_agent("remote")
    assert not local.agent.check_remote_metadata("remote")
    with pytest.raises(bindings.nixlNotFoundError):
        local.agent.transfer(handle)
    local.agent.add_remote_agent(remote.metadata())
    with pytest.raises(bindings.nixlNotFoundError):
        local.agent.make_prepped_xfer("READ", ours, [0], theirs, [0])
    local.move("READ", [local.layer(1)], [remote.layer(1)])
    assert not local.layers[1].any()


def test_a_killed_peer_fails_its_transfer_and_its_successor_works(local: Side, start_remote: StartRemote) -> None:
    first = start_remote("mortal")
    local.agent.add_remote_agent(first.metadata())
    handle = local.make("READ", [local.layer(0)], [first.layer(0)], "mortal")
    local.run(handle)
    first.kill()
    with pytest.raises(bindings.nixlRemoteDisconnectError, match="NIXL_ERR_REMOTE_DISCONNECT"):
        local.run(handle)
    local.agent.release_xfer_handle(handle)
    local.agent.remove_remote_agent("mortal")

    second = start_remote("mortal")
    second.fill(2)
    local.agent.add_remote_agent(second.metadata())
    local.move("READ", [local.layer(0)], [second.layer(0)], "mortal")
    assert np.array_equal(local.layers[0], second.contents()[:64])


@pytest.mark.parametrize("was_added", [False, True])
def test_late_metadata_of_a_dead_agent_is_refused(local: Side, start_remote: StartRemote, was_added: bool) -> None:
    first = start_remote("mortal")
    late = first.metadata()
    if was_added:
        local.agent.add_remote_agent(late)
        local.agent.remove_remote_agent("mortal")
    first.kill()
    second = start_remote("mortal")
    second.fill(2)
    local.agent.add_remote_agent(second.metadata())
    handle = local.make("READ", [local.layer(0)], [second.layer(0)], "mortal")
    with pytest.raises(bindings.nixlNotAllowedError):
        local.agent.add_remote_agent(late)
    local.run(handle)
    assert np.array_equal(local.layers[0], second.contents()[:64])

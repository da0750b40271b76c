"""Each mistake raises an exception of the kind that fits, and names its cause."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest

import fabricci
from support import LONG, Pair


@pytest.fixture(scope="module")
def shared_pair() -> Iterator[Pair]:
    pair = Pair("sm://")
    with pair.server, pair.client:
        yield pair


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"uri": "http://x"}, "http"),
        ({"facing": "sm://x"}, "not both"),
        ({"key": b"k" * 32, "key_file": "x"}, "not both"),
        ({"also_listen": "sm://"}, "a list of URIs"),
        ({"device": "none"}, 'no device "none"'),
        ({"linger": -1}, "linger must be zero or more"),
        ({"spin": float("nan")}, "spin must be zero or more"),
        ({"max_send_size": -1}, "max_send_size is negative"),
        ({"max_send_size": 1e6}, "max_send_size is not an integer"),
        ({"max_send_size": 1 << 40}, "over the limit"),
        ({"progress": "fast"}, "progress is"),
    ],
)
def test_bad_settings(settings: dict[str, Any], cause: str) -> None:
    settings = {"uri": "sm://"} | settings
    with pytest.raises(fabricci.InvalidArgument, match=cause):
        fabricci.Endpoint(**settings)


@pytest.mark.parametrize(
    ("name", "value"), [("encryption", True), ("key_file", b"k"), ("key", "text"), ("linger", "1")]
)
def test_a_setting_of_the_wrong_type_is_named(name: str, value: Any) -> None:
    with pytest.raises(TypeError, match=f"^{name}: "):
        fabricci.Endpoint("sm://", **{name: value})


def test_a_timeout_of_the_wrong_type_is_named(shared_pair: Pair) -> None:
    text: Any = "1"
    server, connection = shared_pair.server, shared_pair.to_server
    for wait in (connection.recv, connection.flush, server.accept, server.next_event):
        with pytest.raises(TypeError, match=r"^timeout: "):
            wait(timeout=text)
    with pytest.raises(TypeError, match=r"^timeout: "):
        shared_pair.client.connect(server.uri, timeout=text)


def test_an_address_that_is_taken_or_deserted(endpoint: fabricci.Endpoint, link: str) -> None:
    with pytest.raises(fabricci.Unavailable, match="address in use"):
        fabricci.Endpoint(endpoint.uri)
    with fabricci.Endpoint(link) as gone:
        pass
    with pytest.raises(ConnectionRefusedError, match="cannot reach"):
        endpoint.connect(gone.uri)


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (np.zeros(10)[::2], "strided"),
        (np.zeros(10)[::-1], "strided"),
        (memoryview(b"abcd")[::2], "strided"),
        (np.array([None]), "Python objects"),
        (np.zeros(2, [("a", "i4"), ("b", "O")]), "Python objects"),
        (np.array(["text"], np.dtypes.StringDType()), "Python objects"),
    ],
)
def test_buffers_that_are_not_plain_bytes(shared_pair: Pair, buffer: Any, cause: str) -> None:
    for use in (shared_pair.to_server.send, shared_pair.client.register):
        with pytest.raises(ValueError, match=cause):
            use(buffer)
        with pytest.raises(ValueError, match=rf"\[2\]: .*{cause}"):
            use([b"a", b"b", buffer])


def test_things_that_are_no_buffers(shared_pair: Pair) -> None:
    text: Any = "text"
    with pytest.raises(TypeError, match="not str"):
        shared_pair.to_server.send(text)
    with pytest.raises(TypeError, match=r"endpoint\.register"):
        shared_pair.to_server.write(text, bytes(32))


def test_a_read_only_buffer_is_never_written(shared_pair: Pair) -> None:
    pair, constant = shared_pair, b"constant"
    with pytest.raises(ValueError, match="read-only"):
        pair.server.register(constant, writable=True)
    with pair.server.register(constant) as theirs, pair.client.allocate(8) as ours:
        with pytest.raises(ValueError, match="read-only"):
            theirs.window(pair.to_client, [(0, 1)], writable=True)
        with pytest.raises(ValueError, match="read-only"):
            pair.to_client.read(theirs, ours.handle)
        with pytest.raises(fabricci.RmaFailed, match="does not allow"):
            pair.to_server.write(ours, theirs.handle)
        pair.to_server.read(ours, theirs.handle, timeout=LONG)
        assert bytes(ours) == b"constant"
        with pytest.raises(ValueError, match="only an allocated region is a buffer"):
            memoryview(theirs)


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ([0, -1], r"theirs\[1\] is negative"),
        (np.array([0, -1]), r"theirs\[1\] is negative"),
        ([0, 1.5], r"theirs\[1\] is not an integer: 1.5"),
        (np.array([0.5, 1]), r"theirs\[0\] is not an integer"),
        (np.array([True, False]), "truth value"),
        (np.array([[0], [1]]), "is not an integer"),
        (np.array([0, 1 << 32]), r"theirs\[1\] is too large"),
        ([0, 1 << 70], "too large"),
        ([0, 4], "piece 1 is page 4, .* out of the bounds"),
        ([0], "2 local pages, and 1"),
    ],
)
def test_bad_page_numbers_move_nothing(shared_pair: Pair, pages: Any, cause: str) -> None:
    with shared_pair.client.register(b"x" * 32) as ours, shared_pair.server.allocate(32) as theirs:
        with pytest.raises(fabricci.InvalidArgument, match=cause):
            shared_pair.to_server.write_pages(ours, theirs.handle, 8, [0, 1], pages)
        assert bytes(theirs) == bytes(32)


def test_pages_need_an_order_and_a_length(shared_pair: Pair) -> None:
    pair = shared_pair
    unordered: Any = {1, 0}
    with pair.client.allocate(16) as ours, pair.server.allocate(16) as theirs:
        for page_len, pages, error, cause in [(8, unordered, TypeError, "a set"), (0, [0], ValueError, "page_len")]:
            with pytest.raises(error, match=cause):
                theirs.window_of_pages(pair.to_client, page_len, pages)
            with pytest.raises(error, match=cause):
                pair.to_server.write_pages(ours, theirs.handle, page_len, pages, pages)


def test_bad_handles_offsets_and_ranges(shared_pair: Pair) -> None:
    pair, write = shared_pair, shared_pair.to_server.write
    with pair.client.allocate(8) as ours, pair.server.allocate(8) as theirs:
        with pytest.raises(ValueError, match="32 bytes, not 3"):
            write(ours, b"abc")
        with pytest.raises(ValueError, match="remote_offset is negative"):
            write(ours, theirs.handle, remote_offset=-1)
        with pytest.raises(ValueError, match="out of the bounds of a local region"):
            write(ours, theirs.handle, local_offset=9)
        with pytest.raises(fabricci.RmaFailed, match="out of the bounds of the peer's"):
            write(ours, theirs.handle, remote_offset=1)
        with pytest.raises(ValueError, match="another endpoint"):
            write(theirs, theirs.handle)
        for no_pair in ([(1, 2, 3)], [range(2)]):
            with pytest.raises(ValueError, match=r"ranges\[0\] is not a pair"):
                theirs.window(pair.to_client, no_pair)


def test_every_exception_has_the_one_base_and_a_built_in() -> None:
    kinds = [kind for kind in vars(fabricci).values() if isinstance(kind, type) and issubclass(kind, Exception)]
    assert len(kinds) == 13
    for kind in set(kinds) - {fabricci.Error}:
        assert issubclass(kind, fabricci.Error) and issubclass(kind, ValueError | OSError)

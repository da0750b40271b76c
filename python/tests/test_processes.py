"""Threads, forks, `multiprocessing`, the interpreter's exit, and logging."""

import multiprocessing
import sys
import threading
import time

import pytest

import fabricci
from support import LONG, MIB, Pair, in_thread, pattern, python

KEPT: list[object] = []


def test_threads_share_an_endpoint_and_its_connections(pair: Pair) -> None:
    def serve() -> None:
        connection = pair.server.accept(LONG)
        for message in connection:
            connection.send(message)

    def ask(number: int) -> None:
        with pair.client.connect(pair.server.uri) as connection:
            for turn in range(100):
                connection.send(f"{number} {turn}".encode())
                assert connection.recv(LONG) == f"{number} {turn}".encode()
                pair.to_server.send(bytes([number, turn]))

    readers = [in_thread(lambda: [bytes(message) for message in pair.to_client]) for _ in range(3)]
    servers = [in_thread(serve) for _ in range(8)]
    for thread in servers + [in_thread(lambda number=number: ask(number)) for number in range(8)]:  # type: ignore[misc]
        thread.result(LONG)
    pair.to_server.close()
    received = sorted(message for reader in readers for message in reader.result(LONG))
    assert received == [bytes([number, turn]) for number in range(8) for turn in range(100)]


def send_and_end(uri: str, is_late: bool) -> None:
    """Leaves its endpoint open with messages queued, perhaps by a thread that outlives the main one."""
    endpoint = fabricci.Endpoint(facing=uri, linger=LONG)
    KEPT.append(endpoint)
    connection = endpoint.connect(uri)

    def send() -> None:
        if is_late:
            threading.main_thread().join(0.1)
        connection.send(pattern(30 * MIB))

    if is_late:
        threading.Thread(target=send).start()
    else:
        send()


@pytest.mark.parametrize(("method", "is_late"), [("fork", False), ("fork", True), ("spawn", False)])
def test_a_worker_s_last_message_arrives(endpoint: fabricci.Endpoint, method: str, is_late: bool) -> None:
    context = multiprocessing.get_context("fork") if method == "fork" else multiprocessing.get_context("spawn")
    worker = context.Process(target=send_and_end, args=(endpoint.uri, is_late), daemon=True)
    worker.start()
    assert [bytes(message) == pattern(30 * MIB) for message in endpoint.accept(LONG)] == [True]
    worker.join(LONG)
    assert worker.exitcode == 0


def test_a_forked_child_cannot_use_or_harm_its_parent_s_objects(link: str) -> None:
    def program(link: str) -> None:
        import os
        import warnings

        from support import Pair, in_thread

        warnings.filterwarnings("ignore", "This process.*is multi-threaded")
        pair = Pair(link)
        ours, theirs = pair.client.register(b"data"), pair.server.allocate(4)
        reading = in_thread(pair.to_client.recv)
        if os.fork() == 0:
            for use in (pair.to_client.recv, pair.server.accept, lambda: pair.to_server.send(b"from the child")):
                try:
                    use()
                except fabricci.Closed as error:
                    print(error)
            with pair.server, pair.client, pair.to_server, theirs:
                sys.exit()
        assert os.wait()[1] == 0
        pair.to_server.write(ours, theirs.handle, message=b"alive")
        assert (bytes(reading.result()), bytes(theirs)) == (b"alive", b"data")

    refusal = "the endpoint belongs to the parent process: open a new one after fork"
    assert python(program, link).finish().splitlines() == [refusal] * 3


def test_exit_delivers_the_last_sends_while_daemon_threads_wait(endpoint: fabricci.Endpoint) -> None:
    def program(uri: str) -> None:
        import threading

        endpoint = fabricci.Endpoint(facing=uri, linger=LONG)
        connection = endpoint.connect(uri)

        def churn() -> None:
            while True:
                endpoint.register(bytearray(100)).close()

        for wait in (connection.recv, endpoint.accept, endpoint.next_event, churn):
            threading.Thread(target=wait, daemon=True).start()
        connection.send(pattern(30 * MIB))

    peer = python(program, endpoint.uri)
    assert [bytes(message) == pattern(30 * MIB) for message in endpoint.accept(LONG)] == [True]
    peer.finish()


@pytest.mark.parametrize("name", ["view", "error", "tensor", "pages", "finalizer"])
def test_exit_is_clean_while_daemon_threads_run_python_code_beneath_our_calls(name: str) -> None:
    def program(name: str) -> None:
        import contextlib
        import os
        import threading
        from typing import Any

        from support import Pair

        class Slow(bytearray):
            def __del__(self) -> None:
                time.sleep(0.001)

        class Tensor:
            def __dlpack__(self, **options: Any) -> Any:
                time.sleep(0.001)

        class Witness:
            def __del__(self, sleep: Any = time.sleep, write: Any = os.write) -> None:
                """Gives the threads time to ask for the GIL while the interpreter exits."""
                sleep(0.1)
                write(1, b"exited")

        pair = Pair("sm://")
        region = pair.client.allocate(8)
        pair.to_client.close()
        slowly: Any = map(time.sleep, iter(lambda: 0.001, None))
        calls: dict[str, Any] = {
            "view": lambda: memoryview(region),
            "error": pair.to_client.recv,
            "tensor": lambda: pair.client.register(Tensor()),
            "pages": lambda: pair.to_server.write_pages(region, region.handle, 1, slowly, []),
            "finalizer": lambda: pair.client.register(Slow(8)).close(),
        }

        def repeat() -> None:
            while True:
                with contextlib.suppress(fabricci.Error):
                    calls[name]()

        sys.setswitchinterval(1e-4)
        for _ in range(16):
            threading.Thread(target=repeat, daemon=True).start()
        time.sleep(0.05)
        sys.modules["witness"] = Witness()  # type: ignore[assignment]

    assert python(program, name).finish() == "exited"


def test_a_log_handler_may_use_the_endpoint_that_logged(link: str) -> None:
    def program(link: str) -> None:
        import logging
        import queue

        from support import Pair

        pair, records = Pair(link), queue.Queue[str]()

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                opened = pair.server.counters().connections_opened
                records.put(f"{record.name} {record.levelname} {opened} {record.getMessage()}")

        logging.basicConfig(level=logging.WARNING, handlers=[Handler()])
        with fabricci.Endpoint(link, key=b"k" * 32) as stranger:
            stranger.start_connect(pair.server.uri)
            print(records.get(timeout=LONG))

    assert python(program, link).finish().startswith("fabricci WARNING 1 refused a peer")

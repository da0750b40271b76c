"""Threads, forks, `multiprocessing`, the interpreter's exit, and logging."""

import multiprocessing
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import fabricci
from support import LONG, MIB, Pair, Program, in_thread, pattern, python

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


def refusal_of_a_key(link: str) -> str:
    """How the record starts that a server with no key logs about a client with one. On tcp, TLS fails first."""
    return "cannot authenticate with a peer" if link.startswith("tcp:") else "refused a peer"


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

    assert python(program, link).finish().startswith(f"fabricci WARNING 1 {refusal_of_a_key(link)}")


def test_a_forked_child_keeps_the_data_of_a_region_that_its_parent_drops(link: str) -> None:
    def program(link: str) -> None:
        import os
        import warnings

        warnings.filterwarnings("ignore", "This process.*is multi-threaded")
        endpoint, (reader, writer) = fabricci.Endpoint(link), os.pipe()
        region = endpoint.allocate(MIB)
        view = memoryview(region)
        view[:] = pattern(MIB)
        if os.fork() == 0:
            os.read(reader, 1)
            print(view == pattern(MIB), flush=True)
            os._exit(0)
        del view, region
        memoryview(endpoint.allocate(MIB))[:] = b"x" * MIB
        os.write(writer, b".")
        os.wait()

    assert python(program, link).finish() == "True"


def test_a_forked_child_that_closes_an_asyncio_endpoint_leaves_the_parent_s_waits_alone(link: str) -> None:
    def program(link: str) -> None:
        import asyncio
        import os
        import warnings

        from fabricci import aio

        async def main() -> None:
            async with aio.Endpoint(link) as server, aio.Endpoint(link) as client:
                sender, receiver = await asyncio.gather(client.connect(server.uri), server.accept(LONG))
                receiving = asyncio.create_task(receiver.recv())
                await asyncio.sleep(0.01)
                if os.fork() == 0:
                    asyncio.run(server.close())
                    os._exit(0)
                assert os.wait()[1] == 0
                await sender.send(b"awake")
                print(bytes(await asyncio.wait_for(receiving, 10)))

        warnings.filterwarnings("ignore", "This process.*is multi-threaded")
        asyncio.run(main())

    assert python(program, link).finish() == "b'awake'"


def test_an_endpoint_opens_and_logs_after_gevent_has_patched_everything(link: str) -> None:
    program = f"""
from gevent import monkey
monkey.patch_all()
import logging, signal, sys, time, fabricci
signal.alarm(30)
records = []
logging.getLogger("fabricci").addFilter(records.append)
with fabricci.Endpoint({link!r}) as server, fabricci.Endpoint({link!r}, key=b"k" * 32) as stranger:
    stranger.start_connect(server.uri)
    while not records:
        time.sleep(0.01)
print(records[0].getMessage())
"""
    assert Program(sys.executable, "-c", program).finish().startswith(refusal_of_a_key(link))


def test_no_thread_of_ours_takes_a_signal_that_the_program_waits_for(link: str) -> None:
    def program(link: str) -> None:
        import os

        with fabricci.Endpoint(link):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.05)
            print(signal.Signals(signal.sigwait([signal.SIGTERM])).name)

    assert python(program, link).finish() == "SIGTERM"


def test_idle_threads_are_not_woken(pair: Pair) -> None:
    def sleeps() -> int:
        statuses = [Path(f"/proc/self/task/{thread}/status").read_text() for thread in threads]
        return sum(int(status.split("voluntary_ctxt_switches:")[1].split()[0]) for status in statuses)

    def read() -> None:
        threads.append(threading.get_native_id())
        list(pair.to_client)

    threads: list[int] = []
    readers = [in_thread(read) for _ in range(50)]
    time.sleep(0.3)
    before = sleeps()
    time.sleep(0.5)
    assert sleeps() - before < 50
    pair.to_server.close()
    for reader in readers:
        reader.result(LONG)


def test_a_call_that_need_not_wait_keeps_the_gil(link: str) -> None:
    def program(link: str) -> None:
        from support import Pair, in_thread

        def compute() -> None:
            while is_computing:
                time.sleep(0)
                turns.append(1)

        turns: list[int] = []
        pair, is_computing = Pair(link), True
        [pair.to_server.start_send(b"here") for _ in range(500)][-1].wait(LONG)
        # Now only a thread that lets go of the GIL gives the other a turn.
        sys.setswitchinterval(LONG)
        computing = in_thread(compute)
        before = len(turns)
        for _ in range(500):
            pair.to_client.recv()
            pair.to_client.start_send(b"reply").done()
        print(len(turns) - before)
        is_computing = False
        computing.result()

    assert python(program, link).finish() == "0"


def test_a_signal_handler_may_send_while_the_call_that_it_interrupts_waits_for_room(pair: Pair) -> None:
    def handler(*_: object) -> None:
        threading.Timer(0.05, pair.to_client.resume).start()
        pair.to_server.send(b"handler", timeout=10)

    pair.to_client.pause()
    pair.to_server.queue_limit = 1
    with pytest.raises(TimeoutError):
        while True:
            pair.to_server.send(bytes(60_000), timeout=0.05)
    reading = in_thread(lambda: [bytes(message) for message in pair.to_client if len(message) < 100])
    before = signal.signal(signal.SIGVTALRM, handler)
    threading.Timer(0.05, signal.raise_signal, [signal.SIGVTALRM]).start()
    pair.to_server.send(b"interrupted", timeout=20)
    signal.signal(signal.SIGVTALRM, before)
    pair.to_server.close()
    assert reading.result(LONG) == [b"handler", b"interrupted"]


def test_a_message_crosses_a_multiprocessing_queue(pair: Pair) -> None:
    queue = multiprocessing.get_context("fork").Queue()
    pair.to_server.send(pattern(MIB))
    queue.put(pair.to_client.recv(LONG))
    message = queue.get(timeout=10)
    assert (type(message), message) == (fabricci.Message, pattern(MIB))

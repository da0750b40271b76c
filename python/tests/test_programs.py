"""The README's programs, the examples, and peers in Rust and C."""

import os
import re
import sys
from pathlib import Path

import pytest

import fabricci
from support import LONG, ROOT, Program, pattern

EXAMPLES = ROOT / "python" / "examples"


def built(name: str) -> Path:
    """Something that scripts/test-python has built."""
    path = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug", name)
    assert path.exists(), f"{path} is missing: run the tests with scripts/test-python"
    return path


def test_the_readme_s_client_fills_its_server_s_pool(link: str) -> None:
    server, client = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert '"sm://"' in server
    owner = Program(sys.executable, "-c", server.replace('"sm://"', repr(link)))
    Program(sys.executable, "-c", client, owner.line()).finish()
    assert owner.finish() == "[0. 1. 2. 3.]"


def test_the_page_transfer_example(link: str) -> None:
    assert Program(sys.executable, EXAMPLES / "page_transfer.py", link).finish() == "640 of 640 pages are in place"


@pytest.mark.parametrize("example", ["async_server.py", "event_server.py"])
def test_the_example_servers_answer_rust_and_outlive_a_killed_client(example: str, link: str) -> None:
    uri = Program(sys.executable, EXAMPLES / example, link).line()
    doomed = Program(built("examples/echo_client"), uri)
    print("one", file=doomed.process.stdin, flush=True)
    assert doomed.line() == "one"
    doomed.kill()
    assert Program(built("examples/echo_client"), uri).finish("two\nthree\n") == "two\nthree"


def test_a_rust_server_answers_within_its_own_limit(endpoint: fabricci.Endpoint, link: str) -> None:
    with endpoint.connect(Program(built("examples/echo_server"), link).line()) as connection:
        connection.send(pattern(16384))
        assert connection.recv(LONG) == pattern(16384)
        with pytest.raises(ValueError, match="raise max_send_size at both ends"):
            connection.send(bytes(16385))


def test_a_c_program_reads_and_writes_our_memory_and_lends_its_own(endpoint: fabricci.Endpoint, tmp_path: Path) -> None:
    cci, libraries, transport = ROOT / "cci-compat", built("libcci.so").parent, endpoint.uri.partition(":")[0]
    flags = ["-I", cci / "include", "-L", libraries, f"-Wl,-rpath,{libraries}", "-lcci"]
    Program("cc", cci / "tests" / "c" / "peer.c", "-o", tmp_path / "peer", *flags).finish()
    (tmp_path / "cci.ini").write_text(f"[under test]\ntransport = {transport}\nip = 127.0.0.1\n")
    peer = Program(tmp_path / "peer", transport, endpoint.uri, env={"CCI_CONFIG": str(tmp_path / "cci.ini")})

    request, memory = endpoint.next_request(LONG), bytearray(pattern(4096))
    assert request.payload == b"from C"
    with request.accept() as connection, endpoint.register(memory) as region, endpoint.allocate(4096) as copy:
        connection.send(region.handle)
        connection.read(copy, connection.recv(LONG))
        assert bytes(copy) == memory == pattern(4096)[::-1]
        connection.send(b"read yours")
        peer.finish()

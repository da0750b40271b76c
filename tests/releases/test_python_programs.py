"""The Python examples of each release, and the sample in its README, run on today's package."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

import fabricci
from support import LONG, ROOT, Program, pattern

EXAMPLES = "python/examples"
SERVERS = ["async_server.py", "event_server.py"]
PAGE_TRANSFER = "page_transfer.py"


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


def releases_with_python() -> list[str]:
    lines = Path(__file__).with_name("commits.txt").read_text().splitlines()
    commits = [line for line in lines if not line.startswith("#") and git("ls-tree", line, EXAMPLES)]
    assert commits, f"no release has {EXAMPLES}"
    return commits


pytestmark = pytest.mark.parametrize("commit", releases_with_python(), ids=lambda commit: commit[:7])
on_each_link = pytest.mark.parametrize("link", ["sm://", "tcp://127.0.0.1:0"], ids=["sm", "tcp"])


@pytest.fixture(autouse=True)
def _end_programs() -> Iterator[None]:
    yield
    while Program.running:
        Program.running.pop().kill()


def start_example(commit: str, name: str, link: str, folder: Path) -> Program:
    (folder / name).write_text(git("show", f"{commit}:{EXAMPLES}/{name}"))
    return Program(sys.executable, folder / name, link)


def test_every_released_example_has_a_check(commit: str) -> None:
    assert set(git("ls-tree", "--name-only", f"{commit}:{EXAMPLES}").split()) == {*SERVERS, PAGE_TRANSFER}


@on_each_link
def test_the_readme_s_sample_fills_its_pool(commit: str, link: str) -> None:
    """The sample is one program, or a server that prints its URI and then a client."""
    sample, *clients = re.findall(r"```python\n(.*?)```", git("show", f"{commit}:README.md"), re.S)
    assert '"sm://"' in sample
    owner = Program(sys.executable, "-c", sample.replace('"sm://"', repr(link)))
    for client in clients:
        Program(sys.executable, "-c", client, owner.line()).finish()
    assert owner.finish() == "[0. 1. 2. 3.]"


@on_each_link
def test_the_page_transfer_puts_every_page_in_place(commit: str, link: str, tmp_path: Path) -> None:
    assert start_example(commit, PAGE_TRANSFER, link, tmp_path).finish() == "200 of 200 pages are in place"


@on_each_link
@pytest.mark.parametrize("name", SERVERS)
def test_the_servers_send_each_message_back(commit: str, name: str, link: str, tmp_path: Path) -> None:
    uri = start_example(commit, name, link, tmp_path).line()
    with fabricci.Endpoint(link) as endpoint, endpoint.connect(uri) as connection:
        for message in (b"hello", pattern(16384)):
            connection.send(message)
            assert connection.recv(LONG) == message

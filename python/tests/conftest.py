"""The fixtures. A test that takes any of them runs on shared memory and on TCP."""

from collections.abc import Iterator

import pytest

import fabricci
from support import Pair, Program


@pytest.fixture(params=["sm://", "tcp://127.0.0.1:0"], ids=["sm", "tcp"])
def link(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def endpoint(link: str) -> Iterator[fabricci.Endpoint]:
    with fabricci.Endpoint(link, linger=0.1) as endpoint:
        yield endpoint


@pytest.fixture
def pair(link: str) -> Iterator[Pair]:
    pair = Pair(link)
    with pair.server, pair.client:
        yield pair


@pytest.fixture(autouse=True)
def _end_programs() -> Iterator[None]:
    yield
    while Program.running:
        Program.running.pop().kill()

"""pyzmq's PAIR sockets. Long messages go with copy=False, and short ones as bytes, which are its fastest ways."""

import os
from typing import Any

import zmq
import zmq.asyncio

from .common import hear, payload, reader, seconds_per_await, seconds_per_call, tell, tell_latency

URIS = {"host": f"ipc://@compare-{os.getpid()}", "tcp": "tcp://127.0.0.1:*"}


def data_of(size: int) -> tuple[Any, bool]:
    """What to send, and whether to copy."""
    return (bytes(size), True) if size < zmq.COPY_THRESHOLD else (payload(size), False)


def ping_server(link: str, size: int) -> None:
    (data, copy), read = data_of(size), reader(size)
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.bind(URIS[link])
        tell(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        while read(socket.recv(copy=copy)):
            socket.send(data, 0, copy)


def ping_client(link: str, size: int) -> None:
    (data, copy), read = data_of(size), reader(size)
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.connect(hear())

        def round_trip() -> None:
            socket.send(data, 0, copy)
            assert read(socket.recv(copy=copy)) == size

        tell_latency(seconds_per_call(round_trip))
        socket.send(b"")


async def async_ping_server(link: str, size: int) -> None:
    (data, copy), read = data_of(size), reader(size)
    with zmq.asyncio.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.bind(URIS[link])
        tell(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        while read(await socket.recv(copy=copy)):
            await socket.send(data, 0, copy)


async def async_ping_client(link: str, size: int) -> None:
    (data, copy), read = data_of(size), reader(size)
    with zmq.asyncio.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.connect(hear())

        async def round_trip() -> None:
            await socket.send(data, 0, copy)
            assert read(await socket.recv(copy=copy)) == size

        tell_latency(await seconds_per_await(round_trip))
        await socket.send(b"")

"""fabricci, with its default settings."""

import fabricci
import fabricci.aio

from .common import Pool, hear, payload, reader, seconds_per_await, seconds_per_call, tell, tell_latency

URIS = {"host": "sm://", "tcp": "tcp://127.0.0.1:0"}


def ping_server(link: str, size: int) -> None:
    data, read = payload(size), reader(size)
    with fabricci.Endpoint(URIS[link]) as endpoint:
        tell(endpoint.uri)
        connection = endpoint.accept()
        for message in connection:
            read(message)
            connection.send(data)


def ping_client(link: str, size: int) -> None:
    data, read = payload(size), reader(size)
    with fabricci.Endpoint(URIS[link]) as endpoint:
        connection = endpoint.connect(hear())

        def round_trip() -> None:
            connection.send(data)
            assert read(connection.recv()) == size

        tell_latency(seconds_per_call(round_trip))


async def async_ping_server(link: str, size: int) -> None:
    data, read = payload(size), reader(size)
    async with fabricci.aio.Endpoint(URIS[link]) as endpoint:
        tell(endpoint.uri)
        connection = await endpoint.accept()
        async for message in connection:
            read(message)
            await connection.send(data)


async def async_ping_client(link: str, size: int) -> None:
    data, read = payload(size), reader(size)
    async with fabricci.aio.Endpoint(URIS[link]) as endpoint:
        connection = await endpoint.connect(hear())

        async def round_trip() -> None:
            await connection.send(data)
            assert read(await connection.recv()) == size

        tell_latency(await seconds_per_await(round_trip))


def pages_server(link: str, count: int, page_len: int, layers: int = 1) -> None:
    pool = Pool(count, page_len, 0, layers)
    with fabricci.Endpoint(URIS[link]) as endpoint, endpoint.register(pool.array) as region:
        tell([endpoint.uri, region.handle.hex()])
        endpoint.accept()
        pool.sleep_then_check()


def pages_client(link: str, count: int, page_len: int, layers: int = 1) -> None:
    pool = Pool(count, page_len, 1, layers)
    with fabricci.Endpoint(URIS[link]) as endpoint, endpoint.register(pool.array) as region:
        uri, digits = hear()
        connection, handle = endpoint.connect(uri), bytes.fromhex(digits)
        pool.tell_bandwidth(lambda: connection.write_pages(region, handle, page_len, pool.sources, pool.targets))

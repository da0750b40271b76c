"""fabricci, with each pool's layers in separate arrays that are registered as one region."""

import sys

import numpy as np

import fabricci

from .common import Pool, hear, tell
from .with_fabricci import URIS


def pages_server(link: str, count: int, page_len: int, layers: int) -> None:
    pool = Pool(count, page_len, 0, layers)
    arrays = [layer.copy() for layer in np.split(pool.array, layers)]
    with fabricci.Endpoint(URIS[link]) as endpoint, endpoint.register(arrays) as region:
        tell([endpoint.uri, region.handle.hex()])
        endpoint.accept()
        sys.stdin.read()
    np.concatenate(arrays, out=pool.array)
    pool.check()


def pages_client(link: str, count: int, page_len: int, layers: int) -> None:
    pool = Pool(count, page_len, 1, layers)
    arrays = [layer.copy() for layer in np.split(pool.array, layers)]
    with fabricci.Endpoint(URIS[link]) as endpoint, endpoint.register(arrays) as region:
        uri, digits = hear()
        connection, handle = endpoint.connect(uri), bytes.fromhex(digits)
        pool.tell_bandwidth(lambda: connection.write_pages(region, handle, page_len, pool.sources, pool.targets))

"""A prefill worker fills pages in every layer of a decode worker's cache, through windows: `page_transfer.py [URI]`."""

import multiprocessing
import sys

import numpy as np
from numpy.typing import NDArray

import fabricci

LAYERS, PAGES, PAGE_LEN = 32, 64, 32 * 1024
REQUESTS, PAGES_PER_REQUEST = 5, 4


def new_cache(values: NDArray[np.int64]) -> list[NDArray[np.float32]]:
    """A separate array for each layer, as a model has. Each page is full of one of the values."""
    return [layer.repeat(PAGE_LEN // 4, axis=1) for layer in values.astype(np.float32).reshape(LAYERS, PAGES, 1)]


def in_every_layer(pages: NDArray[np.int64]) -> NDArray[np.int64]:
    """The numbers that these pages of every layer have in the region, where the layers lie end to end."""
    return np.add.outer(np.arange(LAYERS) * PAGES, pages).ravel()


def prefill(uri: str) -> None:
    """Has a cache in which page n of the region is full of n, and writes the pages that it is asked for."""
    cache = new_cache(np.arange(LAYERS * PAGES))
    with fabricci.Endpoint(facing=uri) as endpoint, endpoint.register(cache, readable=False, writable=False) as region:
        connection = endpoint.connect(uri)
        for request in connection:
            handle, ours = request[:32], in_every_layer(np.frombuffer(request, dtype=np.int64, offset=32))
            connection.write_pages(region, handle, PAGE_LEN, ours, np.arange(len(ours)), message=b"done")


def main(uri: str = "sm://") -> None:
    cache = new_cache(np.full(LAYERS * PAGES, -1))
    wanted, free = np.random.default_rng().choice(PAGES, (2, REQUESTS, PAGES_PER_REQUEST), replace=False)
    # The region itself is closed to peers. Each window opens only the pages of one request.
    with fabricci.Endpoint(uri) as endpoint, endpoint.register(cache, readable=False, writable=False) as region:
        worker = multiprocessing.get_context("spawn").Process(target=prefill, args=(endpoint.uri,))
        worker.start()
        with endpoint.accept(timeout=30) as connection:
            for theirs, ours in zip(wanted, free, strict=True):
                with region.window_of_pages(connection, PAGE_LEN, in_every_layer(ours), readable=False) as window:
                    connection.send([window.handle, theirs])
                    # This comes only once every page is in place. After a timeout, leaving the block stops the writes.
                    connection.recv(timeout=30)
        worker.join()
    pages = np.concatenate(cache)[in_every_layer(free.ravel())]
    right = (pages == in_every_layer(wanted.ravel())[:, None]).all(axis=1)
    print(f"{right.sum()} of {len(right)} pages are in place")


if __name__ == "__main__":
    main(*sys.argv[1:])

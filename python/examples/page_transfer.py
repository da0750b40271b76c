"""One process fills scattered pages of another's NumPy pool, as a prefill worker would: `page_transfer.py [URI]`."""

import multiprocessing
import sys

import numpy as np

import fabricci

PAGES, PAGE_LEN, WANTED = 1024, 32 * 1024, 200


def produce(uri: str) -> None:
    """Has a pool in which page n is full of n, and writes its first pages wherever it is asked to."""
    pool = np.repeat(np.arange(PAGES, dtype=np.float32), PAGE_LEN // 4)
    with fabricci.Endpoint(facing=uri) as endpoint, endpoint.register(pool, readable=False, writable=False) as region:
        connection = endpoint.connect(uri)
        handle = connection.recv()
        for request in connection:
            theirs = np.frombuffer(request, dtype=np.uint32)
            connection.write_pages(region, handle, PAGE_LEN, np.arange(len(theirs)), theirs, message=b"done")


def main(uri: str = "sm://") -> None:
    pool = np.zeros((PAGES, PAGE_LEN // 4), dtype=np.float32)
    free = np.random.default_rng().permutation(PAGES)[:WANTED].astype(np.uint32)
    with fabricci.Endpoint(uri) as endpoint, endpoint.register(pool) as region:
        producer = multiprocessing.get_context("spawn").Process(target=produce, args=(endpoint.uri,))
        producer.start()
        with endpoint.accept(timeout=30) as connection:
            connection.send(region.handle)
            connection.send(free)
            # This comes only once every page is in place.
            connection.recv(timeout=30)
        producer.join()
    right = (pool[free] == np.arange(WANTED)[:, None]).all(axis=1).sum()
    print(f"{right} of {WANTED} pages are in place")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Sends every message back, with a task for each client: `async_server.py [URI]`."""

import asyncio
import sys

import fabricci
import fabricci.aio


async def serve(connection: fabricci.aio.Connection) -> None:
    with connection:
        try:
            async for message in connection:
                await connection.send(message)
        except fabricci.Disconnected as error:
            print(error, file=sys.stderr)


async def main(uri: str = "tcp://127.0.0.1:5555") -> None:
    tasks = set()
    async with fabricci.aio.Endpoint(uri) as endpoint:
        print(endpoint.uri, flush=True)
        while True:
            task = asyncio.create_task(serve(await endpoint.accept()))
            # The loop itself keeps only weak references to tasks.
            tasks.add(task)
            task.add_done_callback(tasks.discard)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

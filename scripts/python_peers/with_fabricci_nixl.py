"""fabricci-nixl, through NIXL's API."""

from functools import partial

from .nixl_api import client, server

pages_server = partial(server, "nixl", "WRITE")
pages_client = partial(client, "nixl", "WRITE")
read_pages_server = partial(server, "nixl", "READ")
read_pages_client = partial(client, "nixl", "READ")

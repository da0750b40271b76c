"""NIXL on UCX."""

from functools import partial

from .nixl_api import client, server

pages_server = partial(server, "nixl_cu12", "WRITE")
pages_client = partial(client, "nixl_cu12", "WRITE")
read_pages_server = partial(server, "nixl_cu12", "READ")
read_pages_client = partial(client, "nixl_cu12", "READ")

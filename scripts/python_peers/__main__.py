"""python -m python_peers LIBRARY WORKLOAD ROLE LINK NUMBER..."""

import asyncio
import importlib
import inspect
import os
import sys

library, workload, role, link, *numbers = sys.argv[1:]
program = getattr(importlib.import_module(f"python_peers.with_{library}"), f"{workload}_{role}")
if inspect.iscoroutine(started := program(link, *map(int, numbers))):
    asyncio.run(started)
# NIXL crashes as the interpreter exits.
os._exit(0)

"""This machine's devices, the libfabric behind them, and what a URI will need."""

import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

from . import _native
from ._values import Device

# Only the wheel of scripts/wheel has it.
BUNDLED = Path(__file__).absolute().with_name("_libfabric") / "libfabric-fabricci.so.1"
if BUNDLED.exists():
    _native.set_fallback_libfabric(bytes(BUNDLED))


def devices() -> list[Device]:
    """The devices that an endpoint can be opened on. The first that is up is the default."""
    return [Device(name=name, transport=kind, uri=uri, is_up=is_up) for name, kind, uri, is_up in _native.devices()]


def has_host_name(uri: str) -> bool:
    """Whether using the URI may mean looking a name up."""
    if uri.startswith(("sm:", "ipc:")):
        return False
    try:
        ipaddress.ip_address(urlsplit(uri).hostname or "")
    except ValueError:
        return True
    return False

"""This machine's devices, the libfabric behind them, and what a URI will need."""

import ctypes
import functools
import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

from . import _native
from ._values import Device
from .errors import Unavailable

# Only the wheel of scripts/wheel has it.
BUNDLED = Path(__file__).with_name("_libfabric") / "libfabric.so.1"


@functools.cache
def find_libfabric() -> None:
    """Loads the wheel's libfabric if the host has none. The library then finds that one by its name."""
    if BUNDLED.exists() and not _native.has_libfabric():
        try:
            ctypes.CDLL(str(BUNDLED))
        except OSError as error:
            raise Unavailable(f"this host has no libfabric, and the wheel's does not load: {error}") from error


def devices() -> list[Device]:
    """The devices that an endpoint can be opened on. The first that is up is the default."""
    find_libfabric()
    return [Device(name=name, transport=kind, uri=uri, is_up=is_up) for name, kind, uri, is_up in _native.devices()]


def may_need_libfabric(uri: object) -> bool:
    return not (isinstance(uri, str) and uri.strip().lower().startswith(("sm:", "ipc:", "tcp:")))


def has_host_name(uri: str) -> bool:
    """Whether using the URI may mean looking a name up."""
    if uri.startswith(("sm:", "ipc:")):
        return False
    try:
        ipaddress.ip_address(urlsplit(uri).hostname or "")
    except ValueError:
        return True
    return False

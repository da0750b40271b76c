"""The names that programs take from NIXL's native module."""

from typing import TYPE_CHECKING

from ._descriptors import nixl_mem_t, nixlRegDList, nixlXferDList
from ._errors import (
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlUnknownError,
)
from ._handles import nixlXferTelemetry

DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t

__all__ = [
    "BLK_SEG",
    "DRAM_SEG",
    "FILE_SEG",
    "OBJ_SEG",
    "VRAM_SEG",
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_mem_t",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"nixl._bindings.{name} is not supported by fabricci-nixl")

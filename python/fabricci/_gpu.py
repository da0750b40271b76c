"""Finding the memory of arrays that are on a GPU, by DLPack or the CUDA array interface."""

import contextlib
import dataclasses
import math
import operator
import re
import sys
from typing import Any

from ._dlpack import check_is_resolved, export, is_instance, is_known_mutable
from .errors import InvalidArgument

# DLPack's numbers for CUDA's device memory and its managed memory.
CUDA_DEVICE, CUDA_MANAGED = 2, 13
LEGACY_DEFAULT_STREAM, PER_THREAD_STREAM = 1, 2


@dataclasses.dataclass(frozen=True)
class GpuArray:
    """`capsule` says where the memory is, or else `address` and `length` do. Work on `stream` may still be writing it.

    A capsule that says whether it is writable overrules `is_writable`.
    """

    owner: object
    stream: int | None
    is_writable: bool
    capsule: object = None
    address: int = 0
    length: int = 0


def find_gpu_array(array: Any) -> GpuArray | None:
    """Gives None for anything that is not on a CUDA GPU."""
    if isinstance(array, GpuArray):
        return array
    try:
        if _is_buffer(array):
            # CuPy can keep arrays in managed memory, or in the host's own, which the driver would refuse.
            if is_instance(array, "cupy", "ndarray"):
                if array.__dlpack_device__()[0] == CUDA_MANAGED:
                    return _by_dlpack(array)
                with array.device:
                    sys.modules["cupy"].cuda.get_current_stream().synchronize()
            return None
        if hasattr(array, "__dlpack_device__"):
            return _by_dlpack(array) if array.__dlpack_device__()[0] in (CUDA_DEVICE, CUDA_MANAGED) else None
        interface = getattr(array, "__cuda_array_interface__", None)
        return None if interface is None else _by_interface(array, interface)
    except InvalidArgument:
        raise
    except Exception as error:
        raise InvalidArgument(f"the array does not lend its memory: {error!r}") from error


def _is_buffer(array: Any) -> bool:
    with contextlib.suppress(Exception), memoryview(array):
        return True
    return False


def _by_dlpack(array: Any) -> GpuArray:
    """The producer has the stream that we name wait for the work on its own current one."""
    check_is_resolved(array)
    with _on_gpu_of(array):
        capsule = export(array, may_copy=False, stream=LEGACY_DEFAULT_STREAM)
    # PyTorch's `set_` drops a storage that DLPack has lent.
    storage = array.untyped_storage() if hasattr(array, "untyped_storage") else None
    return GpuArray(storage, LEGACY_DEFAULT_STREAM, is_known_mutable(array), capsule)


def _on_gpu_of(array: Any) -> contextlib.AbstractContextManager[object]:
    """PyTorch and CuPy take the streams of their current GPU, which need not be the array's."""
    manager: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if is_instance(array, "torch", "Tensor"):
        manager = sys.modules["torch"].cuda.device(array.device)
    elif is_instance(array, "cupy", "ndarray"):
        manager = array.device
    return manager


def _by_interface(array: Any, interface: Any) -> GpuArray:
    if interface.get("mask") is not None:
        raise InvalidArgument("the array has a mask, which RMA would ignore")
    item = re.fullmatch(r"[<>|=][biufcmMSV](\d+)(\[\w+\])?", interface["typestr"])
    if not item:
        raise InvalidArgument(f"the array's items are of type {interface['typestr']!r}, not plain bytes")
    item_size, shape = int(item[1]), [operator.index(extent) for extent in interface["shape"]]
    if interface.get("strides") is not None and 0 not in shape:
        spanned = item_size
        for stride, extent in sorted(zip(interface["strides"], shape, strict=True)):
            if extent != 1 and stride != spanned:
                advice = "register the array that it is a view of, and use ranges or pages"
                raise InvalidArgument(f"the array is strided, not dense: {advice}")
            spanned *= extent
    (address, is_read_only), stream = interface["data"], interface.get("stream")
    if stream == 0:
        raise InvalidArgument("the array names the stream 0, which the CUDA array interface forbids")
    length = item_size * math.prod(shape)
    if not all(0 <= operator.index(number) < 1 << 64 for number in (address, length, stream or 0, *shape)):
        raise InvalidArgument("the array's address, shape or stream is out of range")
    return GpuArray(array, stream, not is_read_only, None, address, length)

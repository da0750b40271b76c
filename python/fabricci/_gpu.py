"""Finding the memory of arrays that are on a GPU, by DLPack or the CUDA array interface."""

import contextlib
import math
import operator
import re
import sys
from typing import Any, NamedTuple

from .errors import InvalidArgument

# DLPack's numbers for CUDA's device memory and its managed memory.
CUDA_DEVICES = (2, 13)
LEGACY_DEFAULT_STREAM = 1


class GpuArray(NamedTuple):
    """`capsule` says where the memory is, or else the last three do. Work on `stream` may still be writing it."""

    owner: object
    stream: int | None
    capsule: object = None
    address: int = 0
    length: int = 0
    is_writable: bool = False


def find_gpu_array(array: Any) -> GpuArray | None:
    """Gives None for anything that is not on a CUDA GPU, or that the processor can use as a buffer."""
    with contextlib.suppress(Exception), memoryview(array):
        return None
    try:
        if hasattr(array, "__dlpack_device__"):
            return _by_dlpack(array) if array.__dlpack_device__()[0] in CUDA_DEVICES else None
        interface = getattr(array, "__cuda_array_interface__", None)
        return None if interface is None else _by_interface(array, interface)
    except InvalidArgument:
        raise
    except Exception as error:
        raise InvalidArgument(f"the array does not lend its memory: {error!r}") from error


def check_is_resolved(tensor: Any) -> None:
    """PyTorch negates and conjugates lazily, by a flag that DLPack leaves behind."""
    for flag, remedy in (("is_neg", "resolve_neg"), ("is_conj", "resolve_conj")):
        if hasattr(tensor, flag) and getattr(tensor, flag)():
            raise InvalidArgument(f"the tensor's memory does not hold its values: use tensor.{remedy}()")


def _by_dlpack(array: Any) -> GpuArray:
    """The producer has the stream that we name wait for the work on its own current one."""
    check_is_resolved(array)
    with _on_gpu_of(array):
        try:
            capsule = array.__dlpack__(stream=LEGACY_DEFAULT_STREAM, max_version=(1, 0))
        except TypeError:
            capsule = array.__dlpack__(stream=LEGACY_DEFAULT_STREAM)
    # PyTorch's `set_` drops a storage that DLPack has lent.
    storage = array.untyped_storage() if hasattr(array, "untyped_storage") else None
    return GpuArray(storage, LEGACY_DEFAULT_STREAM, capsule)


def _on_gpu_of(array: Any) -> contextlib.AbstractContextManager[object]:
    """PyTorch and CuPy take the streams of their current GPU, which need not be the array's."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    manager: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if torch and isinstance(array, torch.Tensor):
        manager = torch.cuda.device(array.device)
    elif cupy and isinstance(array, cupy.ndarray):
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
        for axis, (extent, stride) in enumerate(zip(shape, interface["strides"], strict=True)):
            if extent != 1 and stride != item_size * math.prod(shape[axis + 1 :]):
                raise InvalidArgument("the array is strided, not contiguous: use cupy.ascontiguousarray")
    (address, is_read_only), stream = interface["data"], interface.get("stream")
    if stream == 0:
        raise InvalidArgument("the array names the stream 0, which the CUDA array interface forbids")
    length = item_size * math.prod(shape)
    if not all(0 <= operator.index(number) < 1 << 64 for number in (address, length, stream or 0, *shape)):
        raise InvalidArgument("the array's address, shape or stream is out of range")
    return GpuArray(array, stream, None, address, length, not is_read_only)

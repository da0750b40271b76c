"""What the native module needs done to the program's own objects, which takes Python code."""

import contextlib
import itertools
import sys
import weakref
from typing import Any

from ._dlpack import check_is_resolved, export, is_instance, is_known_mutable
from ._gpu import find_gpu_array as find_gpu_array
from .errors import InvalidArgument


def hold_owner(buffer: Any) -> object:
    """Gives something that keeps the memory behind a NumPy array in place, which a view of the array does not.

    NumPy resizes a viewed array if told `refcheck=False`, but never one that has a weak reference. And an array
    made with `buffer=` holds no view of that, so nothing stops its mmap from being closed.
    """
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    while True:
        if isinstance(buffer, memoryview):
            buffer = buffer.obj
        elif not isinstance(buffer, array):
            with contextlib.suppress(TypeError, ValueError, BufferError):
                return memoryview(buffer)
            return None
        elif buffer.base is None:
            return weakref.ref(buffer)
        else:
            buffer = buffer.base


def borrow_tensor(tensor: Any, may_copy: bool, copied_len: int) -> tuple[object, object, bool]:
    """Gives a DLPack capsule, something that keeps its memory alive, and whether its kind is known to be mutable."""
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"expected bytes, an array or another buffer, not {type(tensor).__name__}")
    check_is_resolved(tensor)
    try:
        # First, or another thread could move the memory once the capsule has its address.
        storage = _hold_storage(tensor, copied_len)
        return export(tensor, may_copy=may_copy), storage, is_known_mutable(tensor)
    except Exception as error:
        raise InvalidArgument(f"the tensor does not lend its memory: {error}") from error


def _hold_storage(tensor: Any, copied_len: int) -> object:
    """PyTorch's `set_` drops a storage that DLPack has lent, and `resize_` moves one that NumPy has never viewed."""
    if not is_instance(tensor, "torch", "Tensor") or tensor.device.type != "cpu":
        return None
    storage = tensor.untyped_storage()
    # This cannot be undone. But another thread or task could free the memory under any call that waits, not only
    # under a region. Without NumPy it cannot be done at all. A tensor that is copied at once needs none of it.
    if tensor.numel() * tensor.element_size() > copied_len and storage.resizable():
        with contextlib.suppress(RuntimeError):
            sys.modules["torch"].ByteTensor().set_(storage).numpy()
    return storage


def first_items(items: Any, count: int) -> list[object]:
    # Tensors and strided arrays give their items far faster this way than by iteration.
    return list(itertools.islice(items.tolist() if hasattr(items, "tolist") else items, count))

"""Arrays that lend a GPU's memory as PyTorch's and CuPy's do, on whichever CUDA driver the process has loaded.

Their bytes are written by work that is queued on a stream of their own, and that nobody waits for.
"""

import ctypes
import functools
import math
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, ClassVar

NON_BLOCKING = 1


@functools.cache
def driver() -> ctypes.CDLL:
    """Makes the first GPU's context current in this thread."""
    library, device, context = ctypes.CDLL("libcuda.so.1"), c_int32(), c_void_p()
    assert library.cuInit(0) == library.cuDeviceGet(byref(device), 0) == 0
    assert library.cuDevicePrimaryCtxRetain(byref(context), device) == library.cuCtxPushCurrent_v2(context) == 0
    return library


def call(name: str, *arguments: object) -> None:
    assert getattr(driver(), name)(*arguments) == 0, name


class Memory:
    """Two-byte items, all of whose bytes will be `value`."""

    def __init__(self, shape: tuple[int, ...], value: int) -> None:
        self.shape, self.length = shape, 2 * math.prod(shape)
        self.address, self.stream = c_uint64(), c_void_p()
        call("cuStreamCreate", byref(self.stream), NON_BLOCKING)
        if self.length:
            call("cuMemAlloc_v2", byref(self.address), c_size_t(self.length))
            call("cuMemsetD8Async", self.address, value, c_size_t(self.length), self.stream)

    def seen(self) -> bytes:
        """What a kernel that was launched now would see."""
        found = ctypes.create_string_buffer(self.length)
        call("cuMemcpy", found, self.address, c_size_t(self.length))
        return found.raw


class InterfaceArray(Memory):
    def __init__(self, shape: tuple[int, ...], value: int, **changes: object) -> None:
        super().__init__(shape, value)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": "<f2",
            "strides": None,
            "data": (self.address.value, False),
            "stream": self.stream.value,
        } | changes


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("dimensions", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, c_void_p)),
    )


class DlpackArray(Memory):
    """A producer from before DLPack 1.0. Like CuPy's arrays it also claims to be a buffer, and then refuses."""

    lent: ClassVar[dict[int, object]] = {}
    device: tuple[int, int] = (2, 0)
    strides: tuple[int, ...] = ()

    def __buffer__(self, flags: int) -> memoryview:
        raise TypeError("a GPU's memory is no buffer")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, stream: int | None = None) -> Any:
        if stream not in (None, -1) and self.length:
            # This stands for an event that the consumer's stream waits for: the bytes are there only after that.
            call("cuStreamSynchronize", self.stream)
            for value, on in ((0xEE, self.stream), (self.seen()[0], c_void_p(stream))):
                call("cuMemsetD8Async", self.address, value, c_size_t(self.length), on)
                call("cuStreamSynchronize", self.stream)
        shape, strides = ((c_int64 * len(numbers))(*numbers) for numbers in (self.shape, self.strides))
        tensor = ManagedTensor(
            self.address, self.device, len(shape), 2, 16, 1, shape, strides or None, 0, None, _delete
        )
        self.lent[ctypes.addressof(tensor)] = (self, tensor)
        make = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
            ("PyCapsule_New", ctypes.pythonapi)
        )
        return make(ctypes.addressof(tensor), b"dltensor", None)


_delete = ctypes.CFUNCTYPE(None, c_void_p)(DlpackArray.lent.__delitem__)


class RawBuffer(ctypes.Structure):
    _fields_ = (
        ("start", c_void_p),
        ("exporter", c_void_p),
        ("length", ctypes.c_ssize_t),
        ("item_size", ctypes.c_ssize_t),
        ("is_read_only", c_int32),
        ("dimensions", c_int32),
        ("format", ctypes.c_char_p),
        ("shape", POINTER(ctypes.c_ssize_t)),
        ("rest", c_void_p * 3),
    )


def buffer_that_counts_items(items: "ctypes.Array[c_int32]") -> Any:
    """Like CuPy's, its length is the number of its items, and not of its bytes."""
    raw = RawBuffer(ctypes.addressof(items), None, len(items), 4, 0, 2, b"i", (ctypes.c_ssize_t * 2)(1, len(items)))
    return ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p)(("PyMemoryView_FromBuffer", ctypes.pythonapi))(byref(raw))

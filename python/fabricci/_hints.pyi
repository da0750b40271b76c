"""Types that exist only for type checkers."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypedDict

from typing_extensions import Buffer

class _Array(Protocol):
    """NumPy's hints give its arrays the buffer protocol only from Python 3.12 on."""

    @property
    def __array_interface__(self) -> Any: ...

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...

class GpuArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

Data: TypeAlias = Buffer | _Array | _Tensor
# Only a list or a tuple will do. `Sequence` lets a `list[bytes]` pass, as `list` would not.
Parts: TypeAlias = Data | Sequence[Data]
Buffers: TypeAlias = Data | GpuArray | Sequence[Data | GpuArray]
Pages: TypeAlias = Iterable[SupportsIndex] | _Array | _Tensor
Ranges: TypeAlias = Iterable[Sequence[SupportsIndex]] | _Array | _Tensor

class RmaOptions(TypedDict, total=False):
    local_offset: int
    remote_offset: int
    message: Data | None
    fence: bool

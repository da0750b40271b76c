"""Asking a tensor for a DLPack capsule, and what the common frameworks need around that."""

import contextlib
import sys
from typing import Any

from .errors import InvalidArgument


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: no value can be of a class whose module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_known_mutable(tensor: object) -> bool:
    """Before DLPack 1.0 a capsule does not say whether it may be written, and JAX's may not."""
    return is_instance(tensor, "torch", "Tensor") or is_instance(tensor, "cupy", "ndarray")


def check_is_resolved(tensor: Any) -> None:
    """PyTorch negates and conjugates lazily, by a flag that DLPack leaves behind."""
    for flag, remedy in (("is_neg", "resolve_neg"), ("is_conj", "resolve_conj")):
        if hasattr(tensor, flag) and getattr(tensor, flag)():
            raise InvalidArgument(
                f"the tensor's memory does not hold its values: tensor.{remedy}() makes one that does"
            )


def export(tensor: Any, *, may_copy: bool, **options: object) -> object:
    if is_instance(tensor, "torch", "Tensor"):
        # PyTorch lends no tensor that requires a gradient, and before 2.10 no 8-bit floats. Views will do.
        tensor = tensor.detach()
        if tensor.element_size() == 1 and tensor.is_floating_point():
            tensor = tensor.view(sys.modules["torch"].uint8)
    # A producer from before DLPack 1.0 knows neither of these arguments.
    with contextlib.suppress(TypeError):
        return tensor.__dlpack__(max_version=(1, 0), copy=None if may_copy else False, **options)
    # Some know only the first.
    with contextlib.suppress(TypeError):
        return tensor.__dlpack__(max_version=(1, 0), **options)
    return tensor.__dlpack__(**options)

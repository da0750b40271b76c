"""Real PyTorch tensors on the CPU. `scripts/test-matrix torch` installs PyTorch and names this file to pytest."""

import contextlib
import importlib
from typing import Any

import pytest

import fabricci
from support import LONG, MIB, Pair, pattern, python

torch = importlib.import_module("torch")


def stored(tensor: Any) -> bytes:
    return bytes(torch.ByteTensor().set_(tensor.untyped_storage()).tolist())


def fill_by_rma(pair: Pair, tensor: Any) -> None:
    expected = pattern(tensor.nbytes, 1)
    with pair.server.register(tensor) as theirs, pair.client.register(expected) as ours:
        assert len(theirs) == len(expected)
        pair.to_server.write(ours, theirs.handle)
    assert stored(tensor) == expected


def test_a_permuted_cache_is_written_in_place(pair: Pair) -> None:
    cache = torch.zeros(2, 3, 1, 4, 5, dtype=torch.bfloat16).permute(1, 0, 4, 2, 3)
    fill_by_rma(pair, cache)
    with pytest.raises(fabricci.InvalidArgument, match="permuted"):
        pair.to_server.send(cache)


def test_a_tensor_with_gaps_or_overlaps_is_refused_and_no_copy_is_advised(pair: Pair) -> None:
    for tensor in (torch.zeros(4, 4)[:, :2], torch.zeros(4).expand(4, 4)):
        for use in (pair.client.register, pair.to_server.recv_into):
            with pytest.raises(fabricci.InvalidArgument, match="strided") as refusal:
                use(tensor)
            assert "contiguous()" not in str(refusal.value)


def test_weights_are_registered_and_sent(pair: Pair) -> None:
    weight = torch.nn.Linear(8, 4).weight
    fill_by_rma(pair, weight)
    pair.to_server.send(weight)
    assert pair.to_client.recv(LONG) == stored(weight)
    assert weight.requires_grad


class OldTensor(torch.Tensor):  # type: ignore[name-defined, misc]
    """It lends as PyTorch 2.8 does: with no version, and no 8-bit floats."""

    def __dlpack__(self, stream: int | None = None) -> Any:
        if self.dtype == torch.float8_e4m3fn:
            raise RuntimeError("float8 types are not supported by dlpack")
        return torch.utils.dlpack.to_dlpack(self)


@pytest.mark.parametrize("kind", [torch.Tensor, OldTensor])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "complex64", "int64"])
def test_each_type_of_item_is_written(pair: Pair, kind: type, dtype: str) -> None:
    fill_by_rma(pair, torch.zeros(3, 8, dtype=getattr(torch, dtype)).T.as_subclass(kind))


def test_no_tensor_can_be_resized_while_we_may_use_its_memory(pair: Pair) -> None:
    source, target, registered = torch.arange(MIB), torch.zeros(MIB, dtype=torch.int64), torch.zeros(10)
    transfer = pair.to_server.start_send(source)
    assert pair.to_client.recv_into(target, LONG) == source.nbytes
    transfer.wait(LONG)
    assert torch.equal(source, target)
    with pair.client.register(registered):
        for tensor in (source, target, registered):
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.resize_(4 * MIB)


class ResizedWhenLent(torch.Tensor):  # type: ignore[name-defined, misc]
    """As by another thread, just after the capsule is made."""

    def __dlpack__(self, **_: object) -> Any:
        capsule = torch.utils.dlpack.to_dlpack(self)
        with contextlib.suppress(RuntimeError):
            self.untyped_storage().resize_(64 * MIB)
        return capsule


def test_a_tensor_is_held_in_place_before_it_is_lent(pair: Pair) -> None:
    tensor = torch.zeros(100).as_subclass(ResizedWhenLent)
    address = tensor.data_ptr()
    with pair.client.register(tensor):
        assert tensor.data_ptr() == address


def test_a_tensor_that_is_copied_at_once_stays_resizable(pair: Pair) -> None:
    tensor = torch.arange(100)
    for message in (tensor, [b"header", tensor]):
        pair.to_server.send(message)
        assert bytes(pair.to_client.recv(LONG)).endswith(stored(tensor))
    assert tensor.resize_(MIB).numel() == MIB


def test_a_lazily_conjugated_tensor_is_refused(pair: Pair) -> None:
    with pytest.raises(fabricci.InvalidArgument, match="resolve_conj"):
        pair.to_server.send(torch.ones(2, dtype=torch.complex64).conj())


def use_without_numpy() -> None:
    import importlib
    import sys
    import warnings

    from support import Pair

    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    sys.modules["numpy"] = None  # type: ignore[assignment]
    torch, pair = importlib.import_module("torch"), Pair("sm://")
    source, target = torch.arange(5), torch.zeros(5, dtype=torch.int64)
    with pair.client.register(source) as ours, pair.server.register(target) as theirs:
        pair.to_server.write(ours, theirs.handle, message=source)
        assert len(pair.to_client.recv(LONG)) == 40
    assert torch.equal(source, target)


def test_tensors_need_no_numpy() -> None:
    python(use_without_numpy).finish()

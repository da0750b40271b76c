"""Real PyTorch, CuPy and JAX arrays on a real GPU. `scripts/test-gpu` names this file to pytest.

Each test has its own process, since the frameworks read their variables once.
"""
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs
# mypy: disable-error-code=import-not-found

import importlib.util
import sys

import pytest

import fabricci
from support import LONG, MIB, ROOT, Program, pattern, source_of

ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]


def start(framework, function, *arguments, wrapper=(), **variables):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    return Program(*wrapper, sys.executable, "-X", "faulthandler", "-c", source_of(function, *arguments), env=variables)


def write_after_kernels(link, name):
    import importlib

    from support import Pair

    module, pair = importlib.import_module(name), Pair(link)
    where = {"device": "cuda"} if name == "torch" else {}
    stream = module.cuda.Stream() if name == "torch" else module.cuda.Stream(non_blocking=True)
    with module.cuda.stream(stream) if name == "torch" else stream:
        source, target = (module.zeros((64, MIB), dtype=module.int32, **where) for _ in range(2))
        for _ in range(200):
            source += 1
        ours, theirs = pair.client.register(source), pair.server.register(target)
        pair.to_server.write_pages(ours, theirs.handle, 4 * MIB, range(32), range(0, 64, 2))
        assert bool((target[::2] == 200).all())
        assert not bool(target[1::2].any())


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_pytorch_s_tensors_are_registered_after_their_kernels(link, allocator):
    start("torch", write_after_kernels, link, "torch", PYTORCH_CUDA_ALLOC_CONF=allocator).finish()


def test_cupy_s_arrays_are_registered_after_their_kernels(link):
    start("cupy", write_after_kernels, link, "cupy").finish()


def fill_tensors():
    import pytest
    import torch

    from support import Pair

    pair = Pair("sm://")
    cache = torch.zeros(2, 30, 1, 40, 50, dtype=torch.bfloat16, device="cuda").permute(1, 0, 4, 2, 3)
    weight = torch.nn.Linear(800, 400, device="cuda").weight
    eighths = torch.zeros(300, 800, dtype=torch.float8_e4m3fn, device="cuda").T
    pinned = torch.zeros(1000, pin_memory=True)
    for tensor in (cache, weight, eighths, pinned):
        expected = pattern(tensor.nbytes, 1)
        with pair.server.register(tensor) as theirs, pair.client.register(expected) as ours:
            pair.to_server.write(ours, theirs.handle)
        assert bytes(tensor.untyped_storage().cpu().tolist()) == expected
    with pytest.raises(fabricci.InvalidArgument, match="strided"):
        pair.client.register(weight[:, :2])
    with pytest.raises(fabricci.InvalidArgument, match="GPU"):
        pair.to_server.send(weight[0])


def test_permuted_caches_weights_and_8_bit_floats_are_written_in_place():
    start("torch", fill_tensors).finish()


def register_around_a_hole():
    import types

    import pytest
    import torch

    from support import Pair

    pair = Pair("sm://")
    first, middle, last = (torch.ones(100 * MIB, dtype=torch.uint8, device="cuda") for _ in range(3))
    length = last.data_ptr() + last.nbytes - first.data_ptr()
    assert length == 300 * MIB
    interface = {"version": 3, "shape": (length,), "typestr": "|u1", "data": (first.data_ptr(), False)}
    whole = types.SimpleNamespace(__cuda_array_interface__=interface)
    pair.client.register(whole).close()
    del middle
    torch.cuda.empty_cache()
    with pytest.raises(fabricci.InvalidArgument, match="nothing is mapped"):
        pair.client.register(whole)


def test_a_hole_in_expandable_segments_is_refused():
    start("torch", register_around_a_hole, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True").finish()


def register_during_a_capture():
    import torch

    from support import Pair, in_thread

    pair, graph = Pair("sm://"), torch.cuda.CUDAGraph()
    counter, source, target = (torch.full((MIB,), value, device="cuda") for value in (0, 7, 0))
    torch.cuda.synchronize()

    def move():
        with pair.client.register(source) as ours, pair.server.register(target) as theirs:
            pair.to_server.write(ours, theirs.handle)
        pair.client.close()

    with torch.cuda.graph(graph):
        counter += 1
        in_thread(move).result(LONG)
        counter += 1
    graph.replay()
    assert (counter.unique().tolist(), target.unique().tolist()) == ([2], [7])


def test_a_graph_that_another_thread_captures_is_not_spoilt():
    start("torch", register_during_a_capture).finish()


def move_beside_a_long_kernel():
    import asyncio

    import torch

    from fabricci import aio
    from support import Pair

    pair, busy = Pair("sm://"), torch.cuda.Stream()
    source, target = (torch.full((MIB,), value, device="cuda") for value in (7, 0))
    ours, theirs = pair.client.register(source), pair.server.register(target)

    async def main():
        async with aio.Endpoint("sm://") as endpoint:
            with torch.cuda.stream(busy):
                torch.cuda._sleep(5 * 10**9)
                registering = asyncio.create_task(endpoint.register_async(source))
                await asyncio.sleep(0.1)
            pair.to_server.write(ours, theirs.handle)
            assert (busy.query(), registering.done()) == (False, False)
            await registering
            assert busy.query()

    asyncio.run(main())
    assert torch.equal(source, target)


def test_neither_rma_nor_the_event_loop_waits_for_a_kernel():
    start("torch", move_beside_a_long_kernel).finish()


def use_managed_memory():
    import cupy

    from support import Pair

    cupy.cuda.set_allocator(cupy.cuda.malloc_managed)
    pair, source, target = Pair("sm://"), cupy.arange(MIB), cupy.zeros(MIB, cupy.int64)
    with pair.client.register(source) as ours, pair.server.register(target) as theirs:
        assert len(ours) == source.nbytes
        pair.to_server.write(ours, theirs.handle)
    assert cupy.array_equal(source, target)


@pytest.mark.parametrize("is_buffer", ["0", "1"])
def test_cupy_s_managed_memory_is_whole(is_buffer):
    start("cupy", use_managed_memory, CUPY_ENABLE_UMP=is_buffer).finish()


def use_jax():
    import jax.numpy
    import numpy
    import pytest

    from support import Pair

    pair, array, found = Pair("sm://"), jax.numpy.arange(MIB) * 3, numpy.zeros(MIB, numpy.int32)
    assert array.device.platform == "gpu"
    with pair.server.register(array) as theirs, pair.client.register(found) as ours:
        pair.to_server.read(ours, theirs.handle)
        with pytest.raises(fabricci.Error):
            pair.to_server.write(ours, theirs.handle)
    assert (found == numpy.arange(MIB) * 3).all()


def test_jax_s_arrays_are_read_and_not_written():
    start("jax", use_jax, XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_CPP_MIN_LOG_LEVEL="3").finish()


def write_and_exit(uri, length):
    import torch

    endpoint = fabricci.Endpoint(facing=uri)
    connection = endpoint.connect(uri)
    source = torch.frombuffer(bytearray(pattern(length)), dtype=torch.uint8).cuda()
    connection.start_write(endpoint.register(source), connection.recv(LONG), message=b"done")
    sys.exit()


def test_a_write_from_a_gpu_that_is_queued_at_exit_arrives(link):
    target = bytearray(256 * MIB)
    with fabricci.Endpoint(link) as endpoint, endpoint.register(target) as region:
        writer = start("torch", write_and_exit, endpoint.uri, len(target))
        connection = endpoint.accept(LONG)
        connection.send(region.handle)
        assert connection.recv(LONG) == b"done"
        writer.finish()
    assert target == pattern(len(target))


def own_layers(link):
    import torch

    layers = [torch.zeros(64, 32768, dtype=torch.uint8, device="cuda") for _ in range(32)]
    with fabricci.Endpoint(link) as endpoint, endpoint.register(layers) as region:
        print(endpoint.uri, flush=True)
        for _ in range(2):
            connection = endpoint.accept(LONG)
            connection.send(region.handle)
            for _ in connection:
                print(torch.cat(layers).unique().tolist(), flush=True)


def write_layers(uri, value, is_endless):
    import torch

    with fabricci.Endpoint(facing=uri) as endpoint, endpoint.connect(uri) as connection:
        ours = endpoint.register(torch.full((2048, 32768), value, dtype=torch.uint8, device="cuda"))
        handle, pages = connection.recv(LONG), torch.randperm(2048)
        connection.write_pages(ours, handle, 32768, range(2048), pages, message=b"done")
        while is_endless:
            connection.write_pages(ours, handle, 32768, range(2048), pages)


def test_an_owner_of_layers_outlives_a_writer_that_is_killed(link):
    owner = start("torch", own_layers, link)
    uri = owner.line()
    doomed = start("torch", write_layers, uri, 1, True)
    assert owner.line() == "[1]"
    doomed.kill()
    start("torch", write_layers, uri, 2, False).finish()
    assert owner.finish() == "[2]"


def read_through_nixl(path):
    import torch

    sys.path.append(path)
    from nixl._api import nixl_agent

    owner, reader = nixl_agent("owner"), nixl_agent("reader")
    sources = [torch.randn(MIB, device="cuda") for _ in range(32)]
    targets = [torch.zeros(MIB, device="cuda") for _ in sources]
    torch.cuda.synchronize()
    theirs, ours = owner.register_memory(sources), reader.register_memory(targets)
    name = reader.add_remote_agent(owner.get_agent_metadata())
    handle = reader.initialize_xfer("READ", ours.trim(), theirs.trim(), name)
    state = reader.transfer(handle)
    while state == "PROC":
        state = reader.check_xfer_state(handle)
    assert all(map(torch.equal, sources, targets))


def test_tensors_move_through_nixl_s_api():
    # Agents listen on the network.
    alone = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
    start("torch", read_through_nixl, str(ROOT / "python-nixl"), wrapper=alone).finish()

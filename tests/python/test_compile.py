"""torch.compile through sharded modules: results, the graphs' structure, and memory."""

import contextlib
import gc
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import TRANSPORTS, on_ranks
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.partitioners import min_cut_rematerialization_partition
from transformer import Transformer, next_token_loss, sharded_transformer, tokens_of, train_step
from twins import whole

from shardkit.fsdp import _traced, summary


def start_afresh():
    torch._dynamo.reset()
    counters.clear()


def compile_as(mode, model, **options):
    """Returns the model to call."""
    if mode == "blocks":
        for block in model.blocks:
            block.compile(**options)
        return model
    return torch.compile(model, fullgraph=mode == "fullgraph", **options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def plain_weights_after(steps):
    torch.manual_seed(0)
    plain, size = Transformer(), dist.get_world_size()
    optimizer = sgd(plain)
    for step in range(steps):
        optimizer.zero_grad()
        for rank in range(size):
            (next_token_loss(plain, tokens_of(rank, step)) / size).backward()
        optimizer.step()
    return list(plain.parameters())


# A break in attention cuts a block into: the norm; before and after the break; and the rest.
@on_ranks(2, 3, transports=["auto"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_every_mode_follows_the_plain_model(backend):
    expected = plain_weights_after(10)
    for mode, breaks, graphs in [
        ("blocks", False, 1),
        ("blocks", True, 4),
        ("fullgraph", False, 1),
        ("model", True, 4),
    ]:
        start_afresh()
        # The second model finds the first one's graphs.
        for transport in TRANSPORTS:
            os.environ["SHARDKIT_TRANSPORT"] = transport
            model = sharded_transformer(breaks=breaks)
            compiled, optimizer = compile_as(mode, model, backend=backend), sgd(model)
            for step in range(10):
                train_step(compiled, optimizer, step)
                assert counters["stats"]["unique_graphs"] == graphs, (mode, breaks, step)
            weights = [whole(p) for p in model.parameters()]
            torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-4)


class Recorder:
    """A backend that notes our operators, and matrix products, in forward and backward graphs."""

    def __init__(self):
        self.forward, self.backward = [], []
        self.backend = aot_autograd(
            fw_compiler=self._note_in(self.forward),
            bw_compiler=self._note_in(self.backward),
            partition_fn=min_cut_rematerialization_partition,
        )

    @staticmethod
    def _note_in(graphs):
        def compiler(graph, _inputs):
            names = []
            for node in graph.graph.nodes:
                name = node.target.name() if hasattr(node.target, "name") else ""
                if name.startswith("shardkit::") and name != "shardkit::stamp":
                    names.append(name.removeprefix("shardkit::"))
                elif name.endswith("mm") and names[-1:] != ["compute"]:
                    names.append("compute")
            graphs.append(names)
            return torch._functorch.aot_autograd.make_boxed_func(graph)

        return compiler


def traffic_of_a_step(model, compiled, loss=next_token_loss):
    optimizer = sgd(model)
    for step in range(2):
        summary(model, reset=True)
        train_step(compiled, optimizer, step, loss)
    return [(unit.gathers, unit.reductions) for unit in summary(model)]


@on_ranks(2)
def test_one_graph_gathers_twice_and_reduces_once_for_each_block():
    start_afresh()
    model, recorder = sharded_transformer(layers=3), Recorder()
    compiled = compile_as("fullgraph", model, backend=recorder.backend)
    assert traffic_of_a_step(model, compiled) == [(1, 1)] + [(2, 1)] * 3
    assert recorder.forward == [["gather", "compute"] * 3]
    assert recorder.backward == [["compute"] + ["gather", "compute", "reduce"] * 3]


@on_ranks(2)
def test_a_function_that_calls_the_model_opens_and_closes_the_pass():
    start_afresh()
    model, recorder = sharded_transformer(layers=2), Recorder()
    loss = torch.compile(next_token_loss, fullgraph=True, backend=recorder.backend)
    assert traffic_of_a_step(model, model, loss) == [(1, 1), (2, 1), (2, 1)]
    assert recorder.forward == [["open_pass", "gather", *["gather", "compute"] * 2, "close_pass"]]
    assert recorder.backward == [["compute", *["gather", "compute", "reduce"] * 2, "reduce"]]


@on_ranks(2)
def test_a_break_inside_a_unit_adds_no_traffic():
    """The engine gathers before the first part and releases after the last."""
    start_afresh()
    model, recorder = sharded_transformer(layers=3, breaks=True), Recorder()
    compiled = compile_as("model", model, backend=recorder.backend)
    assert traffic_of_a_step(model, compiled) == [(1, 1)] + [(2, 1)] * 3
    assert recorder.forward == [[], ["compute"], ["compute"], ["compute"]]

    loss = next_token_loss(compiled, tokens_of(0, 0))
    with pytest.raises(RuntimeError, match="is not gathered"):
        model.blocks[1]._shardkit_state.params[0].unsharded.sum()
    loss.backward()


@on_ranks(2, transports=["auto"])
def test_another_revision_of_the_operators_gives_the_disk_cache_another_graph():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    for revision in ("older", _traced.REVISION, _traced.REVISION):
        start_afresh()
        _traced.REVISION = revision
        model = compile_as("fullgraph", sharded_transformer(layers=1), backend=backend)
        next_token_loss(model, tokens_of(0, 0)).backward()
    assert graphs[0] != graphs[1] == graphs[2]


def bytes_kept_for_backward(model):
    storages = []

    def note(tensor):
        storages.append(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = next_token_loss(model, tokens_of(0, 0))
    kept = {}
    for storage in storages:
        with contextlib.suppress(RuntimeError):  # A released weight has no data.
            kept[storage.data_ptr()] = storage.nbytes()
    loss.backward()
    return sum(kept.values())


@on_ranks(2, transports=["c10d"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("breaks", [False, True])
def test_gathered_weights_are_not_kept_for_backward(backend, breaks):
    start_afresh()
    model = sharded_transformer(layers=3, width=128, breaks=breaks)
    eager = bytes_kept_for_backward(model)
    compiled = compile_as("model" if breaks else "fullgraph", model, backend=backend)
    assert eager < summary(model)[1].whole_bytes
    assert bytes_kept_for_backward(compiled) <= 1.1 * eager


@on_ranks(2)
@pytest.mark.parametrize("mode", ["blocks", "fullgraph"])
def test_dropping_a_compiled_model_frees_it(mode):
    start_afresh()
    model = sharded_transformer(layers=2)
    compiled = compile_as(mode, model, backend="aot_eager")
    train_step(compiled, sgd(model), 0)
    held = [weakref.ref(model), weakref.ref(model.blocks[0]._shardkit_state)]
    held += [weakref.ref(p._local_tensor.untyped_storage()) for p in model.parameters()]
    del model, compiled
    gc.collect()  # Dynamo's own wrappers are cycles.
    assert [reference() for reference in held] == [None] * len(held)

"""A save and a load leave every rank as it was."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_default, on_ranks, pool
from safetensors.torch import load_file
from saved_states import Holder, assert_same, mesh_of, wrap
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from shardkit import checkpoint
from shardkit.checkpoint.state_dict import get_model_state_dict


def has_seen(rank, how="plain", batches=2):
    """A model whose buffers have followed one rank's data. The queue's length is the rank's own."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7))
    model.register_buffer("queue", torch.full(((rank + 1) % 3, 2), float(batches + rank)))
    model.register_buffer("mask", torch.ones(5))
    with torch.no_grad():
        for batch in range(batches):
            model((torch.arange(20.0).view(4, 5) * (rank + 1) + batch).sin())
    return wrap(model, how)


def buffers(model):
    return dict(model.named_buffers())


FORMS = {
    "module": lambda model: model,
    "state_dict": lambda model: model.state_dict(),
    "getter": lambda model: Holder(dict(get_model_state_dict(model))),
}


@pytest.mark.parametrize("how", ["plain", "shardkit"])
@on_ranks(3)
def test_each_rank_gets_its_own_buffers_back(how, tmp_path):
    rank = dist.get_rank()
    for form in FORMS.values():
        for save in (checkpoint.save, checkpoint.async_save):
            save({"model": form(has_seen(rank, how))}, checkpoint_id=tmp_path)
            for loaded_form in FORMS.values():
                model = has_seen(rank, how, batches=0)
                checkpoint.load({"model": loaded_form(model)}, checkpoint_id=tmp_path)
                assert_same(buffers(model), buffers(has_seen(rank)))

    model = has_seen(rank, how, batches=0)
    dcp.load({"model": model}, storage_reader=checkpoint.StorageReader(tmp_path))
    assert_same(buffers(model), buffers(has_seen(rank)))


def save_what_was_seen(root):
    manager = checkpoint.Manager(root)
    manager.save(has_seen(dist.get_rank(), "shardkit"), 1)
    model = has_seen(dist.get_rank(), "shardkit", batches=0)
    manager.resume(model)
    assert_same(buffers(model), buffers(has_seen(dist.get_rank())))


def resume_as_rank_0(root):
    model = has_seen(0, "shardkit", batches=0)
    checkpoint.Manager(root).resume(model)
    assert_same(buffers(model), buffers(has_seen(0)))


def test_readers_exports_and_other_world_sizes_get_rank_0s_buffers(tmp_path):
    pool(3).run(save_what_was_seen, tmp_path)
    pool(2).run(resume_as_rank_0, tmp_path)
    expected = dict(has_seen(0).state_dict())
    assert_same(checkpoint.read(tmp_path / "step-1"), expected, 1e-5)
    checkpoint.convert(tmp_path / "step-1", tmp_path / "export.safetensors")
    assert_same(load_file(tmp_path / "export.safetensors"), expected, 1e-5)


@on_default(4)
def test_a_sharded_buffer_that_differs_between_replicas(tmp_path):
    def module(value):
        local = torch.full((2,), float(value))
        made = nn.Module()
        made.register_buffer("load", DTensor.from_local(local, mesh_of(2, 2)["inner"], [Shard(0)]))
        return made

    checkpoint.save(module(dist.get_rank()), checkpoint_id=tmp_path)
    checkpoint.load(loaded := module(-1), checkpoint_id=tmp_path)
    assert loaded.load.to_local().tolist() == [dist.get_rank()] * 2
    assert checkpoint.read(tmp_path)["load"].tolist() == [0, 0, 1, 1]


@on_default(2)
def test_an_unsharded_parameter_in_a_state_dict_stays_its_ranks(tmp_path):
    def expert(value):
        return {"model": nn.ParameterList([torch.full((3,), float(value))]).state_dict()}

    checkpoint.save(expert(dist.get_rank()), checkpoint_id=tmp_path)
    checkpoint.load(loaded := expert(-1), checkpoint_id=tmp_path)
    assert_same(loaded, expert(dist.get_rank()))


class Summing:
    """Its getter and its setter both communicate."""

    def __init__(self, value):
        self.value = torch.tensor(value)

    def state_dict(self):
        total = self.value.clone()
        dist.all_reduce(total)
        return {"total": int(total)}

    def load_state_dict(self, state):
        self.value = torch.tensor(state["total"])
        dist.all_reduce(self.value)


@on_default(3)
def test_ranks_may_list_their_objects_in_any_order(tmp_path):
    def listed(*entries):
        return dict(entries[dist.get_rank() :] + entries[: dist.get_rank()])

    objects = [Summing(10**power) for power in range(4)]
    inner = Holder(listed((7, objects[0]), ("x", objects[1])))
    state = listed(("b", objects[2]), ("inner", inner), ("a", objects[3]))
    checkpoint.save(state, checkpoint_id=tmp_path)
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert [int(summing.value) for summing in objects] == [9, 90, 900, 9000]
    assert list(checkpoint.read(tmp_path)) == ["b", "inner", "a"]

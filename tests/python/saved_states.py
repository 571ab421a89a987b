"""Models, folders and comparisons for the tests of state dicts and checkpoints."""

import weakref

import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from ranks import device_type
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import shardkit.fsdp

_meshes = {}


def mesh_of(*shape):
    """A mesh makes process groups, so each shape is made once."""
    shape = shape or (dist.get_world_size(),)
    if shape not in _meshes:
        names = ("outer", "inner")[-len(shape) :]
        _meshes[shape] = init_device_mesh(device_type(), shape, mesh_dim_names=names)
    return _meshes[shape]


class Net(nn.Module):
    """Rows that no rank count divides, a tied weight, an unused layer and every kind of buffer."""

    def __init__(self, seed, width=7):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(5, width)
        self.wrappers = nn.Sequential(nn.Sequential(nn.Linear(width, 5)), nn.Tanh())
        self.tied = nn.Linear(5, width, bias=False)
        self.tied.weight = self.first.weight
        self.unused = nn.Linear(2, 1)
        self.register_buffer("scale", torch.rand(5))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)
        self.notes = {"seen": []}

    def forward(self, x):
        return self.tied(self.wrappers(self.first(x)) * self.scale)

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def wrap(model, how, mesh=None):
    if how == "ddp":
        return DistributedDataParallel(model, find_unused_parameters=True)
    if how == "fsdp1":
        return shardkit.fsdp.FullyShardedDataParallel(model, use_orig_params=True)
    if how != "plain":
        fully_shard = {"shardkit": shardkit.fsdp, "fsdp2": torch_fsdp}[how].fully_shard
        for module in (getattr(model, "wrappers", None), model):
            if module is not None:
                fully_shard(module, mesh=mesh or mesh_of())
    return model


def train(model, optimizers, steps):
    """Every rank has the same batch, so the result does not depend on their number."""
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    for step in steps:
        model.zero_grad()
        model((torch.arange(20.0).view(4, 5) + step).sin()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


def whole(value):
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return [whole(item) for item in value] if isinstance(value, list) else value


def weights(model):
    return whole(list(model.parameters()))


def assert_same(found, expected, tolerance=0.0):
    """Types, keys and values, to any depth."""
    found, expected = whole(found), whole(expected)
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=tolerance, check_device=False
        )
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), (found.keys(), expected.keys())
        for key, item in expected.items():
            assert_same(found[key], item, tolerance)
    elif isinstance(expected, (list, tuple)):
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b, tolerance)
    else:
        assert found == expected


def adamw(how, seed, lr=0.01):
    model = wrap(Net(seed), how)
    return model, torch.optim.AdamW(model.parameters(), lr=lr)


def assert_go_on_alike(*runs, tolerance=0.0):
    for model, optimizer in runs:
        train(model, optimizer, [7, 8])
    assert_same(weights(runs[0][0]), weights(runs[1][0]), tolerance)


class PeakBytes(TorchDispatchMode):
    """The most memory that plain tensors made in the block held at one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.storages.add(result.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state.clear()
        self.state.update(state)

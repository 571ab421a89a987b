"""on_device.py DEVICE: one rank of the accelerator tests. It needs nothing but torch.

`make test-gpu` runs it with "cuda", and the ordinary tests with "cpu" and "checking".
"""

import os
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
from join import join_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardkit.checkpoint as dcp
from shardkit import optim
from shardkit.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

DEVICE = sys.argv[1]


def make():
    """Each block has small parameters, and a large one that the ranks do not divide."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(601, 601), nn.LayerNorm(601), nn.Tanh()) for _ in range(14))
    return nn.Sequential(*blocks).to(DEVICE)


def shard(model, **options):
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def loss_of(model, rank, step):
    x = torch.randn(16, 601, generator=torch.Generator().manual_seed(100 * step + rank))
    if DEVICE == "cuda":
        torch.cuda._sleep(10_000_000)  # The host runs ahead, so a missing wait shows.
    return (model(x.to(DEVICE)).float() - 0.5).square().mean()


def train(model, optimizer, clip, ranks, steps):
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            (loss_of(model, rank, step) / len(ranks)).backward()
        clip(model.parameters(), 0.5)
        optimizer.step()


def train_sharded(model, optimizer, steps=range(4)):
    train(model, optimizer, optim.clip_grad_norm_, [dist.get_rank()], steps)


def shards(model):
    return [p.to_local().cpu().clone() for p in model.parameters()]


class OnDevice(unittest.TestCase):
    def follow_the_plain_model(self, name="SGD", tolerance=1e-4, compiled=False, **options):
        arguments = {"lr": 0.05, "momentum": 0.9} if name == "SGD" else {"lr": 1e-3, "eps": 1e-4}
        plain, model = make(), shard(make(), **options)
        if compiled:
            model.compile(fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
        theirs = getattr(torch.optim, name)(plain.parameters(), **arguments)
        train(plain, theirs, nn.utils.clip_grad_norm_, range(dist.get_world_size()), range(4))
        train_sharded(model, getattr(optim, name)(model.parameters(), **arguments))
        size, rank = dist.get_world_size(), dist.get_rank()
        expected = [p.detach().cpu().chunk(size)[rank] for p in plain.parameters()]
        torch.testing.assert_close(shards(model), expected, rtol=tolerance, atol=tolerance)
        return model

    def test_sgd(self):
        self.follow_the_plain_model()

    def test_adamw(self):
        self.follow_the_plain_model("AdamW")

    def test_mixed_precision(self):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        self.follow_the_plain_model(tolerance=2e-3, mp_policy=policy)

    def test_offload(self):
        model = self.follow_the_plain_model("AdamW", offload_policy=CPUOffloadPolicy())
        for parameter in model.parameters():
            self.assertEqual(parameter.to_local().device.type, "cpu")
            self.assertEqual(parameter.to_local().is_pinned(), DEVICE != "cpu")

    def test_compiled(self):
        self.follow_the_plain_model(compiled=True)

    def test_a_background_save_holds_the_values_at_the_call(self):
        folder = Path(tempfile.gettempdir(), f"shardkit-on-device-{os.getppid()}")
        model = shard(make())
        optimizer = optim.AdamW(model.parameters())
        state = {"model": model, "optimizer": optimizer}
        train_sharded(model, optimizer, range(2))
        saving = dcp.async_save(state, checkpoint_id=folder)
        train_sharded(model, optimizer, range(2, 4))
        saving.result()
        unbroken = shards(model)
        dcp.load(state, checkpoint_id=folder)
        train_sharded(model, optimizer, range(2, 4))
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
        torch.testing.assert_close(shards(model), unbroken, rtol=0, atol=0)


if __name__ == "__main__":
    join_ranks(DEVICE)
    passed = unittest.main(argv=sys.argv[:1], failfast=True, exit=False).result.wasSuccessful()
    dist.destroy_process_group()
    sys.exit(not passed)

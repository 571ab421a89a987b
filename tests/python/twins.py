"""A sharded model beside the plain one, which a single process trains on all ranks' batches."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardkit.fsdp import fully_shard

WIDTH = 7  # No number of ranks divides the rows.


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=13):
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def in_order(net, x, rank, step):
    for block in net.blocks:
        x = block(x)
    return x


class Net(nn.Module):
    """Three blocks and a head; `route` says how the blocks are called."""

    def __init__(self, route=in_order, block=Block, width=WIDTH):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.head = nn.Linear(width, 2)
        self.route = route

    def forward(self, x, rank=0, step=0):
        return self.head(self.route(self, x, rank, step))


def batch(rank, step, width=WIDTH):
    return torch.randn(3 + rank, width, generator=torch.Generator().manual_seed(1000 * step + rank))


def loss_of(output):
    return (output.float() - 1).square().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_blocks(model, shard=fully_shard, **options):
    for block in model.blocks:
        shard(block, **options)
    return shard(model, **options)


def sgd(model):
    """With weight decay and momentum, so that a zero where no gradient belongs would show."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


class Twins:
    def __init__(self, make=Net, shard=shard_blocks, **options):
        torch.manual_seed(0)
        self.plain = make()
        torch.manual_seed(0)
        self.sharded = shard(make(), **options)
        self.tolerance = 2e-5

    def loss(self, model, rank, step):
        return loss_of(model(batch(rank, step), rank, step))

    def sharded_loss(self, step):
        return self.loss(self.sharded, dist.get_rank(), step)

    def plain_backward(self, step):
        size = dist.get_world_size()
        (sum(self.loss(self.plain, rank, step) for rank in range(size)) / size).backward()

    def backward(self, step):
        self.plain_backward(step)
        self.sharded_loss(step).backward()

    def train(self, steps=3, run=None, theirs=sgd, ours=None):
        optimizers = theirs(self.plain), (ours or theirs)(self.sharded)
        for step in range(steps):
            for optimizer in optimizers:
                optimizer.zero_grad()
            (run or self.backward)(step)
            for optimizer in optimizers:
                optimizer.step()
        self.assert_same()
        return optimizers

    def assert_same(self):
        ours, theirs = dict(self.sharded.named_parameters()), dict(self.plain.named_parameters())
        assert list(ours) == list(theirs)
        close = {"rtol": self.tolerance, "atol": self.tolerance, "check_device": False}
        torch.testing.assert_close({n: whole(p) for n, p in ours.items()}, theirs, **close)
        torch.testing.assert_close(
            {n: whole(p.grad) for n, p in ours.items() if p.grad is not None},
            {n: p.grad for n, p in theirs.items() if p.grad is not None},
            **close,
        )

"""Training that goes on where it was after any failure, on however many ranks are left.

    shardkit run -n 3 --max-restarts 5 python examples/survive.py run /dev/shm

Kill a rank while it runs. The weights at the end are those of a run that nothing disturbed.
docs/resilience.md has the commands for several hosts.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

from shardkit import checkpoint
from shardkit.fsdp import fully_shard

BATCH = 12  # Of all ranks together, so that their number does not change the result.


class Batches:
    """Shuffled examples with fresh noise. Every rank draws the whole batch, and takes its share."""

    def __init__(self):
        self.random = torch.Generator().manual_seed(0)
        self.examples = torch.randn(100 * BATCH, 8, generator=self.random)
        self.order, self.position = torch.arange(len(self.examples)), 0

    def next(self):
        if self.position == 0:
            self.order = torch.randperm(len(self.examples), generator=self.random)
        batch = self.examples[self.order[self.position : self.position + BATCH]]
        self.position = (self.position + BATCH) % len(self.examples)
        return batch + 0.01 * torch.randn(batch.shape, generator=self.random)

    def state_dict(self):
        return {"order": self.order, "position": self.position, "random": self.random.get_state()}

    def load_state_dict(self, state):
        self.order, self.position = state["order"], state["position"]
        self.random.set_state(state["random"])


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def train_step(model, optimizer, batch, rank=0, ranks=1):
    own = batch.tensor_split(ranks)[rank]
    optimizer.zero_grad()
    # Gradients are averaged over the ranks, whose shares need not be equal.
    loss = (model(own) - own.sin()).square().sum() * ranks / batch.numel()
    loss.backward()
    optimizer.step()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", help="a folder that all hosts share, or an s3:// URL")
    parser.add_argument("local", help="a folder on each host itself")
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = fully_shard(make_model())
    optimizer, batches = make_optimizer(model), Batches()
    state = {"model": model, "optimizer": optimizer, "data": batches}

    manager = checkpoint.Manager(options.root, local=options.local, background=True)
    for step in range((manager.resume(state) or 0) + 1, options.steps + 1):
        loss = train_step(model, optimizer, batches.next(), rank, ranks)
        manager.snapshot(state, step)
        if step % 500 == 0 or step == options.steps:
            manager.save(state, step)
        if step % 50 == 0 and rank == 0:
            print(f"step {step} on {ranks} ranks: loss {loss:.4f}", flush=True)
    manager.clear_snapshots()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""train.py FOLDER STEPS: trains that many steps more, or without end, and saves every other one."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardkit.checkpoint as dcp
from shardkit.checkpoint.state_dict import get_state_dict, set_state_dict
from shardkit.fsdp import fully_shard


def make():
    """The middle weight travels in its own memory, with padding, and in several rounds."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 1000), nn.Tanh(), nn.Linear(1000, 1501), nn.Linear(1501, 2))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)


def train_step(model, optimizer, step, rank=0, ranks=1):
    batch = torch.randn(8, 7, generator=torch.Generator().manual_seed(step))
    optimizer.zero_grad()
    (model(batch.chunk(ranks)[rank]) - 1).square().mean().backward()
    optimizer.step()


def main(folder, steps):
    dist.init_process_group("gloo")
    model = make()
    for module in (model[0], model[2], model):
        fully_shard(module)
    optimizer = make_optimizer(model)

    def state_at(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    state = state_at(0)
    if (folder / "manifest.json").exists():
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    for step in itertools.islice(itertools.count(state["step"]), steps):
        train_step(model, optimizer, step, dist.get_rank(), dist.get_world_size())
        if step % 2 == 1:
            dcp.save(state_at(step + 1), checkpoint_id=folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), None if sys.argv[2] == "endless" else int(sys.argv[2]))

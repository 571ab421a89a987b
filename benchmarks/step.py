"""One rank of the Python step benchmark. The job is its one argument, and rank 0 prints the result;
both are JSON. run.py starts it.
"""

import ctypes
import gc
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peers
import torch
import torch.distributed as dist
from gpt import VOCABULARY, Gpt, next_byte_loss
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

LEARNING_RATE = 1e-4

Step = Callable[[Tensor], Tensor]


def make_model(job: dict, shard: Callable) -> Gpt:
    torch.manual_seed(0)
    shape = job["layers"], job["width"], job["heads"], job["tokens"]
    with torch.device(job.get("device", "cpu")):
        return Gpt(*shape, shard, job.get("breaks", False))


def compile_as(mode: str, model: Gpt) -> None:
    if mode == "blocks":
        for block in model.blocks:
            block.compile()
    elif mode:
        model.compile(fullgraph=mode == "whole")


def make_step(model: Gpt, optimizer: torch.optim.Optimizer, zero_grad: Callable[[], None]) -> Step:
    def step(windows: Tensor) -> Tensor:
        zero_grad()
        loss = next_byte_loss(model, windows)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def make_floor(job: dict, mode: str) -> Step:
    """What no sharding scheme can beat: the plain model's forward and backward, one fused AdamW
    step on a flat tensor of this rank's share of the parameters, and no communication.
    """
    model = make_model(job, lambda module: None)
    compile_as(mode, model)
    parameters = list(model.parameters())
    share = sum(p.numel() for p in parameters) // dist.get_world_size()
    flat = torch.randn(share, device=parameters[0].device)
    flat.grad = torch.randn_like(flat)

    def zero_grad() -> None:
        for parameter in parameters:
            parameter.grad = None

    return make_step(model, torch.optim.AdamW([flat], fused=True), zero_grad)


# Each contender imports its own library, so that a memory measurement counts only that one.
def make_shardkit(transport: str, job: dict, mode: str, dtype: torch.dtype | None = None) -> Step:
    from shardkit.fsdp import Compression, fully_shard
    from shardkit.optim import AdamW

    os.environ["SHARDKIT_TRANSPORT"] = transport
    mesh = init_device_mesh(job.get("device", "cpu"), (dist.get_world_size(),))
    model = make_model(job, partial(fully_shard, mesh=mesh, compression=Compression(dtype, dtype)))
    compile_as(mode, model)
    optimizer = AdamW(model.parameters(), lr=LEARNING_RATE)
    return make_step(model, optimizer, optimizer.zero_grad)


def make_fsdp2(job: dict, mode: str) -> Step:
    from torch.distributed.fsdp import fully_shard

    warnings.filterwarnings("ignore", ".*returned a view tensor")  # The logits are never edited.
    mesh = init_device_mesh(job.get("device", "cpu"), (dist.get_world_size(),))
    model = make_model(job, partial(fully_shard, mesh=mesh))
    compile_as(mode, model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    return make_step(model, optimizer, optimizer.zero_grad)


def make_ddp(job: dict, _mode: str) -> Step:
    model = torch.nn.parallel.DistributedDataParallel(
        make_model(job, lambda module: None), gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    return make_step(model, optimizer, optimizer.zero_grad)


def make_zero3(job: dict, _mode: str) -> Step:
    return peers.zero3_step(make_model(job, lambda module: None), LEARNING_RATE)


def make_sockets(job: dict, _mode: str) -> Step:
    """Only a step's bytes. It has no loss."""
    model = make_model(job | {"device": "meta"}, lambda module: None)
    exchange = peers.socket_exchange(sum(p.nbytes for p in model.parameters()) // 2)
    return lambda windows: exchange() or torch.zeros(())


CONTENDERS = {
    "floor": make_floor,
    "shm": partial(make_shardkit, "shm"),
    "c10d": partial(make_shardkit, "c10d"),
    "int8": partial(make_shardkit, "c10d", dtype=torch.int8),
    "fsdp2": make_fsdp2,
    "ddp": make_ddp,
    "zero3": make_zero3,
    "sockets": make_sockets,
}


def bytes_on_loopback() -> int:
    return int(re.search(r"\blo: *(\d+)", Path("/proc/self/net/dev").read_text())[1])


def over_ranks(value: float, operation: dist.ReduceOp.RedOpType) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return tensor.item()


def peak_of(work: Callable[[], object]) -> float:
    """The most bytes resident during it. What a compiler has freed is first given back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def time_steps(job: dict) -> dict:
    steps = {}
    for name in job["contenders"]:
        contender, _, mode = name.partition(" ")  # "c10d blocks" is compiled block by block.
        steps[name] = CONTENDERS[contender](job | {"breaks": mode == "breaks"}, mode)
    torch.manual_seed(1 + dist.get_rank())
    windows = torch.randint(VOCABULARY, (job["batch"], job["tokens"] + 1))

    result = {name: {"seconds": [], "losses": [], "bytes": []} for name in steps}
    for _ in range(job["rounds"]):
        for name, step in steps.items():
            before = bytes_on_loopback()
            dist.barrier()
            start = time.perf_counter()
            loss = step(windows)
            taken = time.perf_counter() - start
            result[name]["seconds"].append(over_ranks(taken, dist.ReduceOp.MAX))
            result[name]["bytes"].append(bytes_on_loopback() - before)
            share = loss.item() / dist.get_world_size()
            result[name]["losses"].append(over_ranks(share, dist.ReduceOp.SUM))
    if job.get("peak"):
        for name, step in steps.items():
            result[name]["peak"] = over_ranks(peak_of(partial(step, windows)), dist.ReduceOp.MAX)
    return result


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    result = time_steps(json.loads(sys.argv[1]))
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()

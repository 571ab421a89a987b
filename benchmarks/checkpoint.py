"""Times checkpoints and state dicts on two ranks, beside PyTorch's and the floors of the machine.

The contenders take turns in one process group. A time is the slowest rank's, and the median of the
rounds after a warm-up. DCP-tuned has cached plans and four writer threads, and for a stall a cached
stager. The floor of a save writes and then syncs; a writer that overlaps the two can pass it.
"""

import argparse
import gc
import os
import random
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict as torch_dicts
import torch.multiprocessing
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardkit import checkpoint
from shardkit.checkpoint import state_dict as our_dicts
from shardkit.fsdp import fully_shard

RANKS = 2
# How many float32 tensors, and of what shape.
STATES = {"large": (128, (2048, 1024)), "many": (5000, (64, 64))}
FLOOR_TARGETS = {"save": 1.2, "load": 2.0, "stall": 1.5}
OURS = {"shardkit": "shardkit", "format=dcp": "dcp"}
OPERATIONS = list(FLOOR_TARGETS)

# A contender may return what to do once the clock has stopped.
Contender = Callable[[], Callable[[], object] | None]


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, draw = list(contenders.items()), random.Random(0)
    for _ in range(rounds + 1):
        draw.shuffle(order)  # What one leaves in memory and in the disk's queue slows the next.
        for name, contender in order:
            dist.barrier()
            start = time.perf_counter()
            afterwards = contender()
            elapsed = torch.tensor(time.perf_counter() - start)
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
            times[name].append(1000 * elapsed.item())
            if afterwards is not None:
                afterwards()
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def make_state(name: str) -> dict[str, DTensor]:
    count, (rows, columns) = STATES[name]
    mesh = init_device_mesh("cpu", (RANKS,))
    return {
        f"layers.{i}.weight": DTensor.from_local(
            torch.rand(rows // RANKS, columns), mesh, [Shard(0)]
        )
        for i in range(count)
    }


class Storage:
    """Each way of saving and loading one state. Every save goes to a new folder."""

    def __init__(self, name: str, root: Path) -> None:
        self.state = make_state(name)
        self.locals = [tensor.to_local() for tensor in self.state.values()]
        self.copies = [local.clone() for local in self.locals]
        self.root = root / name
        self.root.mkdir(exist_ok=True)
        self.group = dist.new_group(backend="gloo")
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.stager = DefaultStager(StagingOptions(False, True, False, False))

    def remove(self, name: str) -> None:
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(self.root / name)
            os.sync()

    def write(self, name: str) -> None:
        path = self.root / name
        if name == "floor":
            path.mkdir(exist_ok=True)
            with open(path / str(dist.get_rank()), "wb", buffering=0) as file:
                for local in self.locals:
                    file.write(local.numpy())
                os.fsync(file.fileno())
        elif name in OURS:
            checkpoint.save(self.state, checkpoint_id=path, format=OURS[name])
        elif name == "DCP":
            dcp.save(self.state, checkpoint_id=path)
        else:
            writer = dcp.FileSystemWriter(path, thread_count=4)
            dcp.save(self.state, storage_writer=writer, planner=self.planner)

    def save(self, name: str) -> Callable[[], object]:
        self.write(name)
        return lambda: self.remove(name)

    def load(self, name: str) -> Callable[[], object]:
        if name == "floor":
            with open(self.root / name / str(dist.get_rank()), "rb", buffering=0) as file:
                for local in self.locals:
                    file.readinto(local.numpy())
        else:
            loader = dcp.load if name == "DCP" else checkpoint.load
            loader(self.state, checkpoint_id=self.root / name)
        return self.check_and_clear

    def check_and_clear(self) -> None:
        for local, copy in zip(self.locals, self.copies, strict=True):
            assert torch.equal(local, copy)
            local.zero_()

    def stall(self, name: str) -> Callable[[], object] | None:
        if name == "floor":
            for local, copy in zip(self.locals, self.copies, strict=True):
                copy.copy_(local)
            return None
        path = self.root / name
        if name in OURS:
            future = checkpoint.async_save(self.state, checkpoint_id=path, format=OURS[name])
        else:
            tuned = {} if name == "DCP" else {"planner": self.planner, "async_stager": self.stager}
            pending = dcp.async_save(
                self.state, checkpoint_id=path, process_group=self.group, **tuned
            )
            future = getattr(pending, "upload_completion", pending)
        return lambda: (future.result(), self.remove(name))


def time_storage(name: str, operation: str, root: Path, options: argparse.Namespace) -> None:
    storage = Storage(name, root)
    names = ["floor", *OURS, *options.peers]
    if operation == "load":
        names = [n for n in names if n != "DCP-tuned"]  # Its settings concern saves alone.
        for contender in names:
            storage.write(contender)
    run = getattr(storage, operation)
    times = race({n: lambda n=n: run(n) for n in names}, options.rounds)
    if operation == "load":
        for contender in names:
            storage.remove(contender)
    line = ", ".join(f"{contender} {ms:.0f} ms" for contender, ms in times.items())
    line += f"; {times['shardkit'] / times['floor']:.2f}x the floor"
    for peer in names[3:]:
        line += f", {times[peer] / times['shardkit']:.1f}x {peer}'s speed"
    target = (
        f"at most {FLOOR_TARGETS[operation]}x the floor" if name == "large" else "10x DCP's speed"
    )
    say(f"{name} {operation}: {line} (target: {target})")


def round_trips(parameters: int) -> dict[str, Contender]:
    """`get_state_dict` and then `set_state_dict`, for a sharded model and its AdamW state."""
    blocks = [nn.Sequential(*(nn.Linear(8, 8) for _ in range(25))) for _ in range(parameters // 50)]
    model = nn.Sequential(*blocks)
    for module in (*blocks, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

    def round_trip(module) -> None:
        weights, state = module.get_state_dict(model, optimizer)
        module.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    return {
        f"shardkit {parameters}": lambda: round_trip(our_dicts),
        f"PyTorch {parameters}": lambda: round_trip(torch_dicts),
    }


def time_state_dicts(options: argparse.Namespace) -> None:
    contenders = round_trips(500) | round_trips(5000)
    gc.collect()
    times = race(contenders, options.rounds)
    for count in (500, 5000):
        ours, theirs = times[f"shardkit {count}"], times[f"PyTorch {count}"]
        say(
            f"state dicts of {count} parameters: shardkit {ours:.0f} ms, PyTorch {theirs:.0f} ms; "
            f"{theirs / ours:.1f}x its speed"
        )
    growth = times["shardkit 5000"] / times["shardkit 500"]
    say(f"ten times as many cost {growth:.1f}x (targets: 5x its speed at 5000, and about 10x)")


def _run_rank(rank: int, root: Path, work: Callable[[Path], None]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    store = dist.FileStore(str(root / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    work(root)
    dist.destroy_process_group()


def on_ranks(work: Callable[[Path], None], folder: str | None = None) -> None:
    """Each rank gets the same new folder."""
    with tempfile.TemporaryDirectory(dir=folder) as root:
        torch.multiprocessing.start_processes(
            _run_rank, (Path(root), work), RANKS, start_method="fork"
        )


def time_parts(root: Path, options: argparse.Namespace) -> None:
    for name in options.parts:
        if name == "dicts":
            time_state_dicts(options)
        else:
            for operation in options.operations:
                time_storage(name, operation, root, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts, peers = [*STATES, "dicts"], ["DCP", "DCP-tuned"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write, on the disk to be measured")
    options = parser.parse_args()
    on_ranks(lambda root: time_parts(root, options), options.folder)


if __name__ == "__main__":
    main()

"""Measures the host's work for sharding, beside FSDP2's: a step's time less the floor's.

One rank of eight runs, and its collectives do nothing. The model is so narrow that a GPU waits for
the host. The weights are whatever the buffers held, so the losses mean nothing.
"""

import argparse
import time
from statistics import median

import torch
import torch.distributed as dist
from gpt import VOCABULARY
from step import CONTENDERS, make_model
from torch.testing._internal.distributed.fake_pg import FakeStore

RANKS = 8
WARM_UP_ROUNDS = 3
MODEL = {"width": 32, "heads": 4, "batch": 1, "tokens": 4}
TARGET = 12  # Times less than FSDP2.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    job = MODEL | {"layers": options.layers, "device": options.device}
    steps = {name: CONTENDERS[name](job, "") for name in ("floor", "c10d", "fsdp2")}
    windows = torch.randint(VOCABULARY, (job["batch"], job["tokens"] + 1), device=options.device)

    seconds = {name: [] for name in steps}
    for _ in range(WARM_UP_ROUNDS + options.rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step(windows)
            torch.get_device_module(options.device).synchronize()
            seconds[name].append(time.perf_counter() - start)

    medians = {name: median(taken[WARM_UP_ROUNDS:]) for name, taken in seconds.items()}
    where = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print(f"rank 0 of {RANKS} on {where}, {options.layers} layers, median of {options.rounds}")
    parameters = len(list(make_model(job, lambda module: None).parameters()))
    work = {name: (taken - medians["floor"]) / parameters for name, taken in medians.items()}
    print(f"{work['fsdp2'] / work['c10d']:.1f} times less work than FSDP2; the target is {TARGET}")
    print(f"  {'':8}{'ms':>8}{'µs a parameter':>16}")
    for name, taken in medians.items():
        print(f"  {name:8}{1e3 * taken:8.1f}{1e6 * work[name]:16.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

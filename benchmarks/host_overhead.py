"""Times a step of one rank of eight, whose collectives do nothing, beside FSDP2's and the floor.

The model is narrow, so a GPU waits for the host, and the time is what the host spends on a step.
The weights are whatever the buffers held, so the losses mean nothing.
"""

import argparse
import time
from dataclasses import asdict
from statistics import median

import torch
import torch.distributed as dist
from gpt import VOCABULARY
from step import CONTENDERS
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import WORKLOADS

RANKS = 8
WARM_UP_ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=WORKLOADS["deep"].layers)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    job = asdict(WORKLOADS["deep"]) | {"layers": options.layers, "device": options.device}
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
    print(f"  {'':8}{'ms':>8}{'x floor':>9}")
    for name, taken in medians.items():
        print(f"  {name:8}{1e3 * taken:8.1f}{taken / medians['floor']:9.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Measures shardkit beside PyTorch, and beside floors that no implementation can beat.

A missed target is reported, and is no failure, since timings are noisy. Contenders that reach
different losses are one. docs/performance.md describes the method.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import chart
import launch
import training
from workloads import LINK, WORKLOADS

# Each part, and the CMake targets that it needs.
PARTS = {
    "step": ["bench_step"],
    "compiled": [],
    "delay": [],
    "link": [],
    "muon": [],
    "memory": [],
    "shards": ["bench_memory"],
    "depth": ["bench_step", "bench_memory"],
    "checkpoint": [],
    "incremental": [],
    "s3": [],
    "snapshots": [],
    "trainers": [],
    "planning": ["bench_planning"],
}
LANGUAGES = ["cpp", "python"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=list(PARTS),
        help="step: time; compiled: time and memory under torch.compile; delay: time over a slow "
        "link; link: over one of limited bandwidth, with int8 too; muon: its step; "
        "memory: peak against FSDP2; shards: memory on 1 to 4 ranks; depth: "
        "growth with the layers; checkpoint: save, load; incremental: steps that share files; "
        "s3: save and load on MinIO; "
        "snapshots: their stall and resume; trainers: under the drop-in; "
        "planning: many ranks (default: all)",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        help="default: all, but wide for shards, and deep for depth",
    )
    parser.add_argument(
        "--languages", nargs="+", choices=LANGUAGES, default=LANGUAGES, help="of step"
    )
    parser.add_argument("--rounds", type=int, default=5, help="timed steps (default: %(default)s)")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the step times in")
    parser.add_argument("--no-build", action="store_true", help="use the programs as they are")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    if options.chart and "python" not in options.languages:
        parser.error("--chart needs the language python")
    return options


def run_part(part: str, options: argparse.Namespace) -> None:
    def chosen(*default: str):
        return [WORKLOADS[name] for name in options.workloads or default]

    match part:
        case "step":
            seconds = {
                workload.name: training.step_time(workload, options.languages, options.rounds)
                for workload in chosen(*WORKLOADS)
            }
            if options.chart:
                chart.draw_step_times(options.chart, seconds)
        case "compiled":
            for workload in chosen(*WORKLOADS):
                training.compiled_step_time(workload, options.rounds)
            for workload in chosen("wide"):
                training.compiled_memory(workload)
        case "delay" | "link" if os.geteuid() != 0:
            print("not run: making network namespaces takes root")
        case "delay":
            for workload in chosen(*WORKLOADS):
                training.step_time_with_delay(workload, options.rounds)
        case "link":
            training.step_time_on_limited_link(LINK, options.rounds)
        case "memory":
            for workload in chosen(*WORKLOADS):
                training.memory_against_fsdp2(workload)
        case "shards":
            for workload in chosen("wide"):
                training.memory_by_ranks(workload)
        case "depth":
            for workload in chosen("deep"):
                training.growth_with_depth(workload, options.rounds)
        case "checkpoint" | "incremental" | "s3" | "snapshots" | "trainers" | "muon":
            subprocess.run([sys.executable, launch.ROOT / f"benchmarks/{part}.py"], check=True)
        case "planning":
            subprocess.run([launch.BUILD / "bench_planning"], check=True)
            print("targets: save and load each under 1000 ms")


def main() -> None:
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    targets = sorted({target for part in options.parts for target in PARTS[part]})
    try:
        if targets and not options.no_build:
            launch.build(targets)
        for part in options.parts:
            print(f"\n== {part}")
            run_part(part, options)
    except (OSError, subprocess.CalledProcessError, training.LossMismatchError) as error:
        sys.exit(f"benchmarks: {error}")


if __name__ == "__main__":
    main()

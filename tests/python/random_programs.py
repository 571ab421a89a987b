"""Compares shardkit with the plain model and with FSDP2 on random programs, and shrinks failures.

python tests/python/random_programs.py --programs 5000 --seed 1
python tests/python/random_programs.py --replay "{'mesh': (2,), 'calls': [('backward', {})]}"
"""

import argparse
import ast
import os
import sys
import time
from collections import Counter

import torch
from program_check import check
from program_draw import draw
from program_shrink import shrink
from ranks import close_pools


def report(outcome):
    # With double quotes inside, the program can go between single ones in a shell.
    program = repr(outcome.fields).replace("'", '"')
    return f"{outcome.problem}\nTo run it again: random_programs.py --replay '{program}'"


def failures(seed, programs, counts, shrink_seconds=120):
    """Yields a report for each program that fails, and adds what ran to `counts`."""
    for index in range(programs):
        outcome = check(draw(f"{seed}/{index}"))
        fields = outcome.fields
        counts["programs"] += 1
        counts["compared with FSDP2"] += outcome.ran_fsdp2
        counts["refused steps and clips"] += outcome.refusals
        counts[f"mesh {fields['mesh']} on {fields['transport']}"] += 1
        counts.update(f"call {name}" for name, _ in fields["calls"])
        if outcome.problem:
            shrunk = shrink(outcome, check, shrink_seconds)
            yield f"Program {index} of seed {seed}: {report(shrunk)}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--failures", type=int, default=3, help="stop after so many")
    parser.add_argument("--shrink-seconds", type=float, default=120, help="for each failure")
    parser.add_argument("--replay", type=ast.literal_eval, help="a program from a report")
    args = parser.parse_args()
    torch.set_num_threads(1)
    # The ranks inherit this. With fewer cores than ranks, Gloo's threads otherwise preempt the one
    # whose lock they need, and spin.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if args.replay is not None:
        outcome = check(args.replay)
        print(report(outcome) if outcome.problem else "It passes.")
        return bool(outcome.problem)

    counts, failed, start = Counter(), 0, time.monotonic()
    for failure in failures(args.seed, args.programs, counts, args.shrink_seconds):
        print(failure, end="\n\n", flush=True)
        failed += 1
        if failed == args.failures:
            break
    for name, count in sorted(counts.items()):
        print(f"{count:7}  {name}")
    print(f"{failed} of {counts['programs']} programs failed, in {time.monotonic() - start:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    finally:
        close_pools()

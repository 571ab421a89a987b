"""Compares what the ranks see in a random program with the plain model, and with FSDP2."""

import tempfile
from dataclasses import dataclass

import pytest
from program_fsdp2 import Fsdp2Limits
from program_model import Program
from program_plain import PlainRun
from program_run import run_on_rank
from ranks import pool

# Shrinking runs a program that leaves ranks waiting many times over.
TIMEOUT_SECONDS = 10
_SHARDED = ("weight", "grad", "state dict")


@dataclass
class Outcome:
    fields: dict  # The program as it ran, without the calls that have no one right result.
    problem: str | None = None
    ran_fsdp2: bool = False
    refusals: int = 0


def check(fields, run=run_on_rank):
    """Runs a program. Ranks that raise or hang are replaced, so the next check starts clean."""
    program = Program(**fields)
    plain = PlainRun(program)
    limits = Fsdp2Limits(plain)
    calls, expected = [], []
    for drawn in program.calls:
        if call := plain.defined(*drawn):
            limits.before(*call)
            calls.append(call)
            expected.append(plain.perform(*call))
    outcome = Outcome(fields | {"calls": calls})
    outcome.refusals = sum(seen.get(("refused",), False) for seen in expected)
    program = Program(**outcome.fields)

    traces = {}
    for name in ["shardkit", "FSDP2"] if program.fsdp2 and limits.hold else ["shardkit"]:
        try:
            with tempfile.TemporaryDirectory() as folder:
                traces[name] = pool(program.size, TIMEOUT_SECONDS).run(
                    run, outcome.fields, name == "shardkit", folder, transport=program.transport
                )
            problem = _against_plain(program, traces[name], expected)
        except pytest.fail.Exception as failure:
            problem = f"raised: {failure}"
        if problem:
            outcome.problem = f"{name} {problem}"
            return outcome
    if "FSDP2" in traces:
        outcome.ran_fsdp2 = True
        outcome.problem = _against_fsdp2(program, traces["shardkit"][0], traces["FSDP2"][0])
    return outcome


def _against_plain(program, traces, expected):
    tolerance = 1e-4 if program.float32 else 1e-10
    for index, wanted in enumerate(expected):
        for rank, trace in enumerate(traces):
            for key, value in _share_of(wanted, rank, program.shards):
                found = trace[index].get(key)
                if not _close(found, value, tolerance):
                    return (
                        f"differs in {key[0]}: {key[1:]} on rank {rank} after call {index}, "
                        f"{program.calls[index]}\nexpected {value}\nfound    {found}"
                    )
    return None


def _share_of(seen, rank, shards):
    """A rank's rows of each sharded tensor, and the results of its own batches."""
    for key, value in seen.items():
        if key[0] in _SHARDED and isinstance(value, list):
            rows = -(-len(value) // shards)
            yield key, value[rank % shards * rows :][:rows]
        elif key[0] not in ("output", "input's grad") or key[-1] == rank:
            yield key, value


def _close(found, expected, tolerance):
    if found == expected:
        return True
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return all(_close(a, b, tolerance) for a, b in zip(found, expected, strict=True))
    if isinstance(found, float) and isinstance(expected, float):
        return abs(found - expected) <= tolerance * (1 + abs(expected))
    return False


def _against_fsdp2(program, ours, theirs):
    """Both have the plain model's numbers. That leaves which weights a forward leaves unsharded."""
    for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        for key in other:
            if key[0] == "unsharded" and not set(other[key]) <= set(mine[key]):
                return (
                    f"shardkit shows other weights: in call {index}, {program.calls[index]}, "
                    f"{mine[key]} are unsharded, and in FSDP2 {other[key]}"
                )
    return None

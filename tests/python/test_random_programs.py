"""The short form of `random_programs.py`, and proof that it finds and shrinks a fault."""

import functools
from collections import Counter

import pytest
import torch.distributed as dist
from program_check import check
from program_run import run_on_rank
from program_shrink import shrink
from random_programs import failures

TRAINING = {
    "mesh": (3,),
    "transport": "shm",
    "blocks": {"a": {"unused": True}, "b": {"unit": "listed"}},
    "optimizer": "shardkit AdamW",
    "calls": 2 * [("backward", {"routes": ["ab", "b"]}), ("step", {}), ("zero_grad", {})],
}


def test_random_programs_match_the_plain_model_and_fsdp2():
    counts = Counter()
    if failure := next(failures(0, 200, counts, shrink_seconds=30), None):
        pytest.fail(failure, pytrace=False)
    assert counts["compared with FSDP2"] >= 5
    assert counts["refused steps and clips"] >= 5


def keeping_gradients(fields, *args):
    calls = [("reshard", {}) if call[0] == "zero_grad" else call for call in fields["calls"]]
    return run_on_rank(fields | {"calls": calls}, *args)


def test_a_wrong_result_is_shrunk_to_the_calls_that_cause_it():
    faulty = functools.partial(check, run=keeping_gradients)
    shrunk = shrink(faulty(TRAINING), faulty)
    assert shrunk.problem.startswith("shardkit differs in grad")
    assert shrunk.fields == {"calls": [("backward", {}), ("zero_grad", {})]}


def losing_a_rank(*args):
    if dist.get_rank() == 1:
        raise RuntimeError("the others wait for this rank")
    return run_on_rank(*args)


def test_a_program_that_leaves_ranks_waiting_does_not_affect_the_next():
    assert "the others wait for this rank" in check(TRAINING, run=losing_a_rank).problem
    assert check(TRAINING).problem is None


@pytest.mark.parametrize("transport", ["shm", "c10d"])
def test_a_tied_weight_stays_unsharded_though_some_ranks_call_its_owner_last(transport):
    backward = ("backward", {"routes": ["b", "bba", "aba"], "read_in_loss": "b"})
    tied = {
        "transport": transport,
        "blocks": {"a": {}, "b": {"reshard": False}},
        "ties": [("blocks.b.up.weight", "blocks.a.up.weight")],
        "calls": 2 * [backward, ("step", {}), ("zero_grad", {})],
    }
    assert check(TRAINING | tied).problem is None

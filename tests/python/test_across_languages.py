import os
import subprocess
from pathlib import Path

import torch
from ranks import pool
from saved_states import assert_same, train, weights, wrap
from torch import nn

from shardkit.checkpoint import load, save

BUILD = Path(__file__).resolve().parents[2] / "build" / "release"


def make_run(how, seed, **options):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)), how)
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), **options),
        "step": 0,
    }


def begin(how, steps, path):
    run = make_run(how, 0, lr=0.05, betas=(0.8, 0.9))
    train(run["model"], run["optimizer"], range(steps))
    save({**run, "step": steps}, checkpoint_id=path)
    return [weight.numpy() for weight in weights(run["model"])]


def finish(path):
    run = make_run("shardkit", 1)
    load(run, checkpoint_id=path)
    train(run["model"], run["optimizer"], range(run["step"], 6))
    return [weight.numpy() for weight in weights(run["model"])]


def test_a_run_passes_from_python_to_cpp_and_back(tmp_path):
    program = BUILD / "tests" / "engine" / "engine_tests"
    assert program.exists(), "`make test` builds the C++ half"
    pool(3).run(begin, "shardkit", 2, tmp_path / "python")
    tool = BUILD / "bin" / "shardkit"
    subprocess.run(
        [tool, "run", "-n", "2", program, "--gtest_filter=Checkpoint.TakesOverFromPython"],
        env={**os.environ, "SHARDKIT_TEST_HANDOVER": str(tmp_path)},
        check=True,
        timeout=120,
    )
    found = pool(3).run(finish, tmp_path / "cpp")[0]
    expected = begin("plain", 6, tmp_path / "unbroken")
    assert_same([*map(torch.from_numpy, found)], [*map(torch.from_numpy, expected)], 1e-5)

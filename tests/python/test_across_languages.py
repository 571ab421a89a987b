import os
import subprocess
from pathlib import Path

import torch
from ranks import pool
from saved_states import assert_same, train, weights, wrap
from torch import nn

import shardkit
from shardkit.checkpoint import load, save

BUILD = Path(__file__).resolve().parents[2] / "build" / "release"


OPTIONS = {
    "AdamW": {"betas": (0.8, 0.9)},
    "Muon": {"momentum": 0.8, "ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 3},
}
TOLERANCES = {"AdamW": 1e-5, "Muon": 2e-3}  # Muon iterates in bfloat16.


def make_run(name, how, seed, **options):
    torch.manual_seed(seed)
    bias = name != "Muon"
    model = wrap(nn.Sequential(nn.Linear(5, 7, bias), nn.Tanh(), nn.Linear(7, 2, bias)), how)
    optimizers = shardkit.optim if (name, how) == ("Muon", "shardkit") else torch.optim
    optimizer = getattr(optimizers, name)(model.parameters(), **options)
    return {"model": model, "optimizer": optimizer, "step": 0}


def begin(name, how, steps, path):
    run = make_run(name, how, 0, lr=0.05, **OPTIONS[name])
    train(run["model"], run["optimizer"], range(steps))
    save({**run, "step": steps}, checkpoint_id=path)
    return [weight.numpy() for weight in weights(run["model"])]


def finish(name, path):
    run = make_run(name, "shardkit", 1)
    load(run, checkpoint_id=path)
    train(run["model"], run["optimizer"], range(run["step"], 6))
    return [weight.numpy() for weight in weights(run["model"])]


def test_a_run_passes_from_python_to_cpp_and_back(tmp_path):
    program = BUILD / "tests" / "engine" / "engine_tests"
    assert program.exists(), "`make test` builds the C++ half"
    for name in OPTIONS:
        pool(3).run(begin, name, "shardkit", 2, tmp_path / f"python-{name}")
    tool = BUILD / "bin" / "shardkit"
    subprocess.run(
        [tool, "run", "-n", "2", program, "--gtest_filter=Checkpoint.TakesOverFromPython"],
        env={**os.environ, "SHARDKIT_TEST_HANDOVER": str(tmp_path)},
        check=True,
        timeout=120,
    )
    for name, tolerance in TOLERANCES.items():
        found = pool(3).run(finish, name, tmp_path / f"cpp-{name}")[0]
        expected = begin(name, "plain", 6, tmp_path / f"unbroken-{name}")
        assert_same([*map(torch.from_numpy, found)], [*map(torch.from_numpy, expected)], tolerance)

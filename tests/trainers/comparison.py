"""Runs a job with stock PyTorch, under the drop-in, and again from that run's checkpoint."""

import os
import shutil

import pytest
import torch
from launcher import launch

STEPS, SAVED_AT = 4, 2

#: For the cases that only `make test-trainers` runs.
in_full_run = pytest.mark.skipif(
    os.environ.get("SHARDKIT_ALL_TRAINERS") != "1", reason="make test-trainers runs it"
)


def cases(always, **others):
    """Test parameters. The first of them is part of `make test`."""
    marked = [pytest.param(case, id=name, marks=in_full_run) for name, case in others.items()]
    return pytest.mark.parametrize("case", [pytest.param(always[1], id=always[0]), *marked])


def compare(job, folder, checkpoint, read_export, *, stock=None, tolerance=1e-4, **case):
    """A job returns its losses and gradient norms by step, and the engine's reductions.

    `stock` changes the arguments of stock PyTorch's run, where that cannot run the case on CPUs.
    """
    expected = launch(job, folder / "stock", **(case | (stock or {})))
    unbroken = launch(job, folder / "unbroken", dropin=True, **case)
    saved, copied = folder / "unbroken" / checkpoint, folder / "resumed" / checkpoint
    copied.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if saved.is_dir() else shutil.copy)(saved, copied)
    resumed = launch(job, folder / "resumed", dropin=True, resume=checkpoint, **case)

    assert not any(rank["reductions"] for rank in expected)
    assert all(rank["reductions"] for rank in (*unbroken, *resumed))
    # Under a pipeline only the last rank has the loss.
    steps = expected[-1]["steps"]
    assert list(steps) == list(range(1, STEPS + 1))
    assert len(set(steps.values())) == STEPS
    assert all(norm > 0 for _, norm in steps.values())
    torch.testing.assert_close(unbroken[-1]["steps"], steps, rtol=tolerance, atol=tolerance / 10)
    later = {step: values for step, values in unbroken[-1]["steps"].items() if step > SAVED_AT}
    torch.testing.assert_close(resumed[-1]["steps"], later, rtol=1e-6, atol=1e-7)

    exports = [read_export(folder / run) for run in ("stock", "unbroken", "resumed")]
    assert exports[0]
    torch.testing.assert_close(exports[2], exports[1], rtol=0, atol=0)
    # Adam turns the rounding of a gradient that is nearly zero into a step of full size.
    assert exports[1].keys() == exports[0].keys()
    for name, tensor in exports[0].items():
        assert exports[1][name].dtype == tensor.dtype, name
        assert (exports[1][name].float() - tensor.float()).abs().mean() < tolerance / 10, name

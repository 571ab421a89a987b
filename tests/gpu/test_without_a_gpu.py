"""Keeps the GPU's tests and benchmark in working order, by running them without one."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result


def test_the_accelerator_tests():
    script = Path(__file__).with_name("on_device.py")
    result = run(ROOT / ".venv/bin/shardkit", "run", "-n", "2", sys.executable, script, "checking")
    assert "Ran 6 tests" in result.stderr


def test_the_benchmark():
    script = Path(__file__).with_name("step.py")
    sizes = ["--layers=2", "--width=32", "--vocabulary=11", "--tokens=4", "--rounds=1"]
    result = run(
        ROOT / ".venv/bin/shardkit", "run", "-n", "2", sys.executable, script, "checking", *sizes
    )
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == ["FSDP2", "shardkit"]


def test_one_process_stands_for_a_rank_of_eight():
    options = ["--device=cpu", "--layers=2", "--rounds=1"]
    output = run(sys.executable, ROOT / "benchmarks/host_overhead.py", *options).stdout
    assert [line.split()[0] for line in output.splitlines()[-3:]] == ["floor", "c10d", "fsdp2"]


def test_a_step_with_clipping_under_the_fake_process_group():
    script = """
import torch, shardkit.fsdp, shardkit.optim
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
model = shardkit.fsdp.fully_shard(torch.nn.Linear(4, 16))
model(torch.ones(4)).sum().backward()
shardkit.optim.clip_grad_norm_(model.parameters(), 1.0)
print(*model.weight.grad.to_local().shape)
"""
    assert run(sys.executable, "-c", script).stdout == "2 4\n"

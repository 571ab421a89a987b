"""Keeps the GPU's tests and benchmark in working order, by running them on the CPU."""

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
    result = run(ROOT / ".venv/bin/shardkit", "run", "-n", "2", sys.executable, script, "cpu")
    assert "Ran 6 tests" in result.stderr


def test_one_process_stands_for_a_rank_of_eight():
    options = ["--device=cpu", "--layers=2", "--rounds=1"]
    output = run(sys.executable, ROOT / "benchmarks/host_overhead.py", *options).stdout
    assert [line.split()[0] for line in output.splitlines()[-3:]] == ["floor", "c10d", "fsdp2"]

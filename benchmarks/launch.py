"""Builds the benchmarks' programs, and runs them on several ranks."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/release"
TOOL = os.environ.get("SHARDKIT_TOOL", ROOT / ".venv/bin/shardkit")

PYTHON_STEP = [sys.executable, ROOT / "benchmarks/step.py"]
CPP_STEP = [BUILD / "bin/bench_step"]
CPP_MEMORY = [BUILD / "bin/bench_memory"]


def build(targets: list[str]) -> None:
    subprocess.run([ROOT / "scripts/build.sh", "release", *targets], stdout=sys.stderr, check=True)


def _command(program: list, ranks: int, transport: str) -> list[str]:
    variables = ["env", "OMP_NUM_THREADS=1", f"SHARDKIT_TRANSPORT={transport}"]
    return [str(part) for part in (*variables, TOOL, "run", "-n", ranks, *program)]


def run_printing(program: list, ranks: int, transport: str, stdout: int | None = None) -> None:
    subprocess.run(_command(program, ranks, transport), stdout=stdout, check=True)


def run_on_limited_link(program: list, job: dict, rate: str) -> dict:
    """Two ranks in a network namespace whose loopback carries `rate`. Making it takes root."""
    shape = f"tc qdisc add dev lo root tbf rate {rate} burst 1mb latency 100ms"
    inside = ["unshare", "--net", "sh", "-c", f'ip link set lo up && {shape} && exec "$@"', "sh"]
    command = [*inside, "env", "GLOO_SOCKET_IFNAME=lo", *_command(program, 2, "c10d")]
    return json.loads(subprocess.check_output([*command, json.dumps(job)]))


@contextmanager
def _started(program: list, ranks: int, job: dict, transport: str) -> Iterator[subprocess.Popen]:
    command = _command([*program, json.dumps(job)], ranks, transport)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        try:
            yield launcher
        except BaseException:
            launcher.terminate()
            raise
    if launcher.returncode != 0:
        raise subprocess.CalledProcessError(launcher.returncode, command)


def run_ranks(program: list, ranks: int, job: dict, transport: str = "auto") -> dict:
    with _started(program, ranks, job, transport) as launcher:
        output = launcher.stdout.read()
    return json.loads(output)


def _children(parent: int) -> list[Path]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended.
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == parent:
                children.append(process)
    return children


def _proportional_set_size(process: Path) -> int:
    with suppress(OSError):
        for line in (process / "smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return 1024 * int(line.split()[1])
    return 0


def peak_memory(program: list, ranks: int, job: dict) -> tuple[int, dict]:
    """The highest sum of the ranks' proportional set sizes, from start to exit, and their result.

    The kernel keeps no peak of that measure, so it is sampled.
    """
    peak = 0
    processes: list[Path] = []
    with _started(program, ranks, job, "auto") as launcher:
        while launcher.poll() is None:
            if len(processes) <= ranks:  # The launcher also has a small watchdog.
                processes = _children(launcher.pid)
            peak = max(peak, sum(map(_proportional_set_size, processes)))
            time.sleep(0.02)
        output = launcher.stdout.read()
    return peak, json.loads(output)

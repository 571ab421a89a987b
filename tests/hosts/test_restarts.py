"""Workers that two torchrun agents have restarted meet again, and go on as one process would."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys

import pytest
import torch
import train
from hosts import ROOT, TOOL, wait_until

from shardkit import checkpoint

STEPS = 2


class Job:
    """Agents on loopback, whose workers run whichever command was set last."""

    def __init__(self, folder):
        self.folder, self.agents = folder, []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def set_worker(self, command, then_stay=False):
        """A worker that stays is like one that is blocked: its agent sees nothing wrong."""
        note = 'echo "$$ $TORCHELASTIC_RESTART_COUNT $WORLD_SIZE" >> "$NOTES"'
        lines = ["set -e", shlex.join(map(str, command)), note]
        script = self.folder / "next.sh"
        script.write_text("\n".join([*lines, "exec sleep 600" if then_stay else ""]))
        script.rename(self.folder / "worker.sh")

    def add_agent(self, nodes, workers, variables):
        number = len(self.agents)
        command = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
        command += [f"--nnodes={nodes}", f"--nproc-per-node={workers}", "--rdzv-backend=c10d"]
        command += [f"--rdzv-endpoint=127.0.0.1:{self.port}", "--local-addr=127.0.0.1"]
        command += [f"--rdzv-conf=is_host={number == 0},last_call_timeout=1"]
        command += ["--no-python", "sh", self.folder / "worker.sh"]
        notes = self.folder / f"notes{number}"
        notes.touch()
        own = {"NOTES": str(notes), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        environment = os.environ | own | {"SHARDKIT_TIMEOUT": "60"} | variables
        with (self.folder / f"log{number}").open("w") as log:
            self.agents.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def workers(self, agent):
        """The process id, restart count and world size of each whose command has succeeded."""
        lines = (self.folder / f"notes{agent}").read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    def logs(self):
        return "\n".join(path.read_text() for path in sorted(self.folder.glob("log*")))

    def wait_for_workers(self, count):
        def done():
            return sum(len(self.workers(agent)) for agent in range(len(self.agents)))

        wait_until(lambda: done() == count or any(agent.poll() for agent in self.agents))
        assert done() == count, self.logs()

    def close(self):
        for agent in self.agents:
            agent.terminate()
        for agent in self.agents:
            # One that is just leaving may miss the signal, and wait five minutes for the others.
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(5)
            agent.kill()
            agent.wait()


class InCpp:
    PROGRAM = (ROOT / "build/release/bin/train_gpt", __file__, "--sample=0")
    SHAPE = ("--layers=1", "--heads=2", "--context=8", "--batch=5", "--width=16")

    def begin(self, folder, steps=STEPS):
        return [*self.PROGRAM, *self.SHAPE, f"--steps={steps}", f"--save={folder}"]

    def go_on(self, folder):
        return [*self.PROGRAM, f"--resume={folder}", f"--steps={2 * STEPS}", f"--save={folder}"]

    def check(self, folder):
        subprocess.run(self.begin(f"{folder}-alone", 2 * STEPS), check=True)
        subprocess.run([TOOL, "diff", folder, f"{folder}-alone", "--tolerance=1e-3"], check=True)


class InPython:
    def begin(self, folder):
        return [sys.executable, train.__file__, folder, STEPS]

    go_on = begin

    def check(self, folder):
        plain = train.make()
        optimizer = train.make_optimizer(plain)
        for step in range(2 * STEPS):
            train.train_step(plain, optimizer, step)
        found = checkpoint.read(folder, ["model"])["model"]
        torch.testing.assert_close(found, dict(plain.state_dict()))


# In a store that outlives the workers, PyTorch's own Gloo group would dial the addresses of the
# dead ones. It either waits until its first collective, or gets a store of its own.
SAME_STORE = {"TORCH_GLOO_LAZY_INIT": "1", "SHARDKIT_TRANSPORT": "c10d"}
NEW_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


@pytest.fixture
def job(tmp_path):
    made = Job(tmp_path)
    yield made
    made.close()


@pytest.mark.parametrize(
    ("program", "variables"),
    [(InCpp(), {"SHARDKIT_TRANSPORT": "c10d"}), (InPython(), SAME_STORE), (InPython(), NEW_STORE)],
    ids=["cpp", "python", "python in a new store"],
)
def test_only_one_agent_loses_its_worker(job, tmp_path, program, variables):
    job.set_worker(program.begin(tmp_path / "run"), then_stay=True)
    for _ in range(2):
        job.add_agent("2", 1, variables)
    job.wait_for_workers(2)

    job.set_worker(program.go_on(tmp_path / "run"))
    os.kill(job.workers(1)[0][0], signal.SIGKILL)
    job.wait_for_workers(4)
    assert [job.workers(agent)[1][1] for agent in range(2)] == [0, 1]
    program.check(tmp_path / "run")


@pytest.mark.parametrize("program", [InCpp(), InPython()], ids=["cpp", "python"])
def test_an_agent_joins_a_running_job(job, tmp_path, program):
    # With the store that outlives the workers, torchrun itself cannot take in a new agent.
    job.set_worker(program.begin(tmp_path / "run"), then_stay=True)
    job.add_agent("1:2", 2, NEW_STORE)
    job.wait_for_workers(2)

    job.set_worker(program.go_on(tmp_path / "run"))
    job.add_agent("1:2", 2, NEW_STORE)
    job.wait_for_workers(6)
    assert [worker[1:] for worker in job.workers(0)] == [(0, 2), (0, 2), (0, 4), (0, 4)]
    program.check(tmp_path / "run")

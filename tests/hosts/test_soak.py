"""A job that snapshots every step, under real agents and seeded faults.

SHARDKIT_SOAK_FAULTS=50 gives the long form; with `-s` it prints how many steps were repeated.
"""

import collections
import contextlib
import glob
import importlib.util
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from cluster import cluster
from hosts import ROOT, TOOL

from shardkit import checkpoint

WORKER = ROOT / "build/release/tests/hosts/soak_worker"
KINDS = ["kill", "lose a host", "flip a bit", "kill in a resume", "freeze", "kill in a save"]


class Soak:
    def __init__(self, job):
        self.job, self.draw = job, random.Random(int(os.environ.get("SHARDKIT_SOAK_SEED", "0")))
        (job.folder / "events").touch()

    def events(self):
        lines = (self.job.folder / "events").read_text().split("\n")[:-1]
        return [(event, *map(int, numbers)) for event, *numbers in map(str.split, lines)]

    def count(self, wanted):
        return sum(event == wanted for event, *_ in self.events())

    def wait(self, condition, poll=0.01):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.job.logs()
            time.sleep(poll)

    def signal(self, host, number):
        with contextlib.suppress(ProcessLookupError, TypeError):  # It may have failed already.
            os.kill(self.job.worker(host), number)

    def strike(self, kind):
        """Returns once the job has resumed again."""
        job, host, resumes = self.job, self.draw.choice(self.job.hosts), self.count("resumed")
        time.sleep(self.draw.uniform(0.05, 0.4))
        if kind == "kill in a save":
            self.wait(lambda: glob.glob("run/*/*.pending", root_dir=job.folder), poll=0.001)
        if kind == "lose a host":
            job.lose(host)
            job.start_agent(host)
        elif kind == "freeze":
            frozen, others = job.worker(host), [job.worker(h) for h in job.hosts if h is not host]
            os.kill(frozen, signal.SIGSTOP)
            self.wait(lambda: not any(Path(f"/proc/{pid}").exists() for pid in others))
            self.signal(host, signal.SIGCONT)
        elif kind == "flip a bit":
            for each in job.hosts:
                self.signal(each, signal.SIGSTOP)
            with (job.folder / "events").open("a") as events:
                events.write("flipped 0\n")
            self.flip_a_bit(self.draw.choice(sorted(job.local(host).glob("*/*-[01]"))))
            for each in job.hosts:
                self.signal(each, signal.SIGKILL)
        else:
            starts = self.count("resuming")
            self.signal(host, signal.SIGKILL)
            if kind == "kill in a resume":
                self.wait(lambda: self.count("resuming") > starts, poll=0.002)
                time.sleep(self.draw.uniform(0, 0.02))
                self.signal(self.draw.choice(job.hosts), signal.SIGKILL)
                time.sleep(0.5)
                resumes = self.count("resumed")
        self.wait(lambda: self.count("resumed") > resumes)

    def flip_a_bit(self, path):
        with path.open("r+b") as file:
            offset = self.draw.randrange(path.stat().st_size)
            (byte,) = os.pread(file.fileno(), 1, offset)
            os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)

    def tally(self):
        """Each resume must take the newest step of which the hosts held every rank's part. That is
        at least the one before the last whose snapshot returned."""
        outcomes, held = collections.Counter(), collections.defaultdict(set)
        sure = finished = copied = flipped = 0
        for event, step, *more in self.events():
            if event == "holds":
                held[step, more[0]].add(more[1])
            elif event == "finished":
                finished = step
                held.clear()
            elif event == "copied":
                sure, copied = copied, step
            elif event == "flipped":
                flipped = True
            elif event == "resumed" and finished > 0:
                covered = max(number for (number, _), ranks in held.items() if len(ranks) == 3)
                assert sure <= step <= covered and (step == covered or flipped), (step, held)
                outcomes["at most one repeated" if finished - step <= 1 else "an older step"] += 1
                sure, finished, copied, flipped = step, step, step, False
                held.clear()
        return outcomes


def test_after_many_faults_the_weights_are_those_of_an_unbroken_run(tmp_path):
    faults = int(os.environ.get("SHARDKIT_SOAK_FAULTS", len(KINDS)))
    with cluster(tmp_path, 3, WORKER, tmp_path) as job:
        soak = Soak(job)
        soak.wait(lambda: soak.count("copied") > 2)
        for fault in range(faults):
            soak.strike(KINDS[fault % len(KINDS)])
        (tmp_path / "last").write_text("0")
        soak.wait(lambda: soak.count("ended"))
    steps = soak.events()[-1][1]
    print(f"{faults} faults in {steps} steps: {dict(soak.tally())}")
    assert not list(tmp_path.glob("local*/*"))

    (calm := tmp_path / "calm").mkdir()
    (calm / "last").write_text(str(steps))
    variables = os.environ | {"SHARDKIT_TRANSPORT": "c10d", "OMP_NUM_THREADS": "1"}
    subprocess.run([TOOL, "run", "-n", "3", WORKER, calm, calm], check=True, env=variables)
    subprocess.run([TOOL, "diff", tmp_path / "result", calm / "result"], check=True)


def test_the_example_goes_on_after_losing_a_host_for_good(tmp_path):
    script, steps = ROOT / "examples/survive.py", 300
    command = (Path(sys.executable), script, f"--steps={steps}", tmp_path / "run")
    with cluster(tmp_path, "2:3", *command) as job:
        Soak(job).wait(lambda: "step 50 on 3 ranks" in job.logs())
        job.lose(job.hosts[0])
        output = "".join(host.finish() for host in job.hosts[1:])
    assert "from the snapshots" in output and f"step {steps} on 2 ranks" in output

    spec = importlib.util.spec_from_file_location("survive", script)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    model, batches = example.make_model(), example.Batches()
    optimizer = example.make_optimizer(model)
    for _ in range(steps):
        example.train_step(model, optimizer, batches.next())
    found = checkpoint.read(tmp_path / f"run/step-{steps}", "model")["model"]
    torch.testing.assert_close(found, dict(model.state_dict()))

"""Two hosts, made of network namespaces that a virtual cable joins. They share the file system."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOL = ROOT / ".venv/bin/shardkit"
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


def family(pid):
    """A process and all that descend from it."""
    found = [pid]
    for member in found:
        for children in Path(f"/proc/{member}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, children.read_text().split())
    return found


class Host:
    def __init__(self, number, logs):
        self.number = number
        self.log = logs / f"host{number}.log"
        self.launcher = None
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        self.pid = self._holder.pid
        ours = os.readlink("/proc/self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{self.pid}/ns/net") != ours)
        self._inside = ["nsenter", "--target", str(self.pid), "--net"]
        self.ip("link set lo up")

    def ip(self, command):
        subprocess.run([*self._inside, "ip", *command.split()], check=True)

    def bytes_sent(self, link="cable"):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if f"{link}:" in line)

    def torchrun(self, hosts, *command, **environment):
        """Starts this host's two ranks."""
        options = [f"--nnodes={hosts}", f"--node-rank={self.number}", "--nproc-per-node=2"]
        options += [f"--master-addr={ADDRESSES[0] if hosts > 1 else '127.0.0.1'}", "--no-python"]
        # No name here has an address that the other host can reach.
        interface = {"GLOO_SOCKET_IFNAME": "cable" if hosts > 1 else "lo"}
        torchrun = [sys.executable, "-m", "torch.distributed.run", *options, "--"]
        self.start(*torchrun, *command, **interface | environment)

    def start(self, *command, **environment):
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(
                [*self._inside, *map(str, command)],
                stdout=log,
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
            )

    def finish(self, failing=False):
        status = self.launcher.wait(120)
        output = self.log.read_text()
        assert (status != 0) == failing, output
        return output

    def signal(self, number):
        if self.launcher is not None and self.launcher.poll() is None:
            for pid in family(self.launcher.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def close(self):
        self.signal(signal.SIGKILL)
        self._holder.kill()
        for process in filter(None, (self.launcher, self._holder)):
            process.wait()


def skip_without_namespaces():
    allowed = subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False)
    if allowed.returncode != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces takes root and iproute2")


@contextlib.contextmanager
def two_hosts(logs):
    skip_without_namespaces()
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(contextlib.closing(Host(n, logs))) for n in range(2)]
        hosts[0].ip(f"link add name cable type veth peer name cable netns {hosts[1].pid}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.ip(f"address add {address}/24 dev cable")
            host.ip("link set cable up")
        yield hosts

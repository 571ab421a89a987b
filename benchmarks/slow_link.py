"""Two hosts, made of network namespaces, with a delay on the link between them.

This process carries the packets, so that the kernel needs no netem. Making them takes root.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

ADDRESSES = ("10.78.0.1", "10.78.0.2")
MTU = 65000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


@contextlib.contextmanager
def _host(address: str) -> Iterator[tuple[list[str], int]]:
    """Yields the command that runs a program there, and the descriptor of its end of the link."""
    with contextlib.ExitStack() as stack:
        script = "echo; read -r _"  # It holds the namespace until its input is closed.
        holder = subprocess.Popen(
            ["unshare", "--net", "bash", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(holder)
        if not holder.stdout.readline():
            raise OSError("cannot make a network namespace; that takes root")
        inside = ["nsenter", "--target", str(holder.pid), "--net"]
        link = _open_link(holder.pid)
        stack.callback(os.close, link)
        for command in (
            "link set lo up",
            f"address add {address}/24 dev slow",
            f"link set slow mtu {MTU} txqueuelen 10000 up",
        ):
            subprocess.run([*inside, "ip", *command.split()], check=True)
        yield inside, link


def _open_link(pid: int) -> int:
    """A TUN device is made in the namespace of the thread that opens the file."""

    def open_there() -> int:
        with open(f"/proc/{pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
        link = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(link, TUNSETIFF, struct.pack("16sH", b"slow", IFF_TUN | IFF_NO_PI))
        return link

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(open_there).result()


def _carry(ends: list[int], delay: float, done: threading.Event) -> None:
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while not done.is_set():
        pause = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else 0.1
        for end in select.select(ends, [], [], pause)[0]:
            with contextlib.suppress(BlockingIOError):
                while True:
                    packet = os.read(end, MTU)
                    on_the_way.append((time.monotonic() + delay, sum(ends) - end, packet))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(*on_the_way.popleft()[1:])


def run_across_link(program: list, job: dict, delay: float) -> dict:
    """One rank on each host. A packet takes `delay` seconds in each direction."""
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(_host(address)) for address in ADDRESSES]
        done = threading.Event()
        carrier = threading.Thread(target=_carry, args=([end for _, end in hosts], delay, done))
        carrier.start()
        stack.callback(carrier.join)
        stack.callback(done.set)
        env = os.environ | {
            "MASTER_ADDR": ADDRESSES[0],
            "MASTER_PORT": "29500",
            "WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "slow",
            "OMP_NUM_THREADS": "1",
        }
        ranks = []
        for rank, (inside, _) in enumerate(hosts):
            command = [*inside, *map(str, program), json.dumps(job)]
            process = subprocess.Popen(
                command, env=env | {"RANK": str(rank)}, stdout=subprocess.PIPE
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        output = ranks[0].stdout.read()
        for process in ranks:
            if process.wait() != 0:
                raise subprocess.CalledProcessError(process.returncode, process.args)
        return json.loads(output)

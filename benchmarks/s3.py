"""Times saves and loads on two ranks against a MinIO on the same cores, in a network namespace.

The floor moves as many bytes to or from one object a rank, with no signing, checksums or commit:
over one connection or several, straight from and to the tensors, whichever is fastest. DCP goes
through s3fs. For the comparison with it, a relay holds each request back for 20 ms.
"""

import argparse
import contextlib
import fcntl
import http.client
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint import STATES, make_state, on_ranks, race, say

from shardkit import checkpoint

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/s3"))
import minio

DELAY_SECONDS = 0.02


def relay(pid: int) -> None:
    """The first bytes that a client sends after an answer begin a request."""

    def carry(source: socket.socket, target: socket.socket, idle: threading.Event, asks: bool):
        out, into = os.pipe()
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 20)
        with contextlib.suppress(OSError):
            while size := os.splice(source.fileno(), into, 1 << 20):
                if asks and idle.is_set():
                    time.sleep(DELAY_SECONDS)
                idle.clear() if asks else idle.set()
                while size:
                    size -= os.splice(out, target.fileno(), size)
            target.shutdown(socket.SHUT_WR)
        os.close(out), os.close(into)

    minio.join_namespace(pid)
    with socket.create_server(("127.0.0.1", minio.PROXY_PORT), backlog=256) as listener:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", minio.PORT))
            idle = threading.Event()
            idle.set()
            for source, target in (ends, ends[::-1]):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                arguments = source, target, idle, source is ends[0]
                threading.Thread(target=carry, args=arguments, daemon=True).start()


def transfer_plainly(method: str, tensors: list[torch.Tensor], connections: int) -> None:
    def transfer(part: int) -> None:
        arrays = [memoryview(t.numpy()).cast("B") for t in tensors[part::connections]]
        path = f"/{minio.BUCKET}/floor/{dist.get_rank()}-{connections}-{part}"
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", minio.PORT)) as server:
            if method == "PUT":
                server.request(method, path, arrays, {"Content-Length": sum(map(len, arrays))})
            else:
                server.request(method, path)
            answer = server.getresponse()
            assert answer.status == http.client.OK, answer.read()
            for array in arrays if method == "GET" else ():
                assert answer.readinto(array) == len(array)

    with ThreadPoolExecutor(connections) as threads:
        list(threads.map(transfer, range(connections)))


def open_the_floors_prefix() -> None:
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:PutObject"]}
    rule["Resource"] = [f"arn:aws:s3:::{minio.BUCKET}/floor/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    fsspec.filesystem("s3").call_s3("put_bucket_policy", Bucket=minio.BUCKET, Policy=policy)


def time_state(name: str, delayed: bool, rounds: int) -> None:
    state = make_state(name)
    tensors = [tensor.to_local() for tensor in state.values()]
    sums = [tensor.sum() for tensor in tensors]

    def check_and_clear() -> None:
        assert [tensor.sum() for tensor in tensors] == sums
        for tensor in tensors:
            tensor.zero_()

    for operation, method in (("save", "PUT"), ("load", "GET")):

        def through(library, operation=operation):
            url = f"s3://{minio.BUCKET}/{name}/{library.__name__}"
            getattr(library, operation)(state, checkpoint_id=url)
            return check_and_clear if operation == "load" else None

        contenders = {"shardkit": lambda: through(checkpoint)}
        if delayed:
            contenders["DCP"] = lambda: through(dcp)
        for count in () if delayed else (1, 4):
            contenders[f"plain x{count}"] = lambda m=method, c=count: transfer_plainly(
                m, tensors, c
            )
        times = race(contenders, rounds)
        line = ", ".join(f"{contender} {ms:.0f} ms" for contender, ms in times.items())
        ours = times.pop("shardkit")
        if delayed:
            say(f"{name} {operation}, delayed: {line}; {times['DCP'] / ours:.1f}x (target: 3x)")
        else:
            ratio = ours / min(times.values())
            say(f"{name} {operation}: {line}; {ratio:.2f}x the floor (target: 1.25x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=["floor", *STATES], default=["floor", *STATES]
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if reason := minio.why_not_possible():
        return print(f"not run: {reason}")

    def time_part(part: str) -> None:
        delayed = part != "floor"
        os.environ.update(minio.environment(minio.PROXY_PORT if delayed else minio.PORT))
        if not delayed:
            open_the_floors_prefix()
        time_state(part if delayed else "large", delayed, options.rounds)

    with tempfile.TemporaryDirectory() as folder, minio.Minio(folder) as server:
        relaying = multiprocessing.get_context("fork").Process(target=relay, args=(server.pid,))
        relaying.start()
        try:
            minio.enter(server.pid)
            for part in options.parts:
                on_ranks(lambda _, part=part: time_part(part))
        finally:
            relaying.kill()


if __name__ == "__main__":
    main()

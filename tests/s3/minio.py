"""A real MinIO in a network namespace of its own, so that a client there reaches nothing else."""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build/minio/bin/minio"
PORT, PROXY_PORT = 9000, 9001
KEY, SECRET = "tester", "a-secret-of-the-tests"
BUCKET = "bucket"


def environment(port=PORT):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def is_inherited(name):
    return not name.startswith("AWS_") and not name.lower().endswith("_proxy")


def enter(pid, port=PORT):
    """Moves the calling thread, and those that it starts, and sets this process up as a client."""
    join_namespace(pid)
    for name in [name for name in os.environ if not is_inherited(name)]:
        del os.environ[name]
    os.environ.update(environment(port))


def join_namespace(pid):
    with open(f"/proc/{pid}/ns/net", "rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
            raise OSError(ctypes.get_errno(), "setns")


def why_not_possible():
    if not PROGRAM.exists():
        return "MinIO is missing; `scripts/setup.sh minio` installs it with micromamba"
    try:
        subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return "making a network namespace takes root and iproute2"
    return None


class Minio(contextlib.AbstractContextManager):
    """It serves TLS if `folder`/certs has public.crt and private.key."""

    def __init__(self, folder):
        self._has_tls = Path(folder, "certs", "public.crt").exists()
        (Path(folder) / "data" / BUCKET).mkdir(parents=True)
        command = [PROGRAM, "server", "--quiet", f"--address=127.0.0.1:{PORT}"]
        command += [f"--certs-dir={folder}/certs", f"{folder}/data"]
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off"}
        self._process = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command],
            env={"PATH": os.environ["PATH"]} | {f"MINIO_{k}": v for k, v in settings.items()},
            stdout=sys.stderr,
        )
        self.pid = self._process.pid
        while os.readlink(f"/proc/{self.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        self.inside(self._wait_until_ready)

    def _wait_until_ready(self):
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", PORT)) as s:
                if self._has_tls:
                    return  # Clients wait out the rest of its start by themselves.
                s.sendall(b"GET /minio/health/cluster HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
                if b" 200 " in s.recv(64):
                    return
            time.sleep(0.05)
        self.__exit__()
        raise RuntimeError("MinIO did not start")

    def inside(self, function, *arguments):
        """Calls it on a thread in the namespace."""
        with ThreadPoolExecutor(1, initializer=join_namespace, initargs=(self.pid,)) as thread:
            return thread.submit(function, *arguments).result()

    def start(self, *command, port=PORT, **settings):
        """A client in the namespace. A setting of None is taken away."""
        inherited = {name: value for name, value in os.environ.items() if is_inherited(name)}
        variables = inherited | environment(port) | settings
        return subprocess.Popen(
            ["nsenter", "--target", str(self.pid), "--net", *map(str, command)],
            env={name: str(value) for name, value in variables.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

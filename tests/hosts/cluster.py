"""Three hosts, each with a torchrun agent and a local folder, and a fourth for the rendezvous."""

import contextlib
import shutil
import signal
import sys
from pathlib import Path

from hosts import Host, family, skip_without_namespaces

_STORE = """
import time, torch.distributed as dist
store = dist.TCPStore("10.78.0.9", 29400, is_master=True, wait_for_workers=False)
time.sleep(1e6)
"""
_RENDEZVOUS = "is_host=0,last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=5"


class Cluster:
    def __init__(self, hosts, folder, nodes, command):
        self.hosts, self.folder, self._nodes, self._command = hosts, folder, nodes, command

    def local(self, host):
        return self.folder / f"local{host.number}"

    def start_agent(self, host):
        options = [f"--nnodes={self._nodes}", "--nproc-per-node=1", "--max-restarts=1000"]
        options += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.78.0.9:29400", "--rdzv-id=job"]
        options += [f"--rdzv-conf={_RENDEZVOUS}", f"--local-addr=10.78.0.{host.number + 1}"]
        host.start(
            *(sys.executable, "-m", "torch.distributed.run", *options, "--no-python"),
            *self._command,
            self.local(host),
            GLOO_SOCKET_IFNAME="cable",
            SHARDKIT_TRANSPORT="c10d",
            SHARDKIT_TIMEOUT="8",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )

    def worker(self, host):
        """Its process id, if it is running."""
        for pid in family(host.launcher.pid)[1:]:
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(bytes(self._command[0])):
                    return pid
        return None

    def lose(self, host):
        host.signal(signal.SIGKILL)
        host.launcher.wait()
        shutil.rmtree(self.local(host), ignore_errors=True)

    def logs(self):
        return "\n".join(host.log.read_text()[-3000:] for host in self.hosts)


@contextlib.contextmanager
def cluster(folder, nodes, *command):
    """Each worker gets its host's local folder as a last argument."""
    skip_without_namespaces()
    with contextlib.ExitStack() as stack:
        *hosts, hub = (stack.enter_context(contextlib.closing(Host(n, folder))) for n in range(4))
        for line in (
            "link add hub type bridge",
            "address add 10.78.0.9/24 dev hub",
            "link set hub up",
        ):
            hub.ip(line)
        for host in hosts:
            hub.ip(f"link add name port{host.number} type veth peer name cable netns {host.pid}")
            hub.ip(f"link set port{host.number} master hub up")
            host.ip(f"address add 10.78.0.{host.number + 1}/24 dev cable")
            host.ip("link set cable up")
        hub.start(sys.executable, "-c", _STORE)
        made = Cluster(hosts, folder, nodes, command)
        for host in hosts:
            made.start_agent(host)
        yield made

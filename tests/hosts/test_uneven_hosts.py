"""The C++ front's tests on hosts of unlike sizes, where ranks use shared memory and Gloo together.

The hosts differ only in their names, which is enough to keep them from sharing memory.
"""

import os
import subprocess

from hosts import ROOT, TOOL, skip_without_namespaces


def test_the_engine_on_a_host_of_four_ranks_and_one_of_two():
    skip_without_namespaces()
    on_its_host = 'hostname "host$((RANK / 4))" && exec "$0"'
    command = [TOOL, "run", "-n", "6", "unshare", "--uts"]
    command += ["sh", "-c", on_its_host, ROOT / "build/release/tests/engine/engine_tests"]
    settings = {"SHARDKIT_TRANSPORT": "auto", "SHARDKIT_TIMEOUT": "60", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=os.environ | settings | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)

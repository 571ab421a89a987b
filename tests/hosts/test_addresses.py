"""Ranks on two hosts find addresses that the other can reach, with no interface named for Gloo."""

import sys

import pytest
from hosts import ADDRESSES, ROOT, two_hosts

GPT = [ROOT / "build/release/bin/train_gpt", __file__, "--sample=0", "--steps=2", "--layers=1"]

IN_A_FILE_STORE = """
import os, sys
import torch.distributed as dist
from shardkit import checkpoint

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
checkpoint.save({f"from{rank}": rank}, checkpoint_id=f"{sys.argv[1]}/run")
assert checkpoint.read(f"{sys.argv[1]}/run") == {"from0": 0, "from1": 1}
"""


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as made:
        yield made


def run_one_rank_each(hosts, command, masters=(ADDRESSES[0],) * 2, **variables):
    variables |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "", "SHARDKIT_TIMEOUT": "30"}
    for host, master in zip(hosts, masters, strict=True):
        host.start(*command, RANK=str(host.number), MASTER_ADDR=master, **variables)
    for host in hosts:
        host.finish()


def test_the_masters_name_is_a_loopback_address_on_the_master(hosts):
    # A decoy comes first among the master's addresses, so that only the route can tell.
    hosts[0].ip("address flush dev cable")
    hosts[0].ip("address add 10.99.0.1/24 dev cable")
    hosts[0].ip(f"address add {ADDRESSES[0]}/24 dev cable")
    run_one_rank_each(hosts, [*GPT, "--width=16"], masters=("127.0.1.1", ADDRESSES[0]))


def test_a_store_in_a_file_names_no_host(hosts, tmp_path):
    # PyTorch's own group would listen on loopback, and is not used.
    command = [sys.executable, "-c", IN_A_FILE_STORE, tmp_path]
    run_one_rank_each(hosts, command, TORCH_GLOO_LAZY_INIT="1")


@pytest.mark.parametrize("names", ["ib,fa", "=fast", "^cable"])
def test_the_interface_that_is_named_for_nccl_carries_the_weights(hosts, names):
    hosts[0].ip(f"link add name fast type veth peer name fast netns {hosts[1].pid}")
    for host in hosts:
        host.ip(f"address add 10.78.0.{host.number + 1}/24 dev fast")
        host.ip("link set fast up")
    run_one_rank_each(hosts, [*GPT, "--width=64"], NCCL_SOCKET_IFNAME=names)
    assert hosts[0].bytes_sent("fast") > 10 * hosts[0].bytes_sent("cable")

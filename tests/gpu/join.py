"""Starts a rank on a GPU, or on the checking device in its place."""

import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "device"))


def join_ranks(device):
    os.environ["SHARDKIT_TRANSPORT"] = "c10d"
    backend = "gloo"
    if device == "checking":
        checking_device = importlib.import_module("checking_device")
        checking_device.install()
        backend = checking_device.BACKEND
    elif device == "cuda":
        gpus, rank = torch.cuda.device_count(), int(os.environ["LOCAL_RANK"])
        if gpus < int(os.environ["WORLD_SIZE"]):
            # NCCL refuses two ranks on one GPU of one host. As two hosts, they use sockets.
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        torch.cuda.set_device(rank % gpus)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend)

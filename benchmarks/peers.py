"""Parts of the contenders of step.py that are neither shardkit nor FSDP2."""

import os
import socket
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import torch
import torch.distributed as dist
from gpt import next_byte_loss


def zero3_step(model: torch.nn.Module, learning_rate: float):
    """DeepSpeed's ZeRO-3. As FSDP2 does, it frees each block's weights after forward."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    warnings.filterwarnings("ignore", ".*is deprecated", FutureWarning)  # At each of its calls.
    bucket = 4_000_000
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 10_000,
        },
    }
    with redirect_stdout(sys.stderr):  # It logs there, and the result must be alone.
        import deepspeed

        optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(windows: torch.Tensor) -> torch.Tensor:
        loss = next_byte_loss(engine, windows)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def socket_exchange(shard_bytes: int):
    """What a step sends between two ranks, two gathers and a reduction, over TCP on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = [server.getsockname()]
        dist.broadcast_object_list(address)
        link = socket.create_connection(address[0]) if dist.get_rank() else server.accept()[0]
    outgoing, incoming = bytearray(b"x") * shard_bytes, bytearray(b"x") * shard_bytes
    sender = ThreadPoolExecutor(1)

    def exchange() -> None:
        for _ in range(3):
            sent = sender.submit(link.sendall, outgoing)
            if link.recv_into(incoming, shard_bytes, socket.MSG_WAITALL) != shard_bytes:
                raise ConnectionError("the other rank has gone")
            sent.result()

    return exchange

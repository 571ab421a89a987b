import functools
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, pool
from saved_states import Net, assert_same, mesh_of, train, wrap
from torch.distributed.tensor import Shard, distribute_tensor

import shardkit
from shardkit.checkpoint import PerRank, StorageReader, convert, load, read, save
from shardkit.fsdp import fully_shard

on = functools.partial(on_ranks, transports=("auto",))
SAMPLES = Path(__file__).parents[1] / "data" / "checkpoints"


def blank(value):
    if isinstance(value, dict):
        return {key: blank(item) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return None
    zeros = torch.zeros_like(value)
    return (
        distribute_tensor(zeros, mesh_of(), [Shard(0)], src_data_rank=None)
        if value.dim()
        else zeros
    )


@on(1, 2, 3)
def test_pytorchs_checkpoints_load_on_any_number_of_ranks():
    folders = sorted(SAMPLES.glob("*/checkpoint"))
    assert len(folders) == 4
    for folder in folders:
        expected = torch.load(folder.parent / "expected.pt")
        state = blank(expected)
        load(state, checkpoint_id=folder)
        assert_same(state, expected)


@on(3)
def test_stock_dcp_reads_ours_directly_and_converted(tmp_path):
    def run(seed):
        model = wrap(Net(seed), "fsdp2")
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / (seed + 1))
        train(model, optimizer, [seed])
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": seed}

    saved, rank = run(0), dist.get_rank()
    save({**saved, "own": PerRank(rank)}, checkpoint_id=tmp_path / "ours")
    state = {**run(1), "own": None}
    dcp.load(state, storage_reader=StorageReader(tmp_path / "ours"))
    assert_same(state, {**saved, "own": rank})

    if rank == 0:
        convert(tmp_path / "ours", tmp_path / "dcp", format="dcp", exclude=["own"])
    dist.barrier()
    state = run(1)
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    assert_same(state, saved)


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Trap()}, tmp_path / "file.pt")
    with pytest.raises(shardkit.Error, match="mkdir"):
        read(tmp_path / "file.pt", allow_pickle=True)
    assert not (tmp_path / "ran").exists()


def train_published_weights(folder, path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh_of())
    load(model, checkpoint_id=folder)
    tokens = torch.arange(8)[None]
    before = model(tokens, labels=tokens)
    before.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    save({"model": model}, checkpoint_id=path)
    with torch.no_grad():
        return before.logits.detach().numpy(), model(tokens).logits.numpy()


def test_published_weights_load_train_and_go_back(tmp_path):
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    found = pool(2).run(train_published_weights, folder, tmp_path / "ours")[1]
    convert(tmp_path / "ours", tmp_path / "out", format="safetensors", strip_prefix="model")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path / "out")
    for logits, source in zip(found, (folder, tmp_path / "out"), strict=True):
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        assert_same(torch.from_numpy(logits), model(torch.arange(8)[None]).logits, 1e-4)
    assert abs(found[0] - found[1]).max() > 0.01

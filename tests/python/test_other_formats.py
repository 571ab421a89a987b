import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_default, on_ranks, pool
from safetensors.torch import save_file
from saved_states import Net, assert_same, mesh_of, train, wrap
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import shardkit
from shardkit.checkpoint import PerRank, StorageReader, convert, load, read, save
from shardkit.checkpoint.state_dict import get_state_dict
from shardkit.fsdp import fully_shard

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


@on_default(1, 2, 3)
def test_pytorchs_checkpoints_load_on_any_number_of_ranks():
    folders = sorted(SAMPLES.glob("*/checkpoint"))
    assert len(folders) == 4
    for folder in folders:
        expected = torch.load(folder.parent / "expected.pt")
        state = blank(expected)
        load(state, checkpoint_id=folder)
        assert_same(state, expected)


@on_default(3)
def test_fsdp1s_checkpoint_fills_a_fresh_optimizer():
    folder = SAMPLES / "fsdp1-2.14"
    model = wrap(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)), "shardkit")
    optimizer = torch.optim.AdamW(model.parameters())
    load({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "checkpoint")
    expected = torch.load(folder / "expected.pt")
    assert_same(list(get_state_dict(model, optimizer)), [expected["model"], expected["optimizer"]])


@on_default(3)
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


@on_default(3)
def test_safetensors_and_torch_save_files_are_resharded(tmp_path):
    state = {f"layer.{i}": torch.arange(35.0).view(7, 5) + i for i in range(3)}
    columns = {k: distribute_tensor(v, mesh_of(), [Shard(1)]) for k, v in state.items()}
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "shards"), save_distributed=True)
    dcp.save(columns, storage_writer=writer)
    files = {key: 1 + position % 2 for position, key in enumerate(state)}
    if dist.get_rank() == 0:
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "hub"), fqn_to_index_mapping=files)
        dcp.save(state, storage_writer=writer, no_dist=True)
        save_file(state, tmp_path / "one.safetensors")
        torch.save(state, tmp_path / "one.pt")
    dist.barrier()
    assert (tmp_path / "hub" / "model.safetensors.index.json").exists()
    for name in ("shards", "hub", "one.safetensors", "one.pt"):
        rows = blank(state)
        load(rows, checkpoint_id=tmp_path / name)
        assert_same(rows, state)


@on_default(3)
def test_sharded_safetensors_without_the_last_rank_are_not_read_as_smaller_tensors(tmp_path):
    state = {"weight": torch.arange(30.0).view(6, 5)}
    rows = {"weight": distribute_tensor(state["weight"], mesh_of(), [Shard(0)])}
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    dcp.save(rows, storage_writer=writer)
    rows = blank(state)
    load(rows, checkpoint_id=tmp_path)
    assert_same(rows, state)
    dist.barrier()
    if dist.get_rank() != 0:
        return
    (tmp_path / "shards.json").write_text('{"ranks": 3}')
    assert_same(read(tmp_path), state)
    (tmp_path / "shards.json").unlink()
    max(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(shardkit.Error, match="may have lost its last ranks"):
        read(tmp_path)
    with pytest.raises(dcp.CheckpointException, match="may have lost its last ranks"):
        planner = dcp.default_planner._EmptyStateDictLoadPlanner()
        dcp.state_dict_loader._load_state_dict(
            {}, StorageReader(tmp_path), no_dist=True, planner=planner
        )
    with pytest.raises(shardkit.Error, match=r"is \[4, 5\] in"):
        load({"weight": torch.zeros(6, 5)}, checkpoint_id=tmp_path, no_dist=True)


def tiny_gpt2():
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=10, n_head=2, vocab_size=31, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("how", ["plain", "fsdp2", "shardkit"])
@on_ranks(3)
def test_a_model_on_the_meta_device_takes_a_tied_weight_saved_under_one_name(how, tmp_path):
    published, tokens = tiny_gpt2(), torch.arange(5)[None]
    if dist.get_rank() == 0:
        published.save_pretrained(tmp_path)
    dist.barrier()
    assert "lm_head.weight" not in read(tmp_path)
    with torch.device("meta"):
        model = tiny_gpt2()
    load(wrap(model, how), checkpoint_id=tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(model(tokens).logits, published(tokens).logits, 1e-5)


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

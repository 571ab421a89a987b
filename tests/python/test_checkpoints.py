import collections
import fractions
import math
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_default, on_ranks, pool
from saved_states import Holder, Net, assert_same, mesh_of, train, weights, wrap
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkit
from shardkit.checkpoint import PerRank, async_save, load, read, save
from shardkit.checkpoint.state_dict import get_model_state_dict
from shardkit.fsdp import fully_shard


def test_plain_values_keep_their_types(tmp_path):
    values = {
        "numbers": [True, -(2**100), 2**63, math.inf, -0.0, 1e-320, 2 + 3j, None],
        "text": ("", "\ud800", b"\x00\xff", bytearray(b"x")),
        "sets": [{1, (2, "a")}, frozenset({b"b"})],
        "keys": {1: "a", (2, 3): "b", None: "c", 1.5: {}, torch.int8: []},
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 0])],
        "numpy": [np.float32(0.1), np.float64(2), np.bool_(True), np.str_("é")],
        "collections": [collections.Counter({3: 1}), collections.deque([1, 2], maxlen=5)],
    }
    arrays = [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5)]
    save({**values, "arrays": arrays}, checkpoint_id=tmp_path)
    found = read(tmp_path)
    for a, b in zip(found.pop("arrays"), arrays, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
    assert repr(found["numbers"]) == repr(values["numbers"])
    assert [type(item) for item in found["collections"]] == [collections.Counter, collections.deque]
    found["collections"][0] = collections.Counter(found["collections"][0])
    assert_same(found, values)
    assert read(tmp_path, ["text", "numbers.1"]) == {"text": values["text"], "numbers.1": -(2**100)}


def test_other_objects_need_pickle_at_both_ends(tmp_path):
    state = {"config": {"ratio": fractions.Fraction(1, 3)}, "x": torch.ones(2)}
    with pytest.raises(shardkit.Error, match=r'"config.ratio" is a fractions.Fraction'):
        save(state, checkpoint_id=tmp_path)
    save(state, checkpoint_id=tmp_path, allow_pickle=True)
    wanted = {"config": None, "x": torch.zeros(2)}
    with pytest.raises(shardkit.Error, match=r'"config.ratio" is a pickled object'):
        load(wanted, checkpoint_id=tmp_path)
    assert wanted["x"].sum() == 0
    assert_same(read(tmp_path, allow_pickle=True), state)
    with pytest.raises(shardkit.Error, match=r'"x" is a sparse'):
        save({"x": torch.eye(2).to_sparse()}, checkpoint_id=tmp_path)


def test_lists_and_a_statefuls_state_come_back_whole(tmp_path):
    saved = {"a": torch.ones(4), 7: [torch.ones(1), torch.full((1,), 2.0)], "new": {"b": 1}}
    save(
        {"list": [torch.ones(2), torch.ones(3), 5], "object": Holder(saved)}, checkpoint_id=tmp_path
    )
    first = torch.zeros(2)
    holder = Holder({"a": torch.zeros(1), 7: [torch.zeros(1)] * 2, "stale": 0})
    wanted = {"list": [first], "object": holder}
    load(wanted, checkpoint_id=tmp_path)
    assert wanted["list"][0] is first
    assert_same(wanted["list"], [torch.ones(2), torch.ones(3), 5])
    assert_same(holder.state, saved)


@pytest.mark.parametrize("saver", [save, dcp.save])
@on_ranks(2)
def test_modules_optimizers_and_schedulers_are_given_as_they_are(saver, tmp_path):
    def run(seed):
        model = wrap(Net(seed), "shardkit")
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"optimizer": optimizer, "model": model, "scheduler": scheduler}

    state, resumed = run(0), run(1)
    train(state["model"], state["optimizer"], range(2))
    state["scheduler"].step()
    saver(state, checkpoint_id=tmp_path)
    load(resumed, checkpoint_id=tmp_path)
    for key, value in state.items():
        assert_same(resumed[key].state_dict(), value.state_dict())
    assert type(resumed["scheduler"].milestones) is collections.Counter


@on_default(3)
def test_every_misfit_is_listed_before_anything_is_written(tmp_path):
    save({"model": wrap(Net(0), "shardkit"), "other": 1}, checkpoint_id=tmp_path)
    wider = wrap(Net(1, width=8), "shardkit")
    before = weights(wider)
    for model in (wider, Holder(dict(get_model_state_dict(wider)))):
        only_here = {"absent": torch.zeros(1)} if dist.get_rank() == 2 else {}
        with pytest.raises(shardkit.Error) as caught:
            load({"model": model, "step": 0, **only_here}, checkpoint_id=tmp_path)
        for text in (
            '"model.first.bias" is [7]',
            '"model.wrappers.0.0.weight"',
            '"step"',
            '"absent"',
        ):
            assert text in str(caught.value)
        assert_same(weights(wider), before)


def test_an_empty_mapping_that_was_never_saved_is_missing(tmp_path):
    save({"optimizer": {"lr": 1}}, checkpoint_id=tmp_path)
    for wanted in ({}, Holder({})):
        with pytest.raises(shardkit.Error, match='"optimiser" is not in'):
            load({"optimiser": wanted}, checkpoint_id=tmp_path)


def test_paths_of_any_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value, path in enumerate(["été 1/run/", Path("été 1/run"), tmp_path / "./été 1//run"]):
        save({"x": torch.tensor(value)}, checkpoint_id=path)
        assert read(f"{tmp_path}/été 1/run/")["x"] == value
    with pytest.raises(shardkit.Error, match=r'"été 2": it does not exist'):
        read("été 2")


def test_threads_may_save_and_load_at_once(tmp_path):
    def work(thread):
        for step in range(20):
            state = {f"x{i}": torch.full((thread + 1,), step) for i in range(20 * thread + 1)}
            (save, async_save)[step % 2](state, checkpoint_id=tmp_path / str(thread))
            assert_same(read(tmp_path / str(thread)), state)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_a_narrowing_load_warns_with_the_names(tmp_path):
    save({"a": torch.ones(2, 3), "b": torch.ones(2), "c": torch.ones(2)}, checkpoint_id=tmp_path)
    wanted = {
        "a": torch.zeros(3, 2).bfloat16().t(),
        "b": torch.zeros(2).double(),
        "c": torch.empty(2, device="meta"),
    }
    with pytest.warns(UserWarning, match=r'float32 to bfloat16 in "a"$'):
        load(wanted, checkpoint_id=tmp_path)
    assert all(tensor.eq(1).all() for tensor in wanted.values())


@on_default(3)
def test_values_that_differ_by_rank(tmp_path):
    rank = dist.get_rank()
    for value in (rank, torch.tensor([rank])):
        with pytest.raises(shardkit.Error, match=r'"a.b".*PerRank'):
            save({"a": {"b": value}}, checkpoint_id=tmp_path)
    with pytest.raises(shardkit.Error, match=r"rank 1: .*object"):
        save({"a": object() if rank == 1 else 0}, checkpoint_id=tmp_path)

    for ignoring in (True, False):
        experts = Net(0)
        experts.unused.bias.data += rank
        if ignoring:
            fully_shard(experts, mesh=mesh_of(), ignored_params={experts.unused.bias})
        with pytest.raises(shardkit.Error, match=r'"model.unused.bias".*PerRank'):
            save({"model": experts}, checkpoint_id=tmp_path)

    norm = nn.BatchNorm1d(2)
    norm.running_mean += rank + 1
    net = Net(0)
    net.scale += rank
    state = {
        "deep": {"er": {f"only{rank}": torch.ones(rank)}},
        "norm": norm.state_dict(),
        "net": net,
    }
    save(state, checkpoint_id=tmp_path)
    found = read(tmp_path)
    assert_same(found["deep"]["er"], {f"only{r}": torch.ones(r) for r in range(3)})
    assert_same(found["norm"]["running_mean"], torch.ones(2))
    assert_same(found["net"]["scale"], Net(0).scale)


def save_own(path):
    rank = dist.get_rank()
    save({"own": PerRank({"rank": rank, "data": torch.ones(rank)})}, checkpoint_id=path)


def load_own(path, warning):
    own = PerRank({"rank": "fresh"})
    if warning:
        with pytest.warns(UserWarning, match=f'"own" was saved for each of 2 ranks.*{warning}'):
            load({"own": own}, checkpoint_id=path)
    else:
        load({"own": own}, checkpoint_id=path)
    return own.value["rank"], len(own.value.get("data", ()))


def test_per_rank_values_on_the_same_and_other_world_sizes(tmp_path):
    pool(2).run(save_own, tmp_path)
    assert pool(2).run(load_own, tmp_path, None) == [(0, 0), (1, 1)]
    assert pool(3).run(load_own, tmp_path, "new ranks keep") == [(0, 0), (1, 1), ("fresh", 0)]
    assert pool(1).run(load_own, tmp_path, "not loaded") == [(0, 0)]


@on_default(2)
def test_each_rank_gets_its_own_generator_back(tmp_path):
    generator = torch.Generator().manual_seed(dist.get_rank())
    state = {"random": PerRank(generator)}
    save(state, checkpoint_id=tmp_path)
    drawn = torch.rand(3, generator=generator)
    load(state, checkpoint_id=tmp_path)
    assert state["random"].value is generator
    assert_same(torch.rand(3, generator=generator), drawn)


def rows_of(values):
    return distribute_tensor(values, mesh_of(), [Shard(0)], src_data_rank=None)


def matrices():
    return {str(i): torch.arange(1001.0 * 257).view(1001, 257) + i for i in range(4)}


def save_rows(path):
    save({key: rows_of(values) for key, values in matrices().items()}, checkpoint_id=path)


def share_of_bytes_read(path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    state = {key: rows_of(torch.zeros_like(values)) for key, values in matrices().items()}
    load({}, checkpoint_id=path)  # Whatever a first load imports is not the checkpoint's.
    before = bytes_read()
    load(state, checkpoint_id=path)
    share = (bytes_read() - before) / sum(rows.to_local().nbytes for rows in state.values())
    assert_same(state, matrices())
    return share


def test_a_resharded_load_reads_little_more_than_it_needs(tmp_path):
    pool(2).run(save_rows, tmp_path)
    assert all(1 <= share <= 1.1 for share in pool(3).run(share_of_bytes_read, tmp_path))


@on_default(4)
def test_dtensors_pass_between_any_placements(tmp_path):
    values, grid = torch.arange(77.0).view(11, 7), mesh_of(2, 2)
    choices = [
        [Shard(0), Shard(1)],
        [Shard(1), Shard(1)],
        [Replicate(), Shard(0)],
        [_StridedShard(0, split_factor=2), Shard(0)],
        [Replicate(), _StridedShard(1, split_factor=3)],
        [Partial(), Shard(0)],
    ]

    def place(tensor, placements):
        if not placements[0].is_partial():
            return distribute_tensor(tensor, grid, placements, src_data_rank=None)
        rows = distribute_tensor(tensor / 2, grid, [Replicate(), Shard(0)]).to_local()
        return DTensor.from_local(rows, grid, placements, shape=tensor.shape, stride=(7, 1))

    save({str(i): place(values, p) for i, p in enumerate(choices)}, checkpoint_id=tmp_path)
    assert_same(list(read(tmp_path).values()), [values] * len(choices))
    for placements in choices:
        wanted = {"0": place(torch.zeros(11, 7), placements)}
        load(wanted, checkpoint_id=tmp_path)
        if placements[0].is_partial():
            assert_same(wanted["0"], values)
        else:
            assert_same(wanted["0"].to_local(), place(values, placements).to_local())


@on_default(2)
def test_a_file_too_large_on_one_rank_is_raised_on_all(tmp_path):
    def state(value):
        return {"x": distribute_tensor(torch.full((100_000,), value), mesh_of(), [Shard(0)])}

    save(state(1.0), storage_writer=dcp.FileSystemWriter(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    newer = state(2.0)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    with pytest.raises(Exception, match=r"rank 1: .*File too large"):
        save(newer, checkpoint_id=tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    load(newer, storage_reader=dcp.FileSystemReader(tmp_path))
    assert_same(newer, state(1.0))


def test_a_tensor_of_ones_own_rank_is_filled_where_it_is(tmp_path):
    save({"x": PerRank(torch.ones(3))}, checkpoint_id=tmp_path)
    wider = torch.zeros(3, dtype=torch.float64)
    load({"x": PerRank(wider)}, checkpoint_id=tmp_path)
    assert wider.eq(1).all()
    with pytest.raises(shardkit.Error, match=r"is \[3\] in .* but \[4\] here"):
        load({"x": PerRank(torch.zeros(4))}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["direct", "staged"])
@on_default(2)
def test_damage_is_named_on_every_rank(dtype, tmp_path):
    state = {"x": distribute_tensor(torch.ones(10_000), mesh_of(), [Shard(0)])}
    save(state, checkpoint_id=tmp_path)
    file = max(tmp_path.glob("*.safetensors"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    for damaged in (data[:-1], data):
        dist.barrier()
        if dist.get_rank() == 0:
            file.write_bytes(damaged)
        dist.barrier()
        state["x"] = torch.zeros_like(state["x"], dtype=dtype)
        with pytest.raises(shardkit.Error, match=file.name) as caught:
            load(state, checkpoint_id=tmp_path)
        assert '"x"' in str(caught.value)
        assert not state["x"].to_local().any()

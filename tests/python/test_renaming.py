"""Loading into a model that differs from the one that was saved."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_default
from saved_states import assert_go_on_alike, assert_same, train, weights, wrap
from torch import nn

import shardkit
from shardkit.checkpoint import load, read, save


class Chain(nn.Module):
    def __init__(self, seed, *names):
        super().__init__()
        torch.manual_seed(seed)
        for name in names:
            self.add_module(name, nn.Linear(5, 5))

    def forward(self, x):
        for layer in self.children():
            x = layer(x).tanh()
        return x


def run_of(seed, *names):
    model = wrap(Chain(seed, *names), "shardkit")
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


@on_default(3)
def test_a_function_renames_weights_and_optimizer_state(tmp_path):
    old, new = run_of(0, "stem", "old"), run_of(1, "stem", "new")
    train(*old.values(), range(2))
    save(old, checkpoint_id=tmp_path)
    assert load(new, checkpoint_id=tmp_path, rename=lambda key: key.replace("old", "new")) is None
    assert_go_on_alike([*old.values()], [*new.values()])


@on_default(2)
def test_a_prefix_that_is_added_keeps_the_optimizers_state(tmp_path):
    old = run_of(0, "a", "b")
    train(*old.values(), range(2))
    save(old, checkpoint_id=tmp_path)
    model = wrap(nn.Sequential(Chain(1, "a", "b")), "shardkit")
    new = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    load(
        new,
        checkpoint_id=tmp_path,
        rename={"model": "model.0", "optimizer.state": "optimizer.state.0"},
    )
    assert_go_on_alike([*old.values()], [*new.values()])


def test_another_view_of_a_loaded_tensor_is_still_missing(tmp_path):
    save({"a": torch.ones(4)}, checkpoint_id=tmp_path, no_dist=True)
    both = torch.zeros(4, 2)
    with pytest.raises(shardkit.Error, match='"b" is not in'):
        load({"a": both.view(-1)[:4], "b": both[:, 0]}, checkpoint_id=tmp_path, no_dist=True)


@on_default(2)
def test_a_mapping_replaces_the_longest_prefix(tmp_path):
    old = run_of(0, "a", "b", "ab")
    save({"net": old["model"]}, checkpoint_id=tmp_path)
    new = wrap(nn.Sequential(Chain(1, "b", "a", "ab")), "shardkit")
    load(new, checkpoint_id=tmp_path, rename={"net.": "0.", "net.a": "0.b", "net.b": "0.a"})
    assert_same(weights(new), weights(old["model"]))


@on_default(2)
def test_a_load_that_is_not_strict_lists_what_it_left(tmp_path):
    old, new = run_of(0, "stem", "head"), run_of(1, "stem", "other")
    save(
        {"model": old["model"], "step": 3, "of0": 1, "of1": [torch.ones(1)]}, checkpoint_id=tmp_path
    )
    before = weights(new["model"])
    rank = dist.get_rank()
    state = {"model": new["model"], f"of{rank}": None, f"absent{rank}": 7}
    missing, unexpected = load(state, checkpoint_id=tmp_path, strict=False)
    assert sorted(missing) == ["absent0", "absent1", "model.other.bias", "model.other.weight"]
    assert unexpected == ["model.head.weight", "model.head.bias", "step"]
    assert_same(weights(new["model"]), weights(old["model"])[:2] + before[2:])
    assert state[f"absent{rank}"] == 7


def test_a_head_of_another_size_is_an_error_until_it_is_left_out(tmp_path):
    old, new = (nn.Sequential(nn.Linear(2, 3), nn.Linear(3, size)) for size in (4, 5))
    save(old, checkpoint_id=tmp_path, no_dist=True)
    options = {"checkpoint_id": tmp_path, "no_dist": True, "strict": False}
    with pytest.raises(shardkit.Error, match=r'"1.weight" is \[4, 3\]'):
        load(new, **options)
    result = load(new, rename=lambda key: None if key.startswith("1.") else key, **options)
    assert result == (["1.weight", "1.bias"], [])
    assert_same(new[0].weight, old[0].weight)


@pytest.mark.parametrize(
    ("rename", "reason"),
    [
        (lambda key: "a", 'gives "a" and "b" the key "a"'),
        (lambda key: 3, "expected a key or None"),
        (lambda key: {}[key], "KeyError"),
        ({"a": ""}, "an empty key"),
        ({"a": "m"}, 'a value and a mapping the key "m"'),
        ({"m.l.0": "c"}, 'cannot move "m.l.0" by itself'),
    ],
)
def test_a_bad_renaming_changes_nothing(tmp_path, rename, reason):
    save(
        {"a": torch.ones(2), "b": torch.ones(2), "m": {"l": [torch.ones(2)]}},
        checkpoint_id=tmp_path,
        no_dist=True,
    )
    state = {"a": torch.zeros(2)}
    with pytest.raises(shardkit.Error, match=reason):
        load(state, checkpoint_id=tmp_path, no_dist=True, rename=rename)
    assert state["a"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("saved", "wanted", "hint"),
    [
        (
            ["bert.a.weight", "bert.b.weight"],
            ["a.weight", "b.weight"],
            '{"bert.": ""} would find 2',
        ),
        (["a.weight", "b.weight"], ["model.a.weight", "model.b.weight"], '{"": "model."} would'),
        (["encoder.norm.gamma"], ["encoder.norm.gama"], 'it has "encoder.norm.gamma"$'),
        (["something"], ["other"], '"$'),
    ],
)
def test_an_error_for_missing_keys_suggests_near_ones(tmp_path, saved, wanted, hint):
    save({key: torch.ones(1) for key in saved}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(shardkit.Error, match=hint) as raised:
        load({key: torch.ones(1) for key in wanted}, checkpoint_id=tmp_path, no_dist=True)
    assert ("it has" in str(raised.value)) == (saved != ["something"])


def test_other_urls_go_through_fsspec():
    state = {"model": nn.Linear(2, 3), "step": 4}
    save(state, checkpoint_id="memory://run", no_dist=True)
    fresh = {"model": nn.Linear(2, 3), "step": 0}
    load(fresh, checkpoint_id="memory://run", no_dist=True)
    assert_same([fresh["model"].weight, fresh["step"]], [state["model"].weight, 4])
    with pytest.raises(shardkit.Error, match="s3:// URL"):
        read("memory://run")

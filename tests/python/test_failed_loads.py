"""A load, or a setter, that fails changes nothing."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_default, on_ranks
from saved_states import Holder, Net, adamw, assert_go_on_alike, assert_same, train, whole, wrap
from torch import nn

import shardkit
from shardkit import checkpoint
from shardkit.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)


def trained(seed, width=7):
    model = wrap(Net(seed, width), "shardkit")
    run = model, torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))
    train(*run, range(seed + 1))
    return run


def named(run):
    return {"model": run[0], "optimizer": run[1]}


@pytest.mark.parametrize("save", [checkpoint.save, dcp.save], ids=["ours", "dcp"])
@on_ranks(3)
def test_damage_in_one_ranks_file_changes_no_rank(save, tmp_path):
    save(named(trained(0, 20_000)), checkpoint_id=tmp_path)
    if dist.get_rank() == 0:
        file = max([*tmp_path.glob("*.safetensors"), *tmp_path.glob("*.distcp")])
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    dist.barrier()
    run = trained(1, 20_000)
    with pytest.raises(shardkit.Error, match=r"rank 2: "):
        checkpoint.load(named(run), checkpoint_id=tmp_path)
    assert_go_on_alike(run, trained(1, 20_000))


def test_a_dtype_that_cannot_be_converted_changes_no_other_tensor(tmp_path):
    packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    checkpoint.save({"a": torch.ones(2), "b": packed}, checkpoint_id=tmp_path)
    state = {"a": torch.zeros(2), "b": torch.zeros(2)}
    with pytest.raises(shardkit.Error, match="Float4"):
        checkpoint.load(state, checkpoint_id=tmp_path)
    assert not state["a"].any()


class Loader:
    """Refuses, on one rank and half-way through, a position beyond its data."""

    def __init__(self, position, length):
        self.state, self.length = {"position": position, "seen": [position]}, length

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state.update(state)
        dist.barrier()
        if state["position"] > self.length and dist.get_rank() == 1:
            raise IndexError("the data is shorter")


class Wrapped:
    def __init__(self, model, optimizer):
        self.run = model, optimizer

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self.run), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            *self.run, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("fresh", [False, True])
@on_default(2)
def test_a_load_that_one_ranks_setter_refuses_is_undone(wrapped, fresh, tmp_path):
    def state_of(run, position):
        return {
            "a": Wrapped(*run) if wrapped else named(run),
            "loaders": [Loader(position, 5), Loader(position, 100)],
            "random": torch.Generator().manual_seed(position),
            "step": position,
            "own": checkpoint.PerRank(position),
        }

    def start():
        return adamw("shardkit", 1) if fresh else trained(1)

    checkpoint.save(state_of(trained(0), 9), checkpoint_id=tmp_path)
    state = state_of(run := start(), 2)
    with pytest.raises(shardkit.Error, match="rank 1: IndexError: the data is shorter"):
        checkpoint.load(state, checkpoint_id=tmp_path)
    assert (state["step"], state["own"].value, state["random"].initial_seed()) == (2, 2, 2)
    assert [loader.state for loader in state["loaders"]] == [{"position": 2, "seen": [2]}] * 2
    assert_go_on_alike(run, start())


MODELS = {
    "plain": lambda: nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)),
    "own loader": lambda: nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)),
    "extra state": lambda: nn.Sequential(Net(torch.randint(100, ())), nn.Linear(5, 2)),
}


@pytest.mark.parametrize("broadcast", [False, True])
@on_default(2)
def test_a_state_dict_that_does_not_fit_changes_no_weight(broadcast):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    for make in MODELS.values():
        torch.manual_seed(0)
        given, model = make().state_dict(), wrap(make(), "shardkit")
        given = {k: {"seen": [1]} if isinstance(v, dict) else v + 1 for k, v in given.items()}
        before = copy.deepcopy(whole(get_model_state_dict(model)))
        *others, last = given
        for misfit in (
            {**given, last: torch.zeros(9)},
            {**given, "stray": torch.zeros(1)},
            {key: given[key] for key in others},
        ):
            with pytest.raises(shardkit.Error, match=f"{last}|stray"):
                set_model_state_dict(model, misfit, options=options)
            assert_same(get_model_state_dict(model), before)


@on_default(2)
def test_a_broadcast_that_one_ranks_module_refuses_changes_no_rank():
    def refuse(module, keys):
        if dist.get_rank() == 1:
            raise ValueError("not these weights")

    model = wrap(Net(1), "shardkit")
    model.unused.register_load_state_dict_post_hook(refuse)
    given = {**Net(0).state_dict(), "_extra_state": {"seen": [1]}}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with pytest.raises(shardkit.Error, match="rank 1: ValueError: not these weights"):
        set_model_state_dict(model, given, options=options)
    assert_same(get_model_state_dict(model), Net(1).state_dict())


@pytest.mark.parametrize("kind", [KeyboardInterrupt, LookupError])
def test_a_setters_exception_is_kept(kind, tmp_path):
    class Refusing(Holder):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            if state["position"] == 9:
                raise kind("too far")

    checkpoint.save({"x": torch.ones(2), "data": Holder({"position": 9})}, checkpoint_id=tmp_path)
    state = {"x": torch.zeros(2), "data": Refusing({"position": 2})}
    with pytest.raises((KeyboardInterrupt, shardkit.Error), match="too far") as caught:
        checkpoint.load(state, checkpoint_id=tmp_path)
    assert type(caught.value if kind is KeyboardInterrupt else caught.value.__cause__) is kind
    assert (state["x"].tolist(), state["data"].state) == ([0, 0], {"position": 2})


def test_a_model_stays_on_the_meta_device_if_the_state_does_not_fit():
    with torch.device("meta"):
        model = MODELS["plain"]()
    with pytest.raises(shardkit.Error, match="Missing"):
        set_model_state_dict(model, {"0.weight": torch.ones(5, 3)})
    assert model[0].weight.is_meta


@on_default(2)
def test_an_optimizer_that_does_not_fit_keeps_a_broadcast_from_the_model():
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    other = Net(0)
    weights, moments = get_state_dict(other, torch.optim.SGD(other.parameters()))
    run = trained(1)
    with pytest.raises(shardkit.Error, match="another kind of optimizer"):
        set_state_dict(*run, model_state_dict=weights, optim_state_dict=moments, options=options)
    assert_go_on_alike(run, trained(1))


@pytest.mark.parametrize("flat", [False, True])
@on_default(2)
def test_dcp_cannot_drop_the_moments_through_a_copied_mapping(flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.save(dict(get_optimizer_state_dict(*trained(0), options=options)), checkpoint_id=tmp_path)
    run = adamw("shardkit", 1)
    state = dict(get_optimizer_state_dict(*run, options=options))
    set_optimizer_state_dict(*run, state)
    dcp.load(state, checkpoint_id=tmp_path)
    with pytest.raises(shardkit.Error, match=r"no state was loaded.*shardkit\.checkpoint\.load"):
        set_optimizer_state_dict(*run, state)


@pytest.mark.parametrize("flat", [False, True])
def test_our_own_readers_are_not_taken_for_dcp(flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    stateless = get_optimizer_state_dict(*adamw("plain", 0, lr=0.25), options=options)
    checkpoint.save(stateless, checkpoint_id=tmp_path)
    for how in ("load", "read"):
        run = adamw("plain", 1)
        state = dict(get_optimizer_state_dict(*run, options=options))
        if how == "load":
            checkpoint.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(*run, state if how == "load" else checkpoint.read(tmp_path))
        assert run[1].param_groups[0]["lr"] == 0.25

import copy
import dataclasses
import functools
import gc
import itertools
import pickle
import random
import sys
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict as torch_dicts
from ranks import on_default, on_ranks, pool
from saved_states import (
    Holder,
    Net,
    PeakBytes,
    adamw,
    assert_go_on_alike,
    assert_same,
    mesh_of,
    train,
    weights,
    whole,
    wrap,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullOptimStateDictConfig

import shardkit
import shardkit.optim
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
from shardkit.fsdp import FullyShardedDataParallel as FSDP
from shardkit.fsdp import StateDictType

WRAPPINGS = ("plain", "ddp", "fsdp2", "shardkit", "fsdp1")
FROM_RANK_0 = {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True}


def save(model, optimizer, path, options=None):
    model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
    checkpoint.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=path)


def load(model, optimizer, path, options=None, loader=checkpoint.load):
    model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
    loader({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=path)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=model_state,
        optim_state_dict=optimizer_state,
        options=options,
    )


@on_default(2)
def test_keys_are_the_plain_models_under_any_wrappers():
    plain = Net(0)
    names = [name for name, _ in plain.named_parameters()]
    wrappers = [checkpoint_wrapper, functools.partial(torch.compile, backend="eager")]
    for how, (inner, outer) in itertools.product(WRAPPINGS, itertools.permutations(wrappers)):
        model = Net(0)
        model.wrappers[0] = outer(inner(model.wrappers[0]))
        model = outer(wrap(model, how))
        state, optimizer_state = get_state_dict(model, torch.optim.Adam(model.parameters()))
        assert "scratch" not in state
        assert_same(state, plain.state_dict())
        assert optimizer_state["param_groups"][0]["params"] == names
        set_model_state_dict(model, Net(1).state_dict())
        assert_same(get_model_state_dict(model), Net(1).state_dict())


def test_the_work_grows_in_proportion_to_the_parameters():
    def calls(layers):
        model = nn.Sequential(*(checkpoint_wrapper(nn.Linear(1, 1)) for _ in range(layers)))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1)).backward()
        optimizer.step()
        count = itertools.count()
        sys.setprofile(lambda *_: next(count))
        try:
            weights, state = get_state_dict(model, optimizer)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        finally:
            sys.setprofile(None)
        return next(count)

    assert calls(300) < 10.5 * calls(30)


@on_default(2)
def test_the_layout_is_pytorchs():
    for flat in (False, True):
        model, optimizer = adamw("fsdp2", 0)
        train(model, optimizer, range(2))
        ours = get_state_dict(
            model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat)
        )
        options = torch_dicts.StateDictOptions(flatten_optimizer_state_dict=flat)
        assert_same(list(ours), list(torch_dicts.get_state_dict(model, optimizer, options=options)))


@pytest.mark.parametrize("how", WRAPPINGS)
@on_ranks(3)
def test_the_usual_sequence_restores_exactly_what_was_saved(how, tmp_path):
    warnings.simplefilter("error", UserWarning)
    for flat, form in itertools.product(
        (False, True), ({}, {"full_state_dict": True}, FROM_RANK_0)
    ):
        options = StateDictOptions(flatten_optimizer_state_dict=flat, **form)
        model, optimizer = adamw(how, 0)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        train(model, optimizer, range(2))
        net = getattr(model, "module", model)
        net.notes = {"seen": [torch.ones(2), torch.ones(3)], 4: "grown"}
        save(model, optimizer, tmp_path, options)

        resumed, fresh = adamw(how, 1, lr=0.5)
        resumed(torch.ones(1, 5)).sum().backward()
        load(resumed, fresh, tmp_path, options)
        assert_same(fresh.state_dict(), optimizer.state_dict())
        assert len(fresh.state) == len(list(model.parameters())) - 2
        assert_same(getattr(resumed, "module", resumed).notes, net.notes)
        assert_go_on_alike((model, optimizer), (resumed, fresh))
    warnings.resetwarnings()


@on_default(2)
def test_reading_state_takes_no_step_and_a_stateless_optimizer_round_trips(tmp_path):
    model, optimizer = adamw("shardkit", 0)
    assert get_optimizer_state_dict(model, optimizer)["state"] == {}
    assert not optimizer.state
    assert all(p.grad is None for p in model.parameters())
    assert_go_on_alike((model, optimizer), adamw("shardkit", 0))

    for form in (
        {},
        {"full_state_dict": True},
        {"flatten_optimizer_state_dict": True},
        FROM_RANK_0,
    ):
        save(
            model, torch.optim.SGD(model.parameters(), lr=0.25), tmp_path, StateDictOptions(**form)
        )
        fresh = torch.optim.SGD(model.parameters(), lr=1.0)
        load(model, fresh, tmp_path, StateDictOptions(**form))
        assert (fresh.state, fresh.param_groups[0]["lr"]) == ({}, 0.25)


@on_ranks(2)
def test_a_frozen_parameters_state_comes_back_and_later_state_goes(tmp_path):
    model, optimizer = adamw("fsdp2", 0)
    save(model, optimizer, tmp_path / "before")
    train(model, optimizer, range(2))
    model.first.bias.requires_grad_(False)
    save(model, optimizer, tmp_path / "after")
    resumed, fresh = adamw("fsdp2", 1)
    resumed.first.bias.requires_grad_(False)
    load(resumed, fresh, tmp_path / "after")
    assert_same(fresh.state_dict(), optimizer.state_dict())
    load(resumed, fresh, tmp_path / "before")
    assert not fresh.state

    options = StateDictOptions(ignore_frozen_params=True)
    trainable = get_model_state_dict(resumed, options=options)
    assert Net(0).state_dict().keys() - trainable.keys() == {"first.bias"}
    assert set_model_state_dict(resumed, trainable, options=options) == ([], [])


def test_missing_and_unexpected_keys_are_raised_or_reported():
    model = Net(0)
    state = {**model.state_dict(), "stray": 1, "first.weight.more": 2, "wrappers.0.5.bias": 3}
    del state["wrappers.0.0.bias"]
    with pytest.raises(
        RuntimeError, match=r'(?s)Missing.*"wrappers.0.0.bias".*Unexpected.*"stray"'
    ):
        set_model_state_dict(model, state)
    found = set_model_state_dict(model, state, options=StateDictOptions(strict=False))
    assert found == model.load_state_dict(state, strict=False)

    saved = get_optimizer_state_dict(model, torch.optim.Adam(model.first.parameters()))
    with pytest.raises(shardkit.Error, match=r"unused\.bias.* was not in the saved optimizer"):
        set_optimizer_state_dict(model, torch.optim.Adam(model.parameters()), saved)
    with pytest.raises(shardkit.Error, match="another kind of optimizer"):
        set_optimizer_state_dict(model, torch.optim.SGD(model.first.parameters()), saved)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_modules_that_keep_their_state_in_unusual_ways(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(5, 4)),
            nn.utils.spectral_norm(nn.Linear(4, 4)),
            torch.jit.script(nn.Linear(4, 4)),
            nn.LSTM(4, 3),
        )

    model, loaded, given = map(make, range(3))
    checkpoint.save(model, checkpoint_id=tmp_path)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    set_model_state_dict(given, checkpoint.read(tmp_path))
    for other in (loaded, given):
        assert_same(other.state_dict(), model.state_dict())


def test_a_models_own_load_state_dict_is_called():
    class Renamed(nn.Linear):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict({k.lower(): v for k, v in state.items()}, strict)

    model, saved = Renamed(2, 3), nn.Linear(2, 3).state_dict()
    assert set_model_state_dict(model, {k.upper(): v for k, v in saved.items()}) == ([], [])
    assert_same(model.state_dict(), saved)
    with pytest.raises(shardkit.Error, match=r'Missing.*"bias"'):
        set_model_state_dict(model, {"WEIGHT": saved["weight"]})


@on_ranks(2)
def test_a_state_dict_that_rank_0_alone_holds_must_be_broadcast():
    model, optimizer = adamw("shardkit", 0)
    gathered = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, state = get_state_dict(model, optimizer, options=gathered)
    if dist.get_rank() == 0:
        return
    lenient = StateDictOptions(strict=False)
    for setter in (
        lambda: set_model_state_dict(model, weights, options=lenient),
        lambda: set_optimizer_state_dict(model, optimizer, state, options=lenient),
        lambda: set_state_dict(model, [], model_state_dict=weights, optim_state_dict={}),
    ):
        with pytest.raises(shardkit.Error, match="set broadcast_from_rank0"):
            setter()


@on_default(2)
def test_pytorchs_fsdp1_is_refused():
    for original in (False, True):
        model = torch.distributed.fsdp.FullyShardedDataParallel(
            nn.Linear(5, 7), device_id=torch.device("cpu"), use_orig_params=original
        )
        with pytest.raises(shardkit.Error, match="parameters are flat"):
            get_model_state_dict(nn.Sequential(model))


def test_submodules_narrow_the_models_state():
    model = Net(0)
    options = StateDictOptions(keep_submodule_prefixes=False)
    assert list(get_model_state_dict(model, submodules={model.first})) == [
        "first.weight",
        "first.bias",
    ]
    assert list(get_model_state_dict(model, submodules={model.first}, options=options)) == [
        "weight",
        "bias",
    ]


def test_odd_state_is_neither_cast_nor_shared(tmp_path):
    class Odd(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": torch.tensor(0.1)})

    model = nn.Linear(3, 2).bfloat16()
    optimizer, loaded, copied = (Odd(model.parameters()) for _ in range(3))
    state = {"master": torch.rand(2, 3), "codes": [torch.arange(4)], "phase": "warm", "n": {1: 2}}
    optimizer.state[model.weight] = state
    save(model, optimizer, tmp_path)
    load(model, loaded, tmp_path)
    set_optimizer_state_dict(model, copied, get_optimizer_state_dict(model, optimizer))
    for other in (loaded, copied):
        assert_same(other.state[model.weight], state)
        assert other.state[model.weight]["master"].data_ptr() != state["master"].data_ptr()


class OwnForm(nn.Linear):
    def state_dict(self, *args, **kwargs):
        return super().state_dict(*args, **kwargs)


class Detaching(nn.Linear):
    def state_dict(self):
        return super().state_dict()


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_a_module_with_its_own_state_dict_on_the_meta_device(tmp_path):
    plain = nn.Linear(2, 3)
    checkpoint.save(plain, checkpoint_id=tmp_path)
    empty = OwnForm(2, 3, device="meta")
    checkpoint.load(empty, checkpoint_id=tmp_path)
    assert_same(empty.state_dict(), plain.state_dict())
    with pytest.raises(shardkit.Error, match=r'"weight" is on the meta device.*to_empty'):
        checkpoint.load(Detaching(2, 3, device="meta"), checkpoint_id=tmp_path)


@on_ranks(2)
def test_no_save_keeps_a_sharded_model_alive(tmp_path):
    model, optimizer = adamw("shardkit", 0)
    train(model, optimizer, [0])
    state = {"model": model, "optimizer": optimizer}
    future = checkpoint.async_save(state, checkpoint_id=tmp_path / "one")
    manager = checkpoint.Manager(tmp_path, background=True)
    manager.save(state, 1)
    manager.resume(state)
    gone = [weakref.ref(model), weakref.ref(optimizer.state[model.first.weight]["exp_avg"])]
    del model, optimizer, state
    gc.collect()
    assert [reference() for reference in gone] == [None, None]
    future.result()


def test_nothing_keeps_a_model_alive_and_files_hold_no_class_of_ours(tmp_path):
    model, optimizer = adamw("plain", 0)
    train(model, optimizer, [0])
    save(model, optimizer, tmp_path / "folder")
    load(model, optimizer, tmp_path / "folder")
    states = copy.deepcopy(get_state_dict(model, optimizer))
    torch.save(states, tmp_path / "file.pt")
    assert_same(list(torch.load(tmp_path / "file.pt", weights_only=True)), list(states))
    gone = [weakref.ref(model), weakref.ref(model.first.weight)]
    del model, optimizer, states
    gc.collect()
    assert [reference() for reference in gone] == [None, None]


def test_tensors_are_pickled_as_plain_ones(tmp_path):
    checkpoint.save({"x": torch.ones(2)}, checkpoint_id=tmp_path)
    for state in (get_model_state_dict(nn.BatchNorm1d(2)), checkpoint.read(tmp_path)):
        for tensor in copy.deepcopy(state).values():
            assert not vars(pickle.loads(pickle.dumps(tensor)))


@on_default(2)
def test_each_rank_takes_its_own_keys_from_a_broadcast():
    def stages(names):
        return nn.ModuleDict({name: nn.Linear(1100, 1000) for name in names})  # Over one slab.

    torch.manual_seed(0)
    own = "ab"[dist.get_rank()]
    everything, stage = stages("ab"), stages(own)
    options = StateDictOptions(**FROM_RANK_0, strict=False)
    set_model_state_dict(stage, everything.state_dict(), options=options)
    assert_same(stage[own].state_dict(), everything[own].state_dict())


@on_ranks(2)
def test_mixing_with_stock_dcp_works_or_is_refused(tmp_path):
    model, optimizer = adamw("shardkit", 0)
    train(model, optimizer, range(2))
    for flat in (False, True):
        options, path = StateDictOptions(flatten_optimizer_state_dict=flat), tmp_path / str(flat)
        states = get_state_dict(model, optimizer, options=options)
        dcp.save(dict(zip(("model", "optimizer"), states, strict=True)), checkpoint_id=path)
        resumed, fresh = adamw("shardkit", 1)
        with pytest.raises(shardkit.Error, match=r"no state was loaded.*shardkit.checkpoint.load"):
            load(resumed, fresh, path, options, dcp.load)
        train(resumed, fresh, [5])
        with pytest.raises(shardkit.Error, match=r"unused.weight.*strict=False"):
            load(resumed, fresh, path, options, dcp.load)
        load(resumed, fresh, path, dataclasses.replace(options, strict=False), dcp.load)
        assert_same(fresh.state_dict(), optimizer.state_dict())
        resumed, fresh = adamw("shardkit", 1)
        load(resumed, fresh, path, options)
        assert_same(fresh.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("how", ["fsdp2", "shardkit"])
@on_ranks(3)
def test_a_full_state_dict_passes_through_rank_0_one_tensor_at_a_time(how, tmp_path):
    def layers():
        return nn.Sequential(*(nn.Linear(60, 60, bias=False) for _ in range(24)))

    torch.manual_seed(0)
    model, options = wrap(layers(), how), StateDictOptions(**FROM_RANK_0)
    with torch.device("meta"):
        empty = layers()
    wrap(empty, how)
    with PeakBytes() as memory:
        state = get_model_state_dict(model, options=options)
        checkpoint.save(state, checkpoint_id=tmp_path)
        checkpoint.save({"model": state}, checkpoint_id=tmp_path / "nested")
        checkpoint.load(Holder({"model": state}), checkpoint_id=tmp_path / "nested")
        checkpoint.load(state, checkpoint_id=tmp_path)
    with PeakBytes() as more:
        set_model_state_dict(empty, state, options=options)
    if dist.get_rank() > 0:
        assert state == {}
        assert max(memory.peak, more.peak) <= (24 // 3 + 2) * 60 * 60 * 4
    assert_same(empty(torch.ones(60)), model(torch.ones(60)))


@on_ranks(3)
def test_fsdp1s_optimizer_state_dicts():
    full, on_rank_0 = StateDictType.FULL_STATE_DICT, FullOptimStateDictConfig(rank0_only=True)
    for kind in ([full], [full, None, on_rank_0], [StateDictType.SHARDED_STATE_DICT]):
        (model, optimizer), (resumed, fresh) = adamw("fsdp1", 0), adamw("fsdp1", 1)
        plain, plain_optimizer = adamw("plain", 0)
        train(model, optimizer, range(2))
        train(plain, plain_optimizer, range(2))
        with FSDP.state_dict_type(model, *kind), FSDP.state_dict_type(resumed, *kind):
            state = FSDP.optim_state_dict(model, optimizer)
            if state:
                assert_same(
                    state, torch_dicts.get_optimizer_state_dict(plain, plain_optimizer), 1e-5
                )
            fresh.load_state_dict(FSDP.optim_state_dict_to_load(resumed, fresh, state))
            resumed.load_state_dict(model.state_dict())
        assert_go_on_alike((model, optimizer), (resumed, fresh))


OPTIMIZERS = [
    shardkit.optim.AdamW,
    functools.partial(torch.optim.Adam, amsgrad=True),
    functools.partial(torch.optim.SGD, momentum=0.9),
    functools.partial(torch.optim.RMSprop, centered=True, momentum=0.5),
    *(
        getattr(torch.optim, name)
        for name in ["SGD", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"]
    ),
]


def random_run(seed, how, stage):
    draw = random.Random(seed)
    torch.manual_seed(seed + stage)
    widths = [5, *(draw.randint(1, 9) for _ in range(draw.randint(2, 4)))]
    layers = [nn.Linear(a, b, bias=draw.random() < 0.7) for a, b in itertools.pairwise(widths)]
    model = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))
    layers[0].weight.requires_grad_(draw.random() < 0.7)
    hybrid = draw.random() < 0.5 and how in ("fsdp2", "shardkit") and dist.get_world_size() == 4
    model = wrap(model, how, mesh_of(2, 2) if hybrid else None)
    first, *rest = model.parameters()
    kinds = draw.choices(OPTIMIZERS, k=2)
    if draw.random() < 0.5:
        optimizers = [kinds[0]([first], lr=0.01), kinds[1](rest, lr=0.02)]
    else:
        optimizers = [kinds[0]([{"params": [first], "lr": 0.03}, {"params": rest}], lr=0.01)]
    form = draw.choice([{}, {}, {"full_state_dict": True}, FROM_RANK_0])
    return (
        model,
        optimizers,
        StateDictOptions(flatten_optimizer_state_dict=draw.random() < 0.5, **form),
    )


def run_stage(seed, how, stage, path):
    model, optimizers, options = random_run(seed, how, stage)
    if stage == 1:
        load(model, optimizers, path, options)
    train(model, optimizers, range(3 * stage, 3 * stage + 3))
    if stage == 0:
        save(model, optimizers, path, options)
    return [weight.tolist() for weight in weights(model)]


@pytest.mark.parametrize("seed", range(30))
def test_a_resumed_run_equals_the_unbroken_one(seed, tmp_path):
    draw = random.Random(-seed)
    for stage in (0, 1):
        found = pool(draw.randint(1, 4)).run(
            run_stage, seed, draw.choice(WRAPPINGS), stage, tmp_path
        )
    model, optimizers, _ = random_run(seed, "plain", 0)
    train(model, optimizers, range(6))
    assert_same([torch.tensor(weight) for weight in found[-1]], whole(weights(model)), 1e-4)


@pytest.mark.parametrize("kind", ["ASGD", "Rprop", "Adafactor", "LBFGS"])
def test_optimizers_with_unusual_state_resume(kind, tmp_path):
    def step(model, optimizer):
        def loss():
            model.zero_grad()
            value = model(torch.eye(5)).square().mean()
            value.backward()
            return value

        optimizer.step(loss)

    models = Net(0), Net(1)
    settings = {"max_iter": 2} if kind == "LBFGS" else {}
    runs = [(m, getattr(torch.optim, kind)(m.parameters(), lr=0.01, **settings)) for m in models]
    step(*runs[0])
    save(*runs[0], tmp_path)
    load(*runs[1], tmp_path)
    for run in runs:
        step(*run)
    assert_same(*map(weights, models))

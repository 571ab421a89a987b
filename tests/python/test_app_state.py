"""The ways in which training scripts hand their state to `save` and `load`."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict as torch_dicts
from ranks import on_default, on_ranks
from saved_states import (
    Holder,
    Net,
    PeakBytes,
    adamw,
    assert_go_on_alike,
    assert_same,
    train,
    wrap,
)
from shardkit.checkpoint.stateful import Stateful
from torch import nn
from torch.optim import lr_scheduler

import shardkit
import shardkit.optim
from shardkit import checkpoint
from shardkit.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from shardkit.fsdp import FullyShardedDataParallel as FSDP
from shardkit.fsdp import StateDictType

by_either_saver = pytest.mark.parametrize("save", [checkpoint.save, dcp.save], ids=["ours", "dcp"])


def trained(how):
    run = adamw(how, 0)
    train(*run, range(2))
    return run


def named(run):
    return {"optimizer": run[1], "model": run[0]}


class Merged(Stateful):
    """As in torchtitan: one flat mapping, for a model and several optimizers."""

    def __init__(self, model, optimizers):
        self.model, self.optimizers, self.notes = model, optimizers, {}
        self.options = StateDictOptions(flatten_optimizer_state_dict=True)

    def state_dict(self):
        state = {**get_model_state_dict(self.model), **self.notes}
        for optimizer in self.optimizers:
            state.update(get_optimizer_state_dict(self.model, optimizer, options=self.options))
        return state

    def load_state_dict(self, state):
        set_model_state_dict(self.model, state, options=StateDictOptions(strict=False))
        for optimizer in self.optimizers:
            set_optimizer_state_dict(self.model, optimizer, state, options=self.options)
        self.notes = {key: value for key, value in state.items() if key.startswith("note")}


@by_either_saver
@on_default(2)
def test_a_stateful_that_merges_flattened_optimizers(save, tmp_path):
    def make(seed):
        model = wrap(Net(seed), "shardkit")
        first, *rest = model.parameters()
        return Merged(model, [torch.optim.Adam([first]), torch.optim.RMSprop(rest)])

    run, resumed = make(0), make(1)
    train(run.model, run.optimizers, range(2))
    run.notes = {"note": 5}
    save({"run": run}, checkpoint_id=tmp_path)
    checkpoint.load({"run": resumed}, checkpoint_id=tmp_path)
    assert resumed.notes == {"note": 5}
    assert_go_on_alike((run.model, run.optimizers), (resumed.model, resumed.optimizers))


@pytest.mark.parametrize("form", ["merged", "by position"])
@on_default(3)
def test_a_fresh_optimizer_reads_only_this_ranks_shards(form, tmp_path):
    def make():
        model = wrap(nn.Sequential(nn.Linear(5, 60), nn.Linear(60, 600)), "shardkit")
        run = model, torch.optim.Adam(model.parameters())
        return run, {"run": Merged(model, [run[1]])} if form == "merged" else named(run)

    (run, state), (resumed, wanted) = make(), make()
    train(*run, [0])
    dcp.save(state, checkpoint_id=tmp_path)
    with PeakBytes() as memory:
        checkpoint.load(wanted, checkpoint_id=tmp_path)
    # A third each of the weights and of two moments. Whole moments alone would be twice as much.
    assert memory.peak < 1.1 * sum(p.numel() * 4 for p in run[0].parameters())
    assert_same(resumed[1].state_dict(), run[1].state_dict())


def test_a_stateful_that_is_not_strict_still_learns_of_a_missing_parameter(tmp_path):
    checkpoint.save({"run": Merged(nn.Linear(2, 2, bias=False), [])}, checkpoint_id=tmp_path)
    with pytest.raises(shardkit.Error, match=r'"run.bias" is not in'):
        checkpoint.load({"run": Merged(nn.Linear(2, 2), [])}, checkpoint_id=tmp_path)


def warm_up(step, steps):
    return min(1, (step + 1) / steps)


SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: lr_scheduler.LambdaLR(o, functools.partial(warm_up, steps=5)),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.CosineAnnealingLR(o, 9)], [2]
    ),
    lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.StepLR(o, 2), lr_scheduler.MultiStepLR(o, [2, 5])]
    ),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
]


@by_either_saver
@on_default(2)
def test_schedulers_go_on_where_they_were(save, tmp_path):
    def make(seed, schedule):
        model = wrap(Net(seed), "shardkit")
        optimizer = shardkit.optim.AdamW(model.parameters())
        return {"scheduler": schedule(optimizer), "optimizer": optimizer, "model": model}

    def rates(state, steps):
        for step in steps:
            train(state["model"], state["optimizer"], [step])
            state["scheduler"].step()
            yield state["optimizer"].param_groups[0]["lr"]

    for schedule in SCHEDULERS:
        state, resumed = make(0, schedule), make(1, schedule)
        list(rates(state, range(3)))
        save(state, checkpoint_id=tmp_path)
        checkpoint.load(resumed, checkpoint_id=tmp_path)
        assert list(rates(resumed, range(3, 7))) == list(rates(state, range(3, 7)))
        assert_same(resumed["model"].state_dict(), state["model"].state_dict())


def test_what_dcp_leaves_out_for_being_empty_is_put_back(tmp_path):
    def state(value):
        return {"gaps": [{}, {"a": value}, {"b": {}}], "none": {"at": [{}]}, "value": value}

    idle = torch.amp.GradScaler("cpu", enabled=False)
    dcp.save({"object": Holder(state(1)), "scaler": idle}, checkpoint_id=tmp_path)
    holder = Holder(state(0))
    with pytest.warns(UserWarning, match='"scaler" is not in .* taken to have been empty'):
        checkpoint.load({"object": holder, "scaler": idle}, checkpoint_id=tmp_path)
    assert holder.state == state(1)


@by_either_saver
@on_default(2)
def test_the_optimizers_own_state_dict(save, tmp_path):
    def own(run):
        return {key: value.state_dict() for key, value in named(run).items()}

    run = trained("plain")
    lr_scheduler.StepLR(run[1], 1)
    save(own(run), checkpoint_id=tmp_path)
    filled = own(adamw("plain", 1))
    checkpoint.load(filled, checkpoint_id=tmp_path)
    for state in (filled, checkpoint.read(tmp_path)):
        _, fresh = adamw("plain", 1)
        fresh.load_state_dict(state["optimizer"])
        assert_same(fresh.state_dict(), run[1].state_dict())

    with pytest.warns(UserWarning, match="loaded whole.*pass the optimizer itself"):
        checkpoint.load(own(adamw("shardkit", 1)), checkpoint_id=tmp_path)


@on_default(2)
def test_pytorchs_getters_with_our_load(tmp_path):
    def stock(run):
        return dict(zip(("model", "optimizer"), torch_dicts.get_state_dict(*run), strict=True))

    run, resumed = adamw("fsdp2", 0), adamw("shardkit", 1)
    stock(run)  # Its hidden step gives the unused layer the state that it will ask for.
    lr_scheduler.StepLR(run[1], 1)
    train(*run, range(2))
    checkpoint.save(stock(run), checkpoint_id=tmp_path)
    state = stock(resumed)
    checkpoint.load(state, checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same(resumed[1].state_dict(), run[1].state_dict())


class Counting(torch.optim.AdamW):
    """Adds an entry of its own to the stock layout."""

    calls = 0

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


@on_default(3)
def test_an_optimizer_that_extends_its_state_dict(tmp_path):
    models = [wrap(Net(seed), "shardkit") for seed in (0, 1)]
    run, resumed = ((model, Counting(model.parameters())) for model in models)
    train(*run, range(2))
    run[1].calls = 2
    checkpoint.save(named(run), checkpoint_id=tmp_path)
    checkpoint.load(named(resumed), checkpoint_id=tmp_path)
    assert resumed[1].calls == 2
    assert_go_on_alike(run, resumed)


@pytest.mark.parametrize("how", ["plain", "fsdp2", "shardkit"])
@on_ranks(3)
def test_a_run_resumes_from_the_meta_device(how, tmp_path):
    run = trained(how)
    checkpoint.save(named(run), checkpoint_id=tmp_path)
    with torch.device("meta"):
        model = Net(1)
    del model.scratch
    resumed = wrap(model, how), torch.optim.AdamW(model.parameters())
    checkpoint.load(named(resumed), checkpoint_id=tmp_path)
    assert_go_on_alike(run, resumed)


@pytest.mark.parametrize("how", ["ddp", "fsdp2", "shardkit", "fsdp1"])
@on_ranks(2)
def test_an_evaluation_may_come_just_before_a_save_or_a_load(how, tmp_path):
    run, resumed = trained(how), adamw(how, 1)
    with torch.no_grad():
        for model, _ in (run, resumed):
            model(torch.ones(5))
    checkpoint.save(named(run), checkpoint_id=tmp_path)
    checkpoint.load(named(resumed), checkpoint_id=tmp_path)
    assert_go_on_alike(run, resumed)


@on_ranks(2)
def test_fsdp1s_recipe_with_only_the_imports_changed(tmp_path):
    def sharded(run):
        FSDP.set_state_dict_type(run[0], StateDictType.SHARDED_STATE_DICT)
        return {"model": run[0].state_dict(), "optimizer": FSDP.optim_state_dict(*run)}

    run, resumed = trained("fsdp1"), adamw("fsdp1", 1)
    checkpoint.save(sharded(run), storage_writer=checkpoint.FileSystemWriter(tmp_path))
    state = sharded(resumed)
    checkpoint.load(state, storage_reader=checkpoint.FileSystemReader(tmp_path))
    resumed[0].load_state_dict(state["model"])
    resumed[1].load_state_dict(FSDP.optim_state_dict_to_load(*resumed, state["optimizer"]))
    assert_go_on_alike(run, resumed)


@on_default(3)
def test_pipeline_stages_save_together_and_load_as_one_model(tmp_path):
    def make(seed, stages):
        model = nn.ModuleDict({str(stage): Net(seed + stage) for stage in stages})
        optimizer = torch.optim.AdamW(model.parameters())
        for stage in model.values() if seed == 0 else ():
            train(stage, optimizer, [0])
            stage.zero_grad()
        return Merged(model, [optimizer])

    checkpoint.save(make(0, [dist.get_rank()]), checkpoint_id=tmp_path)
    for stages in ([0, 1, 2], [2 - dist.get_rank()]):
        resumed = make(5, stages)
        checkpoint.load(resumed, checkpoint_id=tmp_path)
        assert_same(resumed.state_dict(), make(0, stages).state_dict())

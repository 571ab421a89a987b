"""Which saved options and state an optimizer's parameters get."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_default
from saved_states import Net, PeakBytes, assert_same, train, wrap
from torch import nn

import shardkit
from shardkit import checkpoint
from shardkit.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)


def adam(*groups, **options):
    return torch.optim.Adam([{"params": list(m.parameters())} for m in groups], **options)


def test_a_saved_group_is_taken_whole_or_passed_over():
    model = Net(0)
    optimizer = adam(model.first, model.wrappers)
    optimizer.param_groups[1]["lr"] = 0.5
    train(model, optimizer, [0])
    saved = get_optimizer_state_dict(model, optimizer)

    second = adam(model.wrappers)
    set_optimizer_state_dict(model, second, saved)
    assert second.param_groups[0]["lr"] == 0.5
    assert_same(
        list(second.state.values()), [optimizer.state[p] for p in model.wrappers.parameters()]
    )
    with pytest.raises(
        shardkit.Error, match=r'"first.bias" was saved, but is not in the optimizer'
    ):
        set_optimizer_state_dict(model, adam(model.tied), saved)
    merged = adam(nn.ModuleList([model.first, model.wrappers]))
    with pytest.raises(shardkit.Error, match=r'"wrappers.0.0.bias" was saved with other options'):
        set_optimizer_state_dict(model, merged, saved)
    set_optimizer_state_dict(model, merged, saved, options=StateDictOptions(strict=False))
    assert len(merged.state) == 4


def test_a_tied_weight_is_found_under_its_other_name():
    model = Net(0)
    optimizer, fresh = adam(model.tied), adam(model.tied)
    train(model, optimizer, [0])
    saved = get_optimizer_state_dict(nn.ModuleDict({"tied": model.tied}), optimizer)
    set_optimizer_state_dict(model, fresh, saved)
    assert_same(fresh.state_dict(), optimizer.state_dict())


def test_the_loading_program_chooses_the_kernels(tmp_path):
    model = Net(0)
    optimizer, fused = adam(model, lr=0.5), adam(model, fused=True)
    train(model, optimizer, [0])
    checkpoint.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    checkpoint.load({"model": model, "optimizer": fused}, checkpoint_id=tmp_path)
    assert (fused.param_groups[0]["lr"], fused.param_groups[0]["fused"]) == (0.5, True)
    train(model, fused, [1])
    assert fused.state[model.first.weight]["step"] == 2


def test_a_parameter_of_no_module_makes_it_positions_with_a_warning(tmp_path):
    model = Net(0)
    state = {"model": model}
    state["optimizer"] = torch.optim.Adam([*model.parameters(), nn.Parameter(torch.ones(9))])
    with pytest.warns(UserWarning, match=r"the first of \[9\].* keyed by position"):
        checkpoint.save(state, checkpoint_id=tmp_path)
    checkpoint.load(state, checkpoint_id=tmp_path)
    with pytest.raises(shardkit.Error, match=r"hold \[7\] parameters, by position.* hold \[6\]"):
        checkpoint.load({"optimizer": adam(model)}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("keyed_by", ["name", "position"])
@on_default(3)
def test_rank_0s_state_arrives_one_tensor_at_a_time(keyed_by):
    plain, model = (nn.Sequential(*(nn.Linear(60, 60, False) for _ in range(12))) for _ in "ab")
    optimizer, fresh = adam(plain), adam(wrap(model, "shardkit"))
    for parameter in plain.parameters():
        parameter.grad = torch.arange(3600.0).view(60, 60)
    optimizer.step()
    state = (
        optimizer.state_dict()
        if keyed_by == "position"
        else get_optimizer_state_dict(plain, optimizer)
    )
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with PeakBytes() as memory:
        set_optimizer_state_dict(model, fresh, {} if dist.get_rank() else state, options=options)
    assert memory.peak <= (2 * 12 // 3 + 2) * 60 * 60 * 4
    assert_same(fresh.state_dict(), optimizer.state_dict())

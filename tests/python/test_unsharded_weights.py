"""When a program sees a weight unsharded, and what it may do with it then."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from torch.func import functional_call, jvp
from torch.nn import functional as F
from torch.nn.utils import prune
from twins import WIDTH, Block, Net, Twins, batch, loss_of, sgd, shard_blocks, whole

import shardkit.fsdp
from shardkit.fsdp import FullyShardedDataParallel as FSDP
from shardkit.fsdp import MixedPrecisionPolicy, fully_shard, summary


def what_is_seen(fsdp, reshard, listed, after_backward):
    """Which weights are unsharded, and each output's dtype, at every point of two steps."""
    seen = []

    def look():
        layers = [*(block.up for block in model.blocks), model.head]
        seen.append([isinstance(layer.weight, DTensor) for layer in layers])

    def route(net, x, rank, step):
        for block in net.blocks[: 3 if listed != "in part" else 2]:
            x = block(x.float())
            seen.append(x.dtype)
            look()
        return x.bfloat16()

    model = Net(route)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
    for unit in [model.blocks[0], list(model.blocks[1:])] if listed else model.blocks:
        fsdp.fully_shard(unit, reshard_after_forward=reshard, mp_policy=policy)
    fsdp.fully_shard(model, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    for step in range(2):
        model.set_reshard_after_backward(after_backward or step == 1)
        output = model(batch(0, step))
        seen.append(output.dtype)
        look()
        loss_of(output).backward()
        look()
    return seen


@pytest.mark.parametrize("after_backward", [True, False])
@pytest.mark.parametrize("listed", [None, "whole", "in part"])
@pytest.mark.parametrize("reshard", [True, False])
@on_ranks(2)
def test_weights_are_unsharded_when_fsdp2s_are(reshard, listed, after_backward):
    ours, theirs = (
        what_is_seen(fsdp, reshard, listed, after_backward)
        for fsdp in (shardkit.fsdp, torch.distributed.fsdp)
    )
    assert ours == theirs


def fused_head(model, hidden):
    """As libraries do that compute the loss from the head's weight."""
    return F.linear(hidden, whole(model.head.weight))


class Headless(Net):
    def forward(self, x, rank=0, step=0):
        return self.route(self, x, rank, step)


@pytest.mark.parametrize("forwards", [1, 2])
@on_ranks(3)
def test_the_loss_computes_with_a_weight_of_the_outermost_unit(forwards):
    def loss(model, rank, step):
        total = sum(
            loss_of(fused_head(model, model(batch(rank, step + n)))) for n in range(forwards)
        )
        with torch.no_grad():
            model(batch(0, 0))
        return total + fused_head(model, batch(rank, 7)).mean()

    twins = Twins(Headless)
    twins.loss = loss
    twins.train()


class NormAndHead(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, rank=0, step=0):
        return fused_head(self, self.norm(self.route(self, x, rank, step)))


def shard_norm_and_head(model, reshard):
    fully_shard([model.norm, model.head], reshard_after_forward=reshard)
    return shard_blocks(model)


@pytest.mark.parametrize("reshard", [True, False])
@on_ranks(3)
def test_forward_computes_with_a_listed_module_that_it_never_calls(reshard):
    Twins(NormAndHead, shard_norm_and_head, reshard=reshard).train()


@on_ranks(3)
def test_ranks_call_an_unsharded_head_as_often_as_they_like():
    twins = Twins(Headless)
    twins.loss = lambda model, rank, step: sum(
        loss_of(model.head(row)) for row in model(batch(rank, step))
    )
    twins.train()


@on_ranks(2)
def test_listings_stay_sharded_and_evaluation_leaves_nothing_behind():
    twins = Twins()
    model = twins.sharded
    with torch.no_grad():
        model(batch(0, 0))
    assert isinstance(model.head.weight, DTensor)
    model(batch(0, 0))
    assert type(model.head.weight) is nn.Parameter
    listed = [*model.parameters(), *model.head.state_dict().values()]
    assert all(isinstance(tensor, DTensor) for tensor in listed)
    twins.train()


def edit_by_load(model):
    model.head.load_state_dict({k: v * 2 for k, v in model.head.state_dict().items()})


def edit_the_listing(model):
    for param in model.parameters():
        param.data.mul_(2)


def add_to_the_listing(model):
    for param in model.head.parameters():
        param.data.add_(1)


def swap_and_back(model):
    weight = model.head.weight
    backup, weight.data = weight.data, weight.data / 2
    model(batch(0, 0))
    weight.data = backup


EDITS = {
    "load": edit_by_load,
    "listing": edit_the_listing,
    "in place": lambda model: model.head.weight.data.mul_(2),
    "assign": lambda model: setattr(model.head.weight, "data", model.head.weight.data * 2),
    "swap and back": swap_and_back,
    "write, then edit the listing": lambda m: (m.head.weight.data.zero_(), add_to_the_listing(m)),
    "rewrap": lambda m: setattr(m.head, "weight", nn.Parameter(m.head.weight.detach())),
    "freeze": lambda model: model.head.weight.requires_grad_(False),
    "remove": lambda model: setattr(model.head, "bias", None),
    "convert": lambda model: model.head.double().float(),
    "tie": lambda model: setattr(model.head, "again", model.head.weight),
    "copy": lambda model: setattr(model, "head", copy.deepcopy(model.head)),
}


@pytest.mark.parametrize("edit", EDITS)
@on_ranks(3)
def test_edits_between_a_forward_and_the_next(edit):
    twins = Twins()
    for model in (twins.plain, twins.sharded):
        model(batch(0, 0))
        EDITS[edit](model)
    torch.testing.assert_close(whole(twins.sharded.head.weight), twins.plain.head.weight)
    flags = [[p.requires_grad for p in m.parameters()] for m in (twins.plain, twins.sharded)]
    assert flags[0] == flags[1]
    twins.train()


@on_ranks(2)
def test_an_array_of_an_unsharded_weight_outlives_backward():
    twins = Twins()
    loss = twins.sharded_loss(0)
    array, values = twins.sharded.head.weight.detach().numpy(), twins.plain.head.weight.tolist()
    loss.backward()
    twins.train()
    assert array.tolist() == values


@on_ranks(2)
def test_deleting_an_unsharded_weight():
    model = shard_blocks(Net())
    model(batch(0, 0))
    del model.head.bias
    assert not hasattr(model.head, "bias")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@on_ranks(3)
def test_functional_call_leaves_the_weights_as_they_were(mode):
    twins = Twins()
    outputs = []
    for model in (twins.plain, twins.sharded):
        model(batch(0, 0))
        with mode():
            others = {name: param.detach() * 2 for name, param in model.named_parameters()}
            outputs.append(functional_call(model, others, batch(0, 0)))
    torch.testing.assert_close(*outputs)
    twins.train()


@pytest.mark.parametrize("built", ["before sharding", "from an unsharded weight"])
@on_ranks(2)
def test_an_optimizer_that_would_train_nothing_is_refused(built):
    model = Net()
    optimizer = sgd(model)
    loss = loss_of(shard_blocks(model)(batch(0, 0)))
    if built == "from an unsharded weight":
        optimizer = torch.optim.SGD([model.head.weight])
    loss.backward()
    with pytest.raises(RuntimeError, match=r"holds an unsharded '.*weight'"):
        optimizer.step()


@on_ranks(2)
def test_a_hook_on_an_unsharded_weight_runs():
    class Hooking(Block):
        def forward(self, x):
            if not hasattr(self, "hooked"):
                self.hooked = self.up.weight.register_hook(lambda grad: grad * 3)
            return super().forward(x)

    Twins(lambda: Net(block=Hooking)).train()


@pytest.mark.parametrize("how", ["jvp", "dual numbers"])
@on_ranks(2)
def test_forward_mode_derivatives(how):
    def loss(model, rank, step):
        x = batch(rank, step)
        if how == "jvp":
            value, slope = jvp(model, (x,), (x.cos(),))
        else:
            with torch.autograd.forward_ad.dual_level():
                dual = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
                value, slope = torch.autograd.forward_ad.unpack_dual(dual)
        return loss_of(value) + loss_of(slope)

    twins = Twins()
    twins.loss = loss
    twins.train()


@on_ranks(2)
def test_frameworks_find_the_units_by_torchs_class():
    model = shard_blocks(Net())
    units = [m for m in model.modules() if isinstance(m, torch.distributed.fsdp.FSDPModule)]
    assert units == [model, *model.blocks]
    state = torch.distributed.fsdp.fully_shard.state(model)
    assert (
        len(state._state_ctx.all_states) == len(model._get_fsdp_state()._state_ctx.all_states) == 4
    )
    with pytest.raises(AttributeError, match="_comm_ctx"):
        state._comm_ctx  # noqa: B018


@on_ranks(2)
def test_kept_weights_are_gathered_once_for_all_microbatches():
    twins = Twins(reshard_after_forward=False)

    def run(step):
        summary(twins.sharded, reset=True)
        for micro in range(4):
            twins.sharded.set_reshard_after_backward(micro == 3)
            twins.backward(4 * step + micro)

    twins.train(4, run)
    assert [unit.gathers for unit in summary(twins.sharded)] == [1] * 4


def step_by_hand(model):
    class ByHand:
        zero_grad = staticmethod(lambda: model.zero_grad(set_to_none=False))

        @staticmethod
        def step():
            for param in model.parameters():
                local = [t.to_local() if isinstance(t, DTensor) else t for t in (param, param.grad)]
                local[0].detach().numpy()[...] -= 0.1 * local[1].numpy()

    return ByHand


def fused_step(model):
    return torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True)


@pytest.mark.parametrize("optimizer", [step_by_hand, fused_step])
@on_ranks(3)
def test_kept_weights_follow_every_optimizer(optimizer):
    twins = Twins(reshard_after_forward=False)
    twins.sharded.set_reshard_after_backward(False)
    twins.train(theirs=optimizer)


@pytest.mark.parametrize("writeback", [True, False])
@on_ranks(3)
def test_a_forward_inside_summon_sees_the_edits(writeback):
    twins = Twins(shard=FSDP)
    edited = copy.deepcopy(twins.plain)
    with torch.no_grad(), FSDP.summon_full_params(twins.sharded, writeback=writeback):
        for _ in range(2):
            for model in (edited, twins.sharded):
                model.blocks[1].up.weight.data.mul_(2)
            torch.testing.assert_close(twins.sharded(batch(0, 0)), edited(batch(0, 0)))
    twins.plain = edited if writeback else twins.plain
    twins.train()


def tie_and_freeze(model):
    model.blocks[1].up.weight = model.blocks[0].up.weight
    model.head.requires_grad_(False)


def grow_the_head(model):
    for param in model.head.parameters():
        param.data = torch.cat([param.data, param.data[:1] / 2])


IN_SUMMON = {
    "tie and freeze": tie_and_freeze,
    "grow": grow_the_head,
    "prune": lambda model: prune.l1_unstructured(model.blocks[1].up, "weight", 0.5),
    "load": lambda model: model.load_state_dict(Net().state_dict()),
}


@pytest.mark.parametrize("change", IN_SUMMON)
@on_ranks(3)
def test_a_model_is_changed_inside_summon(change):
    twins = Twins()
    with FSDP.summon_full_params(twins.sharded):
        for model in (twins.plain, twins.sharded):
            torch.manual_seed(1)
            IN_SUMMON[change](model)
    twins.train()


@on_ranks(2)
def test_fsdp1s_sharded_state_dict_is_a_snapshot():
    twins = Twins(shard=FSDP)
    with FSDP.state_dict_type(twins.sharded, shardkit.fsdp.StateDictType.SHARDED_STATE_DICT):
        snapshot, before = twins.sharded.state_dict(), copy.deepcopy(twins.plain.state_dict())
    twins.train()
    torch.testing.assert_close({key: whole(value) for key, value in snapshot.items()}, before)


@on_ranks(2)
def test_each_listed_module_casts_its_output():
    model = NormAndHead()
    policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float64)
    fully_shard([model.norm, model.head], mp_policy=policy)
    x = batch(dist.get_rank(), 0)
    assert [m(x).dtype for m in (model.norm, model.head, model.head)] == [torch.float64] * 3

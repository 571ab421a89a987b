"""Real architectures, and units that a policy picks."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import device_type, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from twins import WIDTH, Block, Net, Twins, batch, in_order, shard_blocks, whole

from shardkit.fsdp import FSDPModule, MixedPrecision, MixedPrecisionPolicy, fully_shard, wrap
from shardkit.fsdp import FullyShardedDataParallel as FSDP

ARCHITECTURES = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=53,
            n_embd=16,
            n_layer=2,
            n_head=2,
            n_positions=16,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            bos_token_id=1,
            eos_token_id=2,
        )
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=53,
            hidden_size=16,
            intermediate_size=29,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=53,
            d_model=16,
            d_kv=4,
            d_ff=29,
            num_layers=2,
            num_heads=2,
            dropout_rate=0,
            decoder_start_token_id=0,
        )
    ),
}


def tokens(rank, step):
    return torch.randint(
        3, 53, (2, 5 + rank), generator=torch.Generator().manual_seed(9 * step + rank)
    )


def language_loss(model, rank, step):
    return model(input_ids=tokens(rank, step), labels=tokens(rank, step), use_cache=False).loss


def shard_layers(model, shard=fully_shard, **options):
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            shard(module, **options)
    return shard(model, **options)


@pytest.mark.parametrize("recompute", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("name", ARCHITECTURES)
@on_ranks(2, 3)
def test_transformers_follow_one_process(name, recompute):
    twins = Twins(ARCHITECTURES[name], shard_layers)
    twins.loss, twins.tolerance = language_loss, 2e-4
    if recompute:
        twins.sharded.gradient_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
    twins.train()
    if not recompute:
        ours, theirs = (
            m.eval().generate(tokens(0, 0), max_new_tokens=3) for m in (twins.sharded, twins.plain)
        )
        assert torch.equal(ours, theirs)


@on_ranks(2)
def test_ranks_generate_texts_of_different_lengths():
    twins = Twins(ARCHITECTURES["llama"], shard_layers)
    rank = dist.get_rank()
    ours, theirs = (
        model.eval().generate(tokens(rank, 0), max_new_tokens=2 + 3 * rank)
        for model in (twins.sharded, twins.plain)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("name", ARCHITECTURES)
@on_ranks(2, 3)
def test_transformers_follow_fsdp2_in_bfloat16(name):
    runs = []
    for shard in (fully_shard, torch.distributed.fsdp.fully_shard):
        torch.manual_seed(0)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = shard_layers(ARCHITECTURES[name](), shard, mp_policy=policy)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        runs.append([])
        for step in range(3):
            optimizer.zero_grad()
            loss = language_loss(model, dist.get_rank(), step)
            loss.backward()
            optimizer.step()
            runs[-1].append(loss.item())
    assert runs[0] == pytest.approx(runs[1], rel=1e-2), runs

    # FSDP2's gradients are not bit for bit the plain model's, but ours are.
    twins = Twins(ARCHITECTURES[name], shard_layers, mp_policy=policy)
    language_loss(twins.sharded, 0, 0).backward()
    for param in twins.plain.parameters():
        param.data = param.data.bfloat16()
    language_loss(twins.plain, 0, 0).backward()
    for ours, theirs in zip(twins.sharded.parameters(), twins.plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad.float(), rtol=1e-6, atol=0)


def units_of(model):
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


@on_ranks(2, transports=["auto"])
def test_fully_shard_picks_units_by_class_or_size():
    by_class = Twins(shard=fully_shard, auto_wrap_policy=wrap.ModuleWrapPolicy({Block}))
    assert units_of(by_class.sharded) == ["", "blocks.0", "blocks.1", "blocks.2"]
    by_class.train()
    policy = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=100)
    by_size = Twins(shard=fully_shard, auto_wrap_policy=policy)
    assert units_of(by_size.sharded) == ["", "blocks.0.up", "blocks.1.up", "blocks.2.up"]
    by_size.train()


@on_ranks(3)
def test_wrappers_nested_by_hand_take_rank_0s_values():
    twins = Twins()
    torch.manual_seed(dist.get_rank())
    model = Net()
    with wrap.enable_wrap(wrapper_cls=FSDP, sync_module_states=True):
        model.blocks[1] = wrap.wrap(model.blocks[1])
        twins.sharded = wrap.wrap(model)
    twins.train()
    torch.testing.assert_close(twins.sharded.state_dict(), twins.plain.state_dict())
    torch.testing.assert_close(copy.deepcopy(twins.sharded)(batch(0, 0)), twins.plain(batch(0, 0)))


@on_ranks(2, transports=["auto"])
def test_the_wrapper_keeps_ties_and_full_precision_norms():
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)
        )
        model[2].weight = model[0].weight
    low = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    model = FSDP(model, auto_wrap_policy=wrap.always_wrap_policy, mixed_precision=low)
    seen = []
    model[1].register_forward_pre_hook(lambda m, args: seen.extend([m.weight.dtype, args[0].dtype]))
    assert model(batch(0, 0)).dtype == torch.bfloat16
    assert seen == [torch.float32, torch.float32]
    assert model[0].weight is model[2].weight


@on_ranks(2)
def test_recurrent_and_attention_modules():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(WIDTH, WIDTH)
            self.attention = nn.MultiheadAttention(WIDTH, 1)
            self.scale = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

        def forward(self, x):
            x = self.lstm(x)[0]
            return self.scale(self.attention(x, x, x)[0])

    Twins(lambda: Net(block=Mixed)).train()


@on_ranks(2)
def test_selective_checkpointing():
    context = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )

    def route(net, x, rank, step):
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=False, context_fn=context)
        return x

    twins = Twins(lambda: Net(route))
    twins.plain.route = in_order
    twins.train()


@on_ranks(2)
def test_the_users_collectives_in_backward_beside_a_large_lopsided_unit():
    class Lopsided(Block):
        def __init__(self):
            super().__init__()
            self.one_row = nn.Parameter(torch.zeros(1, 5_000_000))  # All of it on rank 0.

        def forward(self, x):
            x = super().forward(x)
            if self.talks:
                x.register_hook(lambda _: dist.barrier())
            return x + self.one_row[:, :WIDTH]

    twins = Twins(lambda: Net(block=Lopsided))
    for model in (twins.plain, twins.sharded):
        for block in model.blocks:
            block.talks = model is twins.sharded
    twins.train(2)


@on_ranks(2)
def test_under_autocast():
    twins = Twins()
    twins.tolerance = 2e-2
    twins.loss = torch.autocast(device_type(), torch.bfloat16)(twins.loss)
    twins.train()


@pytest.mark.parametrize("what", ["blocks", "model"])
@on_ranks(2)
def test_compiled_with_breaks_at_the_units(what):
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    twins = Twins()
    for module in twins.sharded.blocks if what == "blocks" else [twins.sharded]:
        module.compile(backend=backend)
    twins.train()
    assert any("tanh" in graph.code for graph in graphs)


@on_ranks(3)
def test_only_the_running_units_are_gathered():
    def is_gathered(tensor):
        try:
            return tensor.sum() is not None
        except RuntimeError:
            return False

    model = shard_blocks(Net())
    wholes, seen = {}, []

    def look(_):
        seen.append([index for index, tensor in wholes.items() if is_gathered(tensor)])

    def look_now_and_in_backward(index, module, args, output):
        wholes[index] = module.weight
        look(None)
        output.register_hook(look)

    for index, block in enumerate(model.blocks):
        block.up.register_forward_hook(functools.partial(look_now_and_in_backward, index))
    for _ in range(2):
        seen.clear()
        model(batch(0, 0)).sum().backward()
        assert seen == [[0], [1], [2], [2], [1], [0]]
        assert not any(is_gathered(w) for w in wholes.values())
    assert whole(model.blocks[0].up.weight.grad).abs().sum() > 0

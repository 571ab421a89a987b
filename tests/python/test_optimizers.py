import sys

import pytest
import torch
import torch.distributed as dist
from ranks import device_type, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from twins import Block, Net, Twins, batch, loss_of, shard_blocks, whole

import shardkit.optim

SETTINGS = [
    ("AdamW", {"eps": 1e-4}),
    ("AdamW", {"eps": 1e-4, "amsgrad": True, "maximize": True, "betas": (0.8, 0.9)}),
    ("Adam", {"eps": 1e-4, "weight_decay": 0.1}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
]


def sometimes_skips(net, x, rank, step):
    return net.blocks[step % 2](net.blocks[2](x))


@pytest.mark.parametrize(("name", "options"), SETTINGS)
@on_ranks(3, transports=["auto"])
def test_fused_optimizers_match_torchs(name, options):
    def from_package(package):
        def make(model):
            groups = [
                {"params": model.blocks.parameters()},
                {"params": model.head.parameters(), "lr": 0.03},
            ]
            optimizer = getattr(package, name)(groups, lr=0.01, **options)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
            optimizer.register_step_post_hook(lambda *_: schedule.step())
            return optimizer

        return make

    twins = Twins(lambda: Net(sometimes_skips))
    theirs, ours = twins.train(
        5, theirs=from_package(torch.optim), ours=from_package(shardkit.optim)
    )
    saved = ours.state_dict()
    assert saved["param_groups"] == theirs.state_dict()["param_groups"]
    state = {i: {key: whole(t) for key, t in entry.items()} for i, entry in saved["state"].items()}
    torch.testing.assert_close(state, theirs.state_dict()["state"], rtol=1e-4, atol=1e-5)

    resumed = from_package(shardkit.optim)(twins.sharded)
    resumed.load_state_dict(saved)
    twins.train(1, theirs=lambda _: theirs, ours=lambda _: resumed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
@pytest.mark.parametrize(("name", "options"), SETTINGS[::2])
def test_plain_parameters_of_any_dtype_and_strides(dtype, name, options):
    results = []
    for package in (torch.optim, shardkit.optim):
        torch.manual_seed(0)
        param = torch.nn.Parameter(torch.randn(40, 3).to(dtype).t())
        optimizer = getattr(package, name)([param], lr=0.1, **options)
        for _ in range(2):
            param.grad = torch.randn(3, 40).to(dtype)
            optimizer.step()
        results.append(param)
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.998}), ("AdamW", {}), ("Muon", {}), ("Muon", {"weight_decay": 1.2})],
)
def test_factors_of_decay_are_not_rounded_to_a_narrow_dtype(dtype, name, options):
    results = []
    for package in (torch.optim, shardkit.optim):
        param = torch.nn.Parameter(torch.linspace(1, 2, 64).view(8, 8).to(dtype))
        eps = {"eps": 1e-3} if name == "AdamW" else {}  # The default is zero in float16.
        optimizer = getattr(package, name)([param], lr=0.02, **options, **eps)
        for step in range(100):
            param.grad = torch.full_like(param, name == "SGD" and step == 0)
            optimizer.step()
        results.append(param)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_muons_momentum_has_the_gradients_dtype():
    param = torch.nn.Parameter(torch.zeros(4, 4, dtype=torch.bfloat16))
    param.grad_dtype = torch.float32
    param.grad = torch.eye(4)
    optimizer = shardkit.optim.Muon([param])
    optimizer.step()
    torch.testing.assert_close(optimizer.state[param]["momentum_buffer"], 0.05 * torch.eye(4))
    assert param.diag().lt(0).all()


def test_a_grad_scaler_unscales_even_with_fused():
    param = torch.nn.Parameter(torch.zeros(3))
    optimizer = shardkit.optim.SGD([param], lr=1, fused=True)
    scaler = torch.amp.GradScaler(device_type())
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert param.eq(-1).all()


@on_ranks(2, transports=["auto"])
def test_a_step_runs_no_python_for_each_parameter():
    def python_calls(model):
        optimizer = shardkit.optim.AdamW(model.parameters())
        params = list(model.parameters())
        for _ in range(2):
            loss_of(model(batch(0, 0))).backward()
            calls = []
            sys.setprofile(lambda frame, event, _, calls=calls: calls.append(event))
            shardkit.optim.clip_grad_norm_(params, 1e-3)
            optimizer.step()
            optimizer.zero_grad()
            sys.setprofile(None)
        return calls.count("call")

    larger = Net()
    larger.blocks.extend(Block() for _ in range(10))
    assert python_calls(shard_blocks(larger)) == python_calls(shard_blocks(Net()))


@on_ranks(3)
def test_stock_muon():
    def make():
        net = Net()
        for name, param in net.named_parameters():
            param.requires_grad_(name.startswith("blocks") and param.ndim == 2)
        return net

    twins = Twins(make)
    twins.tolerance = 2e-3  # It orthogonalises in bfloat16.
    twins.train(theirs=lambda m: torch.optim.Muon([p for p in m.parameters() if p.requires_grad]))


@on_ranks(2)
def test_stock_lbfgs():
    # It flattens the gradients, which DTensor does only for even shards.
    twins = Twins(lambda: Net(block=lambda: Block(8, 12), width=8))
    twins.loss = lambda model, rank, step: loss_of(model(batch(rank, step, 8)))
    twins.tolerance = 1e-3
    size = dist.get_world_size()

    def plain_closure():
        twins.plain.zero_grad()
        twins.plain_backward(0)
        return sum(twins.loss(twins.plain, rank, 0).item() for rank in range(size)) / size

    def sharded_closure():
        twins.sharded.zero_grad()
        loss = twins.sharded_loss(0)
        loss.backward()
        dist.all_reduce(total := loss.detach())
        return total / size

    for model, closure in ((twins.plain, plain_closure), (twins.sharded, sharded_closure)):
        torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=3).step(closure)
    twins.assert_same()


@on_ranks(4, transports=["auto"])
def test_clipping_and_stepping_with_tensor_parallelism():
    mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("dp", "tp"))

    def shard(model):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model.blocks[1], mesh["tp"], plan)
        return shard_blocks(model, mesh=mesh["dp"])

    twins = Twins(lambda: Net(block=lambda: Block(hidden=12)), shard)

    def run(step):
        (sum(twins.loss(twins.plain, rank, step) for rank in (0, 1)) / 2).backward()
        twins.loss(twins.sharded, mesh["dp"].get_local_rank(), step).backward()
        torch.testing.assert_close(
            shardkit.optim.clip_grad_norm_(twins.sharded.parameters(), 0.1),
            torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1),
        )

    twins.train(
        run=run,
        theirs=lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9),
        ours=lambda model: shardkit.optim.SGD(model.parameters(), 0.1, 0.9),
    )

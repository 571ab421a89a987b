"""The model that a random program describes, and how it is cut into units."""

import functools
import math
import zlib
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

# No number of ranks divides these, and the last of four ranks gets no rows of WIDTH.
WIDTH, HIDDEN = 5, 7
ROOT = "root"


@dataclass
class BlockSpec:
    unit: str = "own"  # Or ROOT, or "listed": in one unit with the block before it.
    reshard: bool | int = True
    scalar: bool = False
    unused: bool = False
    tied_within: bool = False
    mask: str | None = None  # Forward writes to a weight through "data" or under "no_grad".
    checkpoint: str | None = None  # "around" the unit or "inside" it.
    reentrant: bool = False


@dataclass
class Program:
    """A program's fields with their defaults. Names of things that its model lacks are ignored."""

    mesh: tuple = (1,)  # (shards,) or (replicas, shards)
    transport: str = "c10d"
    blocks: dict = field(default_factory=dict)  # By a letter, the fields of a BlockSpec.
    ties: list = field(default_factory=list)  # Pairs of parameter names.
    frozen: list = field(default_factory=list)
    hooked: list = field(default_factory=list)
    reshard_root: bool | None = None
    zeros_for_unused: bool = False
    meta: bool = False
    float32: bool = False
    optimizer: str = "torch SGD"
    fsdp2: bool = False  # Whether to run FSDP2 too, if it can run this program.
    calls: list = field(default_factory=list)  # Pairs of a method of `Run` and its arguments.

    def __post_init__(self):
        self.size = math.prod(self.mesh)
        self.shards = self.mesh[-1]
        self.specs = {name: BlockSpec(**spec) for name, spec in self.blocks.items()}
        # A unit has the name and the options of its first block.
        self.unit_of, unit = {ROOT: ROOT}, ROOT
        for name, spec in self.specs.items():
            unit = self.unit_of[name] = {"own": name, ROOT: ROOT, "listed": unit}[spec.unit]

    def members(self, unit):
        return [name for name in self.specs if self.unit_of[name] == unit]

    def unit_of_parameter(self, name):
        return self.unit_of[name.split(".")[1]] if name.startswith("blocks.") else ROOT

    def reshards(self, unit):
        if unit == ROOT:
            return bool(self.reshard_root)
        reshard = self.specs[unit].reshard
        return True if reshard == 2 and self.shards % 2 else reshard

    def route(self, routes, rank):
        """The blocks that a rank calls, in order. By default that is each of them once."""
        route = routes[rank % len(routes)] if routes else self.specs
        return [name for name in route if name in self.specs]


def values(shape, *key):
    """Numbers that depend on the key alone, and so are the same in every process."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") - 0.5


def parameter(shape, *key):
    return nn.Parameter(values(shape, *key).to(torch.get_default_device()))


class Layer(nn.Module):
    def __init__(self, inputs, outputs, *key):
        super().__init__()
        self.weight = parameter((outputs, inputs), "weight", *key)
        self.bias = parameter((outputs,), "bias", *key)

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


def adapted(module, x):
    return x + x * module.adapter if hasattr(module, "adapter") else x


class Block(nn.Module):
    def __init__(self, name, spec):
        super().__init__()
        self.spec = spec
        self.up = Layer(WIDTH, HIDDEN, name, "up")
        self.down = Layer(HIDDEN, WIDTH, name, "down")
        if spec.scalar:
            self.scalar = parameter((), name, "scalar")
        if spec.unused:
            self.unused = parameter((WIDTH,), name, "unused")
        if spec.tied_within:
            self.gate = Layer(WIDTH, HIDDEN, name, "gate")
            self.gate.weight = self.up.weight

    def forward(self, x):
        if self.spec.checkpoint == "inside":
            return checkpoint(self._body, x, use_reentrant=self.spec.reentrant)
        return self._body(x)

    def _body(self, x):
        self._mask()
        hidden = self.up(x).tanh()
        if self.spec.tied_within:
            hidden = hidden * self.gate(x).sigmoid()
        change = self.down(hidden)
        return adapted(self, x + (change * self.scalar if self.spec.scalar else change))

    def _mask(self):
        weight = self.down.weight
        if self.spec.mask == "data":
            weight.data *= torch.ones(weight.shape).tril(2)
        elif self.spec.mask == "no_grad":
            with torch.no_grad():
                # Autograd refuses a second write, even of the same values, before backward.
                if weight.triu(3).any():
                    weight.tril_(2)


class Net(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.stem = Layer(WIDTH, WIDTH, "stem")
        self.blocks = nn.ModuleDict({n: Block(n, spec) for n, spec in program.specs.items()})
        self.head = Layer(WIDTH, HIDDEN, "head")
        names = self.by_name().keys()
        for source, target in program.ties:
            if source in names and target in names:
                owner, _, attribute = target.rpartition(".")
                setattr(self.get_submodule(owner), attribute, self.get_parameter(source))
        for name in names & set(program.hooked):
            # Linear, so that microbatches add up, and wrong if it sees only one rank's rows.
            self.get_parameter(name).register_hook(lambda grad: grad - 0.5 * grad.mean(0))
        for name in names & set(program.frozen):
            self.get_parameter(name).requires_grad_(False)

    def by_name(self):
        return dict(self.named_parameters(remove_duplicate=False))

    def part(self, name):
        return self if name == ROOT else self.blocks[name]

    def weight_of(self, name):
        return self.head.weight if name == ROOT else self.blocks[name].up.weight

    def read(self, name):
        """A number from a weight, without a call of its module."""
        return self.weight_of(name).sin().mean()

    def scale(self, name):
        self.blocks[name].down.weight.data.mul_(0.9)

    def forward(self, x, route, read=None, scale=None, scale_at=0):
        """Reads block `read` at the end, and writes to block `scale` after `scale_at` calls."""
        x = self.stem(x)
        for position, name in enumerate([*route, None]):
            if scale and position == scale_at:
                self.scale(scale)
            if name:
                x = self._call_block(self.blocks[name], x)
        return self.head(adapted(self, x + self.read(read) if read else x))

    @staticmethod
    def _call_block(block, x):
        if block.spec.checkpoint == "around":
            return checkpoint(block, x, use_reentrant=block.spec.reentrant)
        return block(x)


def sharded_net(program, fully_shard, mesh):
    with torch.device("meta" if program.meta else "cpu"):
        net = Net(program)
    policy = MixedPrecisionPolicy(torch.float32 if program.float32 else None)
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy)
    for unit in program.specs:
        if blocks := [net.blocks[name] for name in program.members(unit)]:
            listed = blocks if len(blocks) > 1 else blocks[0]
            shard(listed, reshard_after_forward=program.reshards(unit))
    shard(net, reshard_after_forward=program.reshard_root)
    if program.zeros_for_unused:
        net.set_reduce_scatter_unused_params(True)
    if program.meta:
        net.to_empty(device="cpu").load_state_dict(Net(program).state_dict())
    return net

"""Runs a random program on a sharded model, and records what the program can see."""

import functools
import warnings

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from program_model import HIDDEN, ROOT, WIDTH, Layer, Program, parameter, sharded_net, values
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from twins import whole

import shardkit.checkpoint
import shardkit.fsdp
import shardkit.optim


def local(tensor):
    # The engine watches `to_local`, so looking through it could hide a stale weight.
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def numbers(tensor):
    return None if tensor is None else local(tensor).tolist()


class Run:
    """The calls of a program, on the batches of `ranks`. They are the methods that take keywords.

    Unless it is `ours`, torch's optimizers and clipping stand in for shardkit's.
    """

    def __init__(self, program, net, ranks, ours=False, folder=None):
        self.program, self.net, self.ranks, self.ours = program, net, ranks, ours
        self.folder = folder
        self.params = net.by_name()
        self.held = net.state_dict()
        self.optimizer = self._make_optimizer()
        self.own_groups = {}  # The optimizer's, for each parameter that was added.
        self.draws = 0
        self.seen = {}

    def perform(self, name, arguments):
        """Makes one call. Returns what it showed, and the state after it, as lists of numbers."""
        self.seen = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            getattr(self, name)(**arguments)
        for key, param in self.params.items():
            self.seen["weight", key] = numbers(param)
            self.seen["grad", key] = numbers(param.grad)
        for key, value in self.held.items():
            self.seen["state dict", key] = numbers(value)
        return self.seen

    # Forward and backward.

    def backward(self, *, second=None, between=(), penalty=None, **forward):
        """One forward or two, other calls, and one backward for them and a penalty."""
        inputs = {}
        loss = self._loss(inputs, **forward)
        if second is not None:
            loss = loss + self._loss(inputs, **second)
        for name, arguments in between:
            getattr(self, name)(**arguments)
        self._differentiate(loss, penalty)
        for (draw, rank), x in inputs.items():
            if x.grad is not None:
                self.seen["input's grad", draw, rank] = numbers(x.grad * len(self.ranks))

    def evaluate(self, *, routes=()):
        with torch.no_grad():
            self._loss({}, routes)

    def penalize(self, *, name):
        self._penalty(name).backward()

    def _loss(self, inputs, routes=(), read=None, read_in_loss=None, scale=None, input_grad=False):
        self.draws += 1
        loss, writes = 0, self._writes(scale, routes)
        for rank in self.ranks:
            route = self.program.route(routes, rank)
            ran = {ROOT, *route}
            x = inputs[self.draws, rank] = values((2 + rank % 2, WIDTH), self.draws, rank)
            x.requires_grad_(input_grad)
            output = self.net(x, route, read if read in ran else None, **writes)
            self.seen["output", self.draws, rank] = numbers(output)
            if torch.is_grad_enabled():
                self._note_unsharded(ran)
            if read_in_loss in ran:
                output = output + self.net.read(read_in_loss)
            loss = loss + (output.double() - 1).square().mean()
        self._follow_added()
        return loss / len(self.ranks)

    def _writes(self, scale, routes):
        """The write comes as late as it can while it precedes the unit's call on every rank."""
        if scale is None:
            return {}
        unit = self.program.members(self.program.unit_of[scale])
        route = self.program.route(routes, 0)
        calls = [position for position, name in enumerate(route) if name in unit]
        return {"scale": scale, "scale_at": calls[0] if calls and len(routes) < 2 else 0}

    def _note_unsharded(self, ran):
        self.seen["unsharded", self.draws] = sorted(
            name for name in ran if not isinstance(self.net.weight_of(name), DTensor)
        )

    def _differentiate(self, loss, penalty):
        (loss + self._penalty(penalty) if penalty else loss).backward()

    def _penalty(self, name):
        return 0.1 * whole(self.params[name]).square().sum()

    # The units' own methods.

    def sync(self, *, on=True, unit=None):
        self._units(unit).set_requires_gradient_sync(on, recurse=unit is None)

    def all_reduce(self, *, on=True, unit=None):
        self._units(unit).set_requires_all_reduce(on, recurse=unit is None)

    def reshard_after_backward(self, *, on=True, unit=None):
        self._units(unit).set_reshard_after_backward(on, recurse=unit is None)

    def unshard(self, *, unit=ROOT):
        self._units(unit).unshard()
        self._follow_added()

    def reshard(self, *, unit=ROOT):
        self._units(unit).reshard()

    def _units(self, unit):
        return self.net.part(unit or ROOT)

    # Gradients and steps.

    def zero_grad(self, *, part=None, keep=False):
        """The optimizer's, or that of a part of the model."""
        (self.net.part(part) if part else self.optimizer).zero_grad(set_to_none=not keep)

    def clip(self, *, stock=False, norm=2, foreach=False):
        source = shardkit.optim if self.ours and not stock else torch.nn.utils

        def clip():
            total = source.clip_grad_norm_(self._distinct(), 0.5, float(norm), foreach=foreach)
            self.seen["norm",] = numbers(whole(total))

        self._unless_unsynced(clip)

    def step(self):
        self._unless_unsynced(self.optimizer.step)

    def step_by_hand(self):
        for param in self._distinct():
            if param.grad is not None:
                param.data.add_(param.grad, alpha=-0.05)

    def _unless_unsynced(self, action):
        self.seen["refused",] = False
        try:
            action()
        except RuntimeError as error:
            if "sync" not in str(error):
                raise
            self.seen["refused",] = True

    def _distinct(self):
        return list(dict.fromkeys(self.params.values()))

    def _make_optimizer(self):
        """Weight decay makes a zero gradient differ from none."""
        source, kind, *flags = self.program.optimizer.split()
        options = {"lr": 0.05, "weight_decay": 0.1} | dict.fromkeys(flags, True)
        if kind == "AdamW":
            options["eps"] = 1e-2  # A small one would magnify the rounding of small gradients.
        else:
            options["momentum"] = 0.5
        module = shardkit.optim if self.ours and source == "shardkit" else torch.optim
        params = self._distinct()
        if "foreach" in flags:
            # DTensor plans anew for each list of shapes, which is slow. Short lists recur.
            params = [{"params": params[start : start + 2]} for start in range(0, len(params), 2)]
        return getattr(module, kind)(params, **options)

    # Changes to the weights and to the model.

    def freeze(self, *, name, on=True):
        self.params[name].requires_grad_(not on)

    def assign(self, *, name):
        param = self.params[name]
        param.data = param.data * 0.9
        # In the plain model too, an earlier state dict keeps the old memory.
        self.held = {
            key: value for key, value in self.held.items() if self.params[key] is not param
        }

    def share_memory(self):
        for param in self._distinct():
            local(param).share_memory_()

    def state_dict(self):
        self.held = self.net.state_dict()
        self._follow_added()

    def load(self):
        """From a checkpoint of new values, into the state dict that is held."""
        self.draws += 1
        fresh = {p: values(p.shape, self.draws, key) for key, p in self.params.items()}
        self._load({key: fresh[self.params[key]] for key in self.held})

    def _load(self, state):
        path = f"{self.folder}/{self.draws}"
        shardkit.checkpoint.save(state, checkpoint_id=path)
        shardkit.checkpoint.load(self.held, checkpoint_id=path)

    def replace_head(self):
        self.draws += 1
        self.net.head = Layer(WIDTH, HIDDEN - 4, self.draws, self.ranks[0])
        self._track(dict(self.net.head.named_parameters("head")))

    def add_adapter(self, *, part=ROOT):
        adapter = self.net.part(part).adapter = parameter((WIDTH,), part, self.ranks[0])
        self._track({"adapter" if part == ROOT else f"blocks.{part}.adapter": adapter})

    def _track(self, added):
        self.params |= added
        self.held = {key: value for key, value in self.held.items() if key not in added}
        groups, alive = self.optimizer.param_groups, set(self.params.values())
        for group in groups:
            group["params"] = [param for param in group["params"] if param in alive]
        for key, param in added.items():
            self.optimizer.add_param_group({"params": [param]})
            self.own_groups[key] = groups[-1]

    def _follow_added(self):
        """Once they are sharded, the optimizer must hold the sharded ones."""
        self.params |= {key: group["params"][0] for key, group in self.own_groups.items()}


@functools.cache
def _mesh(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def run_on_rank(fields, ours, folder):
    """What this rank sees at each call, under shardkit if `ours` and else under FSDP2."""
    program = Program(**fields)
    library = shardkit.fsdp if ours else torch.distributed.fsdp
    net = sharded_net(program, library.fully_shard, _mesh(program.mesh))
    run = Run(program, net, [dist.get_rank()], ours, folder)
    return [run.perform(*call) for call in program.calls]

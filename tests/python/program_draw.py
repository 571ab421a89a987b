"""Draws a random program from a seed, as the fields of a `Program` that differ from their defaults.

Each program uses only some of the features, so that the few which it has meet often.
"""

import random

from program_model import ROOT
from ranks import TRANSPORTS

MESHES = [(1,), (2,), (2,), (2,), (3,), (3,), (4,), (2, 2), (2, 2), (2, 1), (1, 2)]
# Stock optimizers are slow on DTensors, so they get fewer programs. DTensor has no fused SGD.
OPTIMIZERS = {
    "shardkit SGD": 4,
    "shardkit AdamW": 4,
    "torch SGD": 2,
    "torch SGD foreach": 1,
    "torch AdamW": 0.5,
    "torch AdamW foreach": 0.5,
    "torch AdamW fused": 1,
}
FSDP2_FEATURES = """
    lists tied_within unused frozen reshard checkpoint zeros_for_unused routes read second between
    penalty sync all_reduce reshard_after_backward unshard evaluate clip step_by_hand state_dict
    share_memory
"""
OTHER_FEATURES = """
    ties scalar mask hooked meta rank_routes scale disorder assign load replace_head add_adapter
"""


def draw(seed):
    return _Drawing(seed).program()


def _given(**fields):
    return {name: value for name, value in fields.items() if value not in (None, False, [])}


class _Drawing:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.for_fsdp2 = self.chance(0.15)
        features = (FSDP2_FEATURES + ("" if self.for_fsdp2 else OTHER_FEATURES)).split()
        share = self.pick([0.2, 0.4, 0.6])
        self.features = {feature for feature in features if self.chance(share)}
        self.blocks = "abc"[: self.pick([1, 2, 2, 3, 3])]
        self.parts = [ROOT, *self.blocks]
        # The head's bias is never frozen, so that every rank has a backward to run.
        self.names = ["stem.weight", "stem.bias", "head.weight"] + [
            f"blocks.{block}.{name}"
            for block in self.blocks
            for name in ("up.weight", "up.bias", "down.weight", "down.bias")
        ]

    def chance(self, probability):
        return self.random.random() < probability

    def uses(self, feature, probability=0.5):
        return feature in self.features and self.chance(probability)

    def program(self):
        return _given(
            mesh=self.pick(MESHES),
            transport=self.pick(TRANSPORTS),
            blocks={name: self.block() for name in self.blocks},
            ties=[self.tie() for _ in range(2) if self.uses("ties", 0.7)],
            frozen=self.frozen(),
            hooked=self.uses("hooked", 1) and self.random.sample(self.names, 2),
            reshard_root=self.uses("reshard", 0.3),
            zeros_for_unused=self.uses("zeros_for_unused"),
            meta=self.uses("meta", 0.7),
            float32=self.chance(0.1),
            optimizer=self.random.choices(list(OPTIMIZERS), list(OPTIMIZERS.values()))[0],
            fsdp2=self.for_fsdp2,
            calls=self.calls(),
        )

    # The model.

    def block(self):
        checkpoint = self.uses("checkpoint") and self.pick(["around", "inside"])
        spec = _given(
            unit=self.uses("lists") and self.pick(["listed", "listed", ROOT]),
            scalar=self.uses("scalar"),
            unused=self.uses("unused"),
            tied_within=self.uses("tied_within"),
            mask=self.uses("mask") and self.pick(["data", "no_grad"]),
            checkpoint=checkpoint,
            reentrant=checkpoint and self.chance(0.5),
        )
        if self.uses("reshard", 0.7) or self.uses("read"):
            spec["reshard"] = self.pick([False, False, not self.for_fsdp2 and 2])
        return spec

    def tie(self):
        """Never of `down.weight`: one rank's write to it in forward would reach the next rank in
        the plain model, which runs them in turn."""
        in_root, in_block = self.pick([("head.weight", "up.weight"), ("stem.bias", "down.bias")])
        names = [in_root, *(f"blocks.{block}.{in_block}" for block in self.blocks)]
        return tuple(self.random.sample(names, 2))

    def frozen(self):
        prefixes = ["stem", *(f"blocks.{block}" for block in self.blocks), *self.names]
        chosen = tuple(self.pick(prefixes) for _ in range(3) if self.uses("frozen", 0.7))
        return [name for name in self.names if name.startswith(chosen)]

    # The calls.

    def calls(self):
        """Training steps, with other calls strewn in, and a forward that shows the last weights."""
        calls = []
        for _ in range(self.pick([2, 2, 3])):
            for call in self.training_step():
                while self.chance(0.25) and (other := self.other_call()):
                    calls.append(other)
                if not self.uses("disorder", 0.15):
                    calls.append(call)
        return [*calls, ("evaluate", {})]

    def training_step(self):
        switches = [name for name in ("sync", "all_reduce") if self.uses(name, 0.7)]
        unit = self.some_unit()
        for switch in switches:
            yield switch, {"on": False, **unit}
            yield self.backward()
        if switches:
            yield switches[0], unit
        yield self.backward()
        if self.uses("clip"):
            yield self.clip()
        yield "step_by_hand" if self.uses("step_by_hand") else "step", {}
        yield self.zero_grad()

    def other_call(self):
        name, part = {"name": self.pick(self.names)}, self.pick(self.parts)
        switch = {"on": self.chance(0.4), **self.some_unit()}
        choices = [
            ("penalty", ("penalize", name)),
            ("frozen", ("freeze", {**name, "on": self.chance(0.5)})),
            ("sync", ("sync", switch)),
            ("all_reduce", ("all_reduce", switch)),
            ("reshard_after_backward", ("reshard_after_backward", switch)),
            ("unshard", ("unshard", {"unit": part})),
            ("unshard", ("reshard", {"unit": part})),
            ("evaluate", ("evaluate", _given(routes=self.routes()))),
            ("disorder", self.zero_grad()),
            ("disorder", self.clip()),
            ("disorder", ("step", {})),
            ("assign", ("assign", name)),
            ("add_adapter", ("add_adapter", {"part": part})),
            *((n, (n, {})) for n in ("state_dict", "share_memory", "load", "replace_head")),
        ]
        calls = [call for feature, call in choices if feature in self.features]
        return self.pick(calls) if calls else None

    def some_unit(self):
        return _given(unit=self.chance(0.3) and self.pick(self.parts))

    def clip(self):
        stock = self.chance(0.25)
        # DTensor has no infinity norm of an empty shard.
        norm = self.pick([None, None, 1, not stock and "inf"])
        return "clip", _given(stock=stock, norm=norm, foreach=stock and self.chance(0.1))

    def zero_grad(self):
        part = self.pick([None, None, None, ROOT, ROOT, self.pick(self.parts)])
        return "zero_grad", _given(part=part, keep=self.chance(0.3))

    def backward(self):
        unit = {"unit": self.pick(self.parts)}
        evaluate = ("evaluate", _given(routes=self.routes()))
        between = [evaluate, evaluate, ("unshard", unit), ("reshard", unit), ("state_dict", {})]
        return "backward", self.forward() | _given(
            second=self.forward() if self.uses("second", 0.3) else None,
            between=self.uses("between", 0.4) and [self.pick(between)],
            penalty=self.uses("penalty") and self.pick(self.names),
        )

    def forward(self):
        return _given(
            routes=self.routes(),
            read=self.uses("read", 0.4) and self.pick(self.parts),
            read_in_loss=self.uses("read", 0.4) and self.pick(self.parts),
            scale=self.uses("scale") and self.pick(self.blocks),
            input_grad=self.chance(0.3),
        )

    def routes(self):
        """One for all ranks, or several that the ranks take in turn."""
        count = self.pick([2, 3, 4]) if self.uses("rank_routes", 0.7) else int(self.uses("routes"))
        return [self.route() for _ in range(count)]

    def route(self):
        if self.chance(0.6):
            return "".join(block for block in self.blocks if self.chance(0.6))
        return "".join(self.random.choices(self.blocks, k=len(self.blocks) + 1))

"""What a random program must see: the plain model, in one process, on all ranks' batches."""

from collections import defaultdict

import torch
from program_model import ROOT, Net
from program_run import Run


class PlainRun(Run):
    """Also follows which gradients a sharded model has not synced, and which calls are defined."""

    def __init__(self, program):
        super().__init__(program, Net(program), range(program.size))
        self.unsynced = set()  # Parameters with a part of their gradient not yet in `grad`.
        self.added = set()  # Parameters that stay unsharded until a forward or a state dict.
        self.keeps = False  # Whether a unit may stay unsharded from one pass to the next.
        self.diverged = False  # Whether ranks have taken different routes.
        units = set(program.unit_of.values())
        self.scatters, self.all_reduces = dict.fromkeys(units, True), dict.fromkeys(units, True)

    def perform(self, name, arguments):
        seen = super().perform(name, arguments)
        for key, param in self.params.items():
            if param in self.added:
                del seen["weight", key]
            if param in self.unsynced:
                del seen["grad", key]
        return seen

    def tied_units(self):
        """Those that share a parameter with another."""
        units = defaultdict(set)
        for name, param in self.params.items():
            units[param].add(self.program.unit_of_parameter(name))
        return {unit for sharing in units.values() if len(sharing) > 1 for unit in sharing}

    # Programs are drawn and shrunk blindly. These cut them down to what has one right result.

    def defined(self, name, arguments):
        """The call without its undefined options, or None if it is undefined altogether."""
        if not self._exists(arguments) or not self._allows(name, **arguments):
            return None
        if name != "backward":
            return name, arguments
        kept = self._defined_forward(arguments, alone="second" not in arguments)
        if "second" in kept:
            kept["second"] = self._defined_forward(kept["second"], alone=False)
        if "between" in kept:
            # As in FSDP2, these two free a weight that the backward of a read would need.
            reads = {"read", "read_in_loss"} & {*kept, *kept.get("second", ())}
            kept["between"] = [
                (other, options)
                for other, options in kept["between"]
                if self._exists(options) and not (reads and other in ("reshard", "state_dict"))
            ]
        if "penalty" in kept and not self._trains(kept["penalty"]):
            del kept["penalty"]
        return name, kept

    def _exists(self, arguments):
        return (
            arguments.get("unit", ROOT) in self.scatters
            and arguments.get("part", ROOT) in self.program.unit_of
            and arguments.get("name", "head.bias") in self.params
        )

    def _trains(self, name):
        return name in self.params and self.params[name].requires_grad

    def _allows(self, call, name=None, unit=None, part=ROOT, stock=False, **_):
        match call:
            case "all_reduce" if self.program.mesh[:-1] == (1,):
                return False  # FSDP2 holds a gradient back, though there is nothing to add to it.
            case "sync" | "all_reduce":  # Either unit's setting could hold for a tied weight.
                return unit not in self.tied_units()
            case "penalize":
                return self._trains(name) and self.params[name] not in self.added
            case "clip":  # torch's edits `grad` in place.
                return not (stock and self.unsynced)
            case "freeze" | "assign":
                return name is not None and not self.unsynced
            case "step_by_hand" | "replace_head":
                return not self.unsynced
            case "add_adapter":
                return not self.unsynced and not hasattr(self.net.part(part), "adapter")
        return True

    def _defined_forward(self, arguments, alone):
        program, kept = self.program, dict(arguments)
        for option in ("read", "read_in_loss"):
            if option in kept and not self._stays_unsharded(kept[option]):
                del kept[option]
        # A write before a second forward would change what the first one's backward needs.
        if "scale" in kept and not (alone and program.unit_of.get(kept["scale"], ROOT) != ROOT):
            del kept["scale"]
        # A unit may then be unsharded on only some ranks, and a write to it is refused.
        if "scale" in kept and self.keeps and self.diverged:
            del kept["scale"]
        # A tie unshards both units, so ranks that then mask or skip one write different values.
        if "scale" in kept and len(kept.get("routes", ())) > 1:
            masks = any(spec.mask for spec in program.specs.values())
            if masks and program.unit_of[kept["scale"]] in self.tied_units():
                del kept["scale"]
        return kept

    def _stays_unsharded(self, name):
        program = self.program
        if name not in program.unit_of or program.reshards(program.unit_of[name]):
            return False
        # A reentrant checkpoint runs its forward without gradients.
        spec = program.specs.get(name)
        return not (spec and spec.checkpoint == "around" and spec.reentrant)

    # Where the plain model acts otherwise than a rank.

    def _writes(self, scale, routes):
        self.diverged |= len(routes) > 1
        if scale is not None:
            self.net.scale(scale)
        return {}

    def _note_unsharded(self, ran):
        pass

    def _differentiate(self, loss, penalty):
        earlier = {param: param.grad for param in self._distinct()}
        self.net.zero_grad()
        loss.backward()
        self.unsynced |= {param for param in earlier if param.grad is not None}
        for param, grad in earlier.items():
            if grad is not None:
                param.grad = grad if param.grad is None else grad + param.grad
        for name, param in self.params.items():
            unit = self.program.unit_of_parameter(name)
            if self.program.zeros_for_unused and self.scatters[unit] and param.requires_grad:
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad
                self.unsynced.add(param)
            if self._syncs(unit):
                self.unsynced.discard(param)
        if penalty:
            self.penalize(name=penalty)

    def _syncs(self, unit):
        replicated = self.program.size > self.program.shards
        return self.scatters[unit] and (self.all_reduces[unit] or not replicated)

    def sync(self, *, on=True, unit=None):
        self.scatters |= dict.fromkeys([unit] if unit else self.scatters, on)
        self.all_reduce(on=on, unit=unit)

    def all_reduce(self, *, on=True, unit=None):
        self.all_reduces |= dict.fromkeys([unit] if unit else self.all_reduces, on)

    def reshard_after_backward(self, *, on=True, **_):
        self.keeps |= not on

    def unshard(self, **_):
        self.keeps = True

    def reshard(self, **_):
        pass

    def zero_grad(self, *, part=None, keep=False):
        super().zero_grad(part=part, keep=keep)
        self.unsynced -= set(self.net.part(part or ROOT).parameters())

    def _unless_unsynced(self, action):
        self.seen["refused",] = bool(self.unsynced)
        if not self.unsynced:
            action()

    def _follow_added(self):
        self.added.clear()

    def _load(self, state):
        for key, value in state.items():
            self.held[key].copy_(value)

    def _track(self, added):
        self.added |= set(added.values())
        super()._track(added)

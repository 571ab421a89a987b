"""Which random programs PyTorch's FSDP2 runs rightly."""

from program_model import ROOT

_FAILS_ON = {"assign", "load", "replace_head", "add_adapter"}
_WRITES = {"step", "step_by_hand", "freeze"}


class Fsdp2Limits:
    """Follows a `PlainRun`. `hold` stays true while the program keeps within the limits."""

    def __init__(self, plain):
        self._plain, program = plain, plain.program
        self._keeps = False  # Whether a backward may leave weights gathered.
        self._gathered = False
        self._reroutes = self._skips_all_reduce = False
        self.hold = not (
            program.hooked
            or program.meta
            or plain.tied_units()
            or any(spec.scalar or spec.mask for spec in program.specs.values())
            # It loses gradients of a unit that is called twice under a reentrant checkpoint.
            or any(s.checkpoint == "around" and s.reentrant for s in program.specs.values())
            # It would make new process groups for each unit, and never free them.
            or any(spec.reshard == 2 for spec in program.specs.values())
        )

    def before(self, name, arguments):
        unsynced = bool(self._plain.unsynced)
        if (
            name in _FAILS_ON
            # It neither refuses a step on unsynced gradients nor notices that they are dropped.
            or (unsynced and name in ("step", "clip", "zero_grad"))
            # Gathered weights do not follow their shards, and hide them from the module.
            or (self._gathered and (name in _WRITES or "part" in arguments))
            or arguments.get("norm") == "inf"  # DTensor has none for an empty shard.
        ):
            self.hold = False
        if name == "reshard_after_backward":
            self._keeps |= not arguments.get("on", True)
        elif name == "all_reduce":
            self._skips_all_reduce = self._plain.program.size > self._plain.program.shards
        elif name in ("unshard", "evaluate"):
            self._gathered = True
        elif name == "backward":
            self._gathered = self._keeps
            self._reroutes |= "routes" in arguments or "routes" in arguments.get("second", {})
            # The backward of a read may come after that of another forward has freed the weight.
            second = arguments.get("second")
            if second is not None and {"read", "read_in_loss"} & {*arguments, *second}:
                self.hold = False
            for call in arguments.get("between", ()):
                self.hold &= call[0] == "evaluate" and self._runs_forward(call[1])
            self.hold &= self._runs_forward(arguments.get("second", {}))
        if name in ("backward", "evaluate"):
            self.hold &= self._runs_forward(arguments)
        # Gradients that wait for an all-reduce must be of the same parameters in each backward.
        self.hold &= not (self._skips_all_reduce and self._reroutes)

    def _runs_forward(self, arguments):
        """All ranks must take one route. It must call the modules of a listed unit once, in order,
        and not recompute one of them alone."""
        program, routes = self._plain.program, arguments.get("routes", ())
        if len(routes) > 1 or "scale" in arguments:
            return False
        route = program.route(routes, 0)
        for unit in set(program.unit_of.values()) - {ROOT}:
            members = program.members(unit)
            if len(members) > 1 and (
                [name for name in route if name in members] != members
                or any(program.specs[name].checkpoint == "around" for name in members)
            ):
                return False
            if program.zeros_for_unused and unit not in route:
                return False
        return True

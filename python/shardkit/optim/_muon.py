from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _C, _mesh
from .._parts import parts_of
from .._torch_private import hide_from_compiler, local_of, spec_of
from ._shards import align_gradient, zeros_like

_OPTIONS = (
    "weight_decay",
    "momentum",
    "nesterov",
    "ns_coefficients",
    "eps",
    "ns_steps",
    "adjust_lr_fn",
)


class _Steps:
    """The engine's step for each set of ranks, and for the plain parameters on each device."""

    def __init__(self) -> None:
        self._steps: dict[object, _C.MuonStep] = {}
        self._layouts: dict[object, tuple[_C.MuonStep, int]] = {}

    def find(self, param: torch.Tensor) -> tuple[_C.MuonStep, int]:
        """Also gives the number of its layout. Every rank of its mesh must call it."""
        place = (
            (param.device_mesh, param.placements) if isinstance(param, DTensor) else param.device
        )
        if (place, param.shape) not in self._layouts:
            self._layouts[place, param.shape] = self._add(param)
        return self._layouts[place, param.shape]

    def _add(self, param: torch.Tensor) -> tuple[_C.MuonStep, int]:
        shape = list(param.shape)
        if not isinstance(param, DTensor):
            step = self._steps.setdefault(param.device, _C.MuonStep(None))
            return step, step.add_layout(shape, [([0] * param.ndim, shape, [0] * param.ndim)])
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(f"Muon cannot step a parameter that is placed as {param.placements}")
        ranks = _mesh.ranks_of(param.device_mesh)
        mesh = _mesh.mesh_on_device(ranks, param.device_mesh)
        step = self._steps.setdefault(tuple(ranks), _C.MuonStep(mesh))
        return step, step.add_layout(shape, parts_of(param))


class Muon(torch.optim.Muon):
    """``torch.optim.Muon``, in which each matrix is orthogonalised by one rank.

    It also takes a stack of matrices, such as experts, as a parameter of three dimensions. Every
    rank of the parameters' meshes must call ``step``.
    """

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        # torch's checks the options, but would refuse a stack.
        super().__init__([torch.empty(0, 0)], *args, **kwargs)
        if unknown := self.defaults.keys() - {"lr", *_OPTIONS}:
            raise NotImplementedError(f"shardkit.optim.Muon does not know {min(unknown)}")
        torch.optim.Optimizer.__init__(self, params, self.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for param in self.param_groups[-1]["params"]:
            if param.ndim not in (2, 3):
                self.param_groups.pop()
                raise ValueError(
                    f"Muon takes matrices and stacks of them, not a parameter of "
                    f"{list(param.shape)}; give that to another optimizer"
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step_groups()
        return loss

    @cached_property
    def _steps(self) -> _Steps:
        return _Steps()

    @torch.no_grad()
    @hide_from_compiler
    def _step_groups(self) -> None:
        work: dict[_C.MuonStep, list[Any]] = {}
        position = 0
        for group in self.param_groups:
            options = _C.MuonOptions(float(group["lr"]), *(group[name] for name in _OPTIONS))
            for param in dict.fromkeys(group["params"]):
                step, layout = self._steps.find(param)
                listed = work.setdefault(step, [])
                position += 1
                if param.grad is not None:
                    listed.append((*self._local_tensors(param), layout, position, options))
        for step, listed in work.items():
            step.run(listed)

    def _local_tensors(self, param: Any) -> list[torch.Tensor]:
        grad = param.grad
        if isinstance(param, DTensor) != isinstance(grad, DTensor) or (
            isinstance(param, DTensor) and not _mesh.placed_as(grad, spec_of(param))
        ):
            align_gradient(param)
        state = self.state[param]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = zeros_like(param.grad)
        return [*map(local_of, (param, param.grad, state["momentum_buffer"]))]

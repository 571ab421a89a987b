"""torch's optimizers and clipping, with the work done in a few fused calls on the local shards.

They are subclasses of torch's, with its arguments and state dicts. ``foreach`` and ``fused`` are
accepted and change nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from . import _C, _mesh, _torch_private
from ._torch_private import hide_from_compiler

__all__ = ["SGD", "Adam", "AdamW", "clip_grad_norm_"]


def _align_gradient(param: torch.Tensor) -> None:
    if not isinstance(param, DTensor) or not isinstance(param.grad, DTensor):
        raise TypeError("a parameter and its gradient must both be DTensors, or neither")
    param.grad = param.grad.redistribute(param.device_mesh, param.placements)


def _zeros_like(param: torch.Tensor) -> torch.Tensor:
    zeros = torch.zeros_like(_torch_private.local_of(param))
    if isinstance(param, DTensor):
        return _torch_private.make_dtensor(zeros, _torch_private.spec_of(param))
    return zeros


class _Fused(torch.optim.Optimizer):
    def _step_group(self, group: dict[str, Any]) -> None:
        raise NotImplementedError

    @hide_from_compiler
    def _step_groups(self) -> None:
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for option in ("capturable", "differentiable"):
                if group.get(option):
                    raise NotImplementedError(
                        f"shardkit.optim does not support {option}=True; torch.optim does"
                    )
        self._step_groups()
        return loss

    @hide_from_compiler
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            _C.drop_gradients(group["params"])

    # With fused=True, torch would have a GradScaler leave the unscaling to the step.
    @property
    def _step_supports_amp_scaling(self) -> bool:
        return False

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        pass


class _FusedAdam(_Fused):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """With ``fused=True`` a load puts each count on the device, and the step reads it."""
        super().__setstate__(state)
        for own in self.state.values():
            if isinstance(step := own.get("step"), torch.Tensor) and not step.is_meta:
                own["step"] = step.cpu()

    def _step_group(self, group: dict[str, Any]) -> None:
        def complete_state(param: torch.Tensor) -> dict[str, Any]:
            state: dict[str, Any] = self.state[param]
            state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
            for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]:
                if key not in state:
                    state[key] = _zeros_like(param)
            return state

        beta1, beta2 = group["betas"]
        _C.AdamStep(
            float(group["lr"]),
            float(beta1),
            float(beta2),
            group["eps"],
            group["weight_decay"],
            group["amsgrad"],
            group["maximize"],
            group["decoupled_weight_decay"],
        ).run(group["params"], self.state, _align_gradient, complete_state)


class Adam(_FusedAdam, torch.optim.Adam):
    """``torch.optim.Adam``, fused."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step(closure)


class AdamW(_FusedAdam, torch.optim.AdamW):
    """``torch.optim.AdamW``, fused."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step(closure)


class SGD(_Fused, torch.optim.SGD):
    """``torch.optim.SGD``, fused."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step(closure)

    def _step_group(self, group: dict[str, Any]) -> None:
        def complete_state(param: torch.Tensor) -> dict[str, Any]:
            state: dict[str, Any] = self.state[param]
            state["momentum_buffer"] = _zeros_like(param)
            return state

        _C.SgdStep(
            float(group["lr"]),
            group["momentum"],
            group["dampening"],
            float(group["weight_decay"]),
            group["nesterov"],
            group["maximize"],
        ).run(group["params"], self.state, _align_gradient, complete_state)


def _plan_norm(
    specs: list[_torch_private.Spec | None],
) -> tuple[_C.Mesh | None, list[bool], list[str]]:
    """Who takes part, and for each spec whether this rank counts its elements and, if its mesh has
    only some of those ranks, where in that mesh this rank is."""
    meshes = [spec.mesh for spec in specs if spec is not None]
    if not meshes:
        return None, [True] * len(specs), [""] * len(specs)
    everybody = sorted(_mesh.ranks_of(max(meshes, key=lambda mesh: mesh.size())))
    if not all(set(_mesh.ranks_of(mesh)) <= set(everybody) for mesh in meshes):
        everybody = sorted(_torch_private.ranks_spanned_by(meshes))

    def counts_here(spec: _torch_private.Spec | None) -> bool:
        if spec is None:
            return dist.get_rank() == everybody[0]
        return all(
            index == 0 or not placement.is_replicate()
            for index, placement in zip(
                spec.mesh.get_coordinate() or (), spec.placements, strict=True
            )
        )

    def place_in(spec: _torch_private.Spec | None) -> str:
        partial = spec is not None and spec.mesh.size() < len(everybody)
        return str(spec.mesh.get_coordinate()) if spec is not None and partial else ""

    places = [*map(place_in, specs)]
    stays_on_device = meshes[0].device_type != "cpu" and not any(places)
    mesh = (
        _mesh.mesh_on_device(everybody, meshes[0])
        if stays_on_device
        else _mesh.mesh_of_ranks(everybody)
    )
    return mesh, [*map(counts_here, specs)], places


@torch.no_grad()
@hide_from_compiler
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """``torch.nn.utils.clip_grad_norm_`` for sharded and plain parameters together.

    Returns the norm that one process would find, as an ordinary tensor. A plain parameter counts
    once, by the first rank's gradient. Every rank of the parameters' mesh must call it.
    """
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    # shardkit.fsdp imports this module.
    from .fsdp._steps import params_to_clip

    params = params_to_clip(params)
    return _C.clip(
        params, float(max_norm), float(norm_type), error_if_nonfinite, _align_gradient, _plan_norm
    )

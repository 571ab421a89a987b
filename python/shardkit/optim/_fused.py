"""torch's element-wise optimizers, with the work done in a few fused calls on the local shards."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _C
from .._torch_private import hide_from_compiler
from ._shards import align_gradient, zeros_like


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
                    state[key] = zeros_like(param)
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
        ).run(group["params"], self.state, align_gradient, complete_state)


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
            state["momentum_buffer"] = zeros_like(param)
            return state

        _C.SgdStep(
            float(group["lr"]),
            group["momentum"],
            group["dampening"],
            float(group["weight_decay"]),
            group["nesterov"],
            group["maximize"],
        ).run(group["params"], self.state, align_gradient, complete_state)

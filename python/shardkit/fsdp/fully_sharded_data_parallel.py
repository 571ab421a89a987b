"""FSDP1's interface, on the same units as ``fully_shard``."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    MixedPrecision,
    OptimStateDictConfig,
    ShardedOptimStateDictConfig,
    ShardedStateDictConfig,
    ShardingStrategy,
    StateDictConfig,
    StateDictSettings,
    StateDictType,
)
from torch.distributed.fsdp import fully_sharded_data_parallel as _torch_module
from torch.distributed.tensor import DTensor

from .. import _mesh, _torch_private, optim
from .._mesh import full_tensor
from .._stand_in import public_names
from ..checkpoint import _full, _optimizer
from . import _fsdp1_optim
from ._fsdp1_setup import Arguments, Setup
from ._state import STATE, UnitState, states_in
from ._summon import apply_to_full_params, summon
from ._torch_state import FlatParams

_CONFIGS: dict[StateDictType, tuple[type[StateDictConfig], type[OptimStateDictConfig]]] = {
    StateDictType.FULL_STATE_DICT: (FullStateDictConfig, FullOptimStateDictConfig),
    StateDictType.SHARDED_STATE_DICT: (ShardedStateDictConfig, ShardedOptimStateDictConfig),
}


def _settings(
    kind: StateDictType, config: StateDictConfig | None, optim_config: OptimStateDictConfig | None
) -> StateDictSettings:
    if kind not in _CONFIGS:
        raise NotImplementedError(
            f"shardkit has no flat parameters, so no {kind.name}; use SHARDED_STATE_DICT"
        )
    for given, expected in zip((config, optim_config), _CONFIGS[kind], strict=True):
        if given is not None and not isinstance(given, expected):
            raise ValueError(f"{kind.name} takes a {expected.__name__}, not {type(given).__name__}")
    return StateDictSettings(
        kind, config or _CONFIGS[kind][0](), optim_config or _CONFIGS[kind][1]()
    )


def _optim_form(model: nn.Module, group: object) -> _full.Form:
    config = FullyShardedDataParallel.get_state_dict_type(model).optim_state_dict_config
    rank0_only = _fsdp1_optim.on_rank_0(getattr(config, "rank0_only", False), group)
    return _full.Form(
        isinstance(config, FullOptimStateDictConfig), config.offload_to_cpu, rank0_only
    )


class FullyShardedDataParallel(nn.Module):
    """Stands in for torch's class of this name.

    Parameters are the plain model's, by name and shape, as DTensors. The wrapper shares the wrapped
    module's children, so it adds nothing to any name.
    """

    _fsdp_wrapped_module: nn.Module
    _shardkit_state: UnitState
    _is_fsdp_managed_module = True
    _fsdp_use_orig_params = True

    def __init__(
        self,
        module: nn.Module,
        process_group: Any = None,
        sharding_strategy: ShardingStrategy | None = None,
        cpu_offload: CPUOffload | None = None,
        auto_wrap_policy: Any = None,
        backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE,
        mixed_precision: MixedPrecision | None = None,
        ignored_modules: Iterable[nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        device_id: int | torch.device | None = None,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        use_orig_params: bool = False,
        ignored_states: Iterable[nn.Parameter] | Iterable[nn.Module] | None = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__()
        self.sharding_strategy = sharding_strategy or ShardingStrategy.FULL_SHARD
        self.mixed_precision = mixed_precision or MixedPrecision()
        self.cpu_offload = cpu_offload or CPUOffload()
        if (
            device_id is not None
            and torch.device(device_id).index is not None
            and torch.device(device_id).type != "cpu"
        ):
            torch.accelerator.set_device_index(torch.device(device_id))
        ignored = [*(ignored_modules or ()), *(ignored_states or ())]
        modules = {inner for m in ignored if isinstance(m, nn.Module) for inner in m.modules()}
        params = {p for p in ignored if isinstance(p, nn.Parameter)}
        setup = Setup(
            module, modules, params.union(*(m.parameters(recurse=False) for m in modules))
        )
        arguments = Arguments(
            process_group,
            self.sharding_strategy,
            self.cpu_offload,
            self.mixed_precision,
            param_init_fn,
            device_id,
            sync_module_states,
            device_mesh,
            use_orig_params=use_orig_params,
        )
        setup.shard(arguments, auto_wrap_policy)
        self._buffer_dtypes = setup.buffer_dtypes
        self._state_dict_settings = _settings(StateDictType.FULL_STATE_DICT, None, None)
        self._stand_in_for(module)

    def _stand_in_for(self, module: nn.Module) -> None:
        shared = ("_modules", "_buffers", "_non_persistent_buffers_set", "training", STATE)
        vars(self).update(
            {name: vars(module)[name] for name in shared},
            _parameters=_torch_private.parameters_of(module),
            _fsdp_wrapped_module=module,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in (STATE, "_modules", "_parameters")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._stand_in_for(self._fsdp_wrapped_module)

    @property
    def module(self) -> nn.Module:
        return self._fsdp_wrapped_module

    @property
    def rank(self) -> int:
        return _mesh.ranks_of(self._shardkit_state.options.layout.mesh).index(
            torch.distributed.get_rank()
        )

    def check_is_root(self) -> bool:
        return not self._shardkit_state.unit.is_nested

    # What Accelerate reads.

    _is_root = property(check_is_root)

    @property
    def _has_params(self) -> bool:
        return bool(self._flat_param.params)

    @property
    def _flat_param(self) -> FlatParams:
        return FlatParams(states_in(self))

    _handle = _flat_param

    def __getattr__(self, name: str) -> Any:
        if "_fsdp_wrapped_module" not in vars(self):
            return super().__getattr__(name)
        return getattr(self._fsdp_wrapped_module, name)

    def __getitem__(self, key: int) -> Any:
        return self._fsdp_wrapped_module[key]  # type: ignore[index]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._fsdp_wrapped_module(*args, **kwargs)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        if memo is None or self._fsdp_wrapped_module not in memo:
            yield prefix, self
        yield from self._fsdp_wrapped_module.named_modules(memo, prefix, remove_duplicate)

    def train(self, mode: bool = True) -> "FullyShardedDataParallel":
        self._fsdp_wrapped_module.train(mode)
        self.training = mode
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "FullyShardedDataParallel":
        self._fsdp_wrapped_module._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "FullyShardedDataParallel":
        """``fn`` sees the full parameters of its module's unit, and what it writes is kept."""
        apply_to_full_params(self._fsdp_wrapped_module, fn)
        return self

    @staticmethod
    def fsdp_modules(
        module: nn.Module, root_only: bool = False
    ) -> list["FullyShardedDataParallel"]:
        """The wrappers that were made by hand; the units that a policy picks need none."""
        found = [m for m in module.modules() if isinstance(m, FullyShardedDataParallel)]
        inner = (
            {m for outer in found for m in outer.modules() if m is not outer}
            if root_only
            else set()
        )
        return [m for m in found if m not in inner]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = [(state.unit, state.unit.sync) for state in states_in(self)]
        for unit, _ in before:
            unit.sync = False
        try:
            yield
        finally:
            for unit, sync in before:
                unit.sync = sync

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        return optim.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        """As FSDP1's, but the flat gradient has its elements in FSDP2's order."""
        if not callable(hook):
            raise ValueError(f"register_comm_hook: the hook must be callable, not {hook!r}")
        for each in states_in(self):
            each.collectives.set_fsdp1_hook(hook, state)

    @staticmethod
    def summon_full_params(
        module: nn.Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> AbstractContextManager[None]:
        """It serves models that ``fully_shard`` made too. Every rank must enter it."""
        if writeback and rank0_only:
            raise NotImplementedError("summon_full_params: rank0_only needs writeback=False")
        states = list(states_in(module, recurse))
        return summon(states, writeback, rank0_only, offload_to_cpu, with_grads)

    @staticmethod
    def get_state_dict_type(module: nn.Module) -> StateDictSettings:
        wrappers = FullyShardedDataParallel.fsdp_modules(module)
        if not wrappers:
            raise ValueError(f"{type(module).__name__} holds no FullyShardedDataParallel")
        return wrappers[0]._state_dict_settings

    @staticmethod
    def set_state_dict_type(
        module: nn.Module,
        state_dict_type: StateDictType,
        state_dict_config: StateDictConfig | None = None,
        optim_state_dict_config: OptimStateDictConfig | None = None,
    ) -> StateDictSettings:
        """Returns the settings that held before."""
        before = FullyShardedDataParallel.get_state_dict_type(module)
        settings = _settings(state_dict_type, state_dict_config, optim_state_dict_config)
        for wrapper in FullyShardedDataParallel.fsdp_modules(module):
            wrapper._state_dict_settings = settings
        return before

    @staticmethod
    @contextmanager
    def state_dict_type(
        module: nn.Module,
        state_dict_type: StateDictType,
        state_dict_config: StateDictConfig | None = None,
        optim_state_dict_config: OptimStateDictConfig | None = None,
    ) -> Iterator[None]:
        choose = FullyShardedDataParallel.set_state_dict_type
        before = choose(module, state_dict_type, state_dict_config, optim_state_dict_config)
        try:
            yield
        finally:
            choose(
                module,
                before.state_dict_type,
                before.state_dict_config,
                before.optim_state_dict_config,
            )

    @staticmethod
    def optim_state_dict(
        model: nn.Module,
        optim: torch.optim.Optimizer,
        optim_state_dict: dict[str, Any] | None = None,
        group: torch.distributed.ProcessGroup | None = None,
    ) -> dict[str, Any]:
        """By name, in the form that ``state_dict_type`` has set. Every rank must call it."""
        form = _optim_form(model, group)
        return _optimizer.get_state_dict(model, [optim], form, own=optim_state_dict)

    @staticmethod
    def optim_state_dict_to_load(
        model: nn.Module,
        optim: torch.optim.Optimizer,
        optim_state_dict: dict[str, Any],
        is_named_optimizer: bool = False,
        load_directly: bool = False,
        group: torch.distributed.ProcessGroup | None = None,
    ) -> dict[str, Any]:
        """The reverse: what ``optim.load_state_dict`` takes. Every rank must call it."""
        if is_named_optimizer:
            raise NotImplementedError("shardkit does not support is_named_optimizer")
        rank0_only = _optim_form(model, group).rank0_only
        state = _fsdp1_optim.to_load(optim_state_dict, model, optim, rank0_only)
        if load_directly:
            optim.load_state_dict(state)
        return state

    full_optim_state_dict = staticmethod(_fsdp1_optim.full_optim_state_dict)
    sharded_optim_state_dict = staticmethod(_fsdp1_optim.sharded_optim_state_dict)
    shard_full_optim_state_dict = staticmethod(_fsdp1_optim.shard_full_optim_state_dict)
    flatten_sharded_optim_state_dict = staticmethod(_fsdp1_optim.flatten_sharded_optim_state_dict)
    scatter_full_optim_state_dict = staticmethod(_fsdp1_optim.scatter_full_optim_state_dict)
    rekey_optim_state_dict = staticmethod(_fsdp1_optim.rekey_optim_state_dict)

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """In the form set by ``state_dict_type``. For the full one every rank must call it."""
        state = self._fsdp_wrapped_module.state_dict(
            destination=destination, prefix=prefix, keep_vars=keep_vars
        )
        config = self._state_dict_settings.state_dict_config
        dropped = getattr(config, "rank0_only", False) and self.rank != 0
        for key in [key for key in state if key.startswith(prefix)]:
            value = state[key]
            if isinstance(value, torch.Tensor):
                if isinstance(config, FullStateDictConfig):
                    value = full_tensor(value, copy=True)
                elif isinstance(value, DTensor) and not keep_vars:
                    value = value.clone()  # FSDP1's are copies, which programs keep as snapshots.
                value = value.to(self._buffer_dtypes.get(key.removeprefix(prefix), value.dtype))
                state[key] = value.cpu() if config.offload_to_cpu else value
            if dropped:
                del state[key]
        return state

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._fsdp_wrapped_module._load_from_state_dict(*args, **kwargs)


__all__ = [*public_names(globals(), _torch_module)]

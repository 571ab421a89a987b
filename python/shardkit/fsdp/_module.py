"""The class that sharded modules gain, with the methods of torch's ``FSDPModule``."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _C, _torch_private
from .._torch_private import CHECKPOINT_WRAPPED, traced_only_inline
from . import _calls, _row_views
from ._backward import serve_split_backward, wrap_backward
from ._build import build_unit
from ._changes import before_pass, register_sharded_for_unsharded, rescan
from ._direct_calls import unwind_interrupted
from ._param import fsdp_param_of
from ._state import STATE, UnitState, state_of, states_in
from ._steps import before_step, watch_zero_grad
from ._torch_state import TorchState
from ._unset import watch_to_empty

# Frameworks find the units by torch's class.
_Base = nn.Module if TYPE_CHECKING else torch_fsdp.FSDPModule


class UnshardHandle(torch_fsdp.UnshardHandle):
    """What a call with ``async_op=True`` returns. Its work has been ordered already."""

    def wait(self) -> None:
        pass


def _refuse(method: str) -> NoReturn:
    raise NotImplementedError(
        f"shardkit has no {method}, since it runs its own collectives and buffers; remove the call"
    )


class FSDPModule(_Base):  # type: ignore[misc, valid-type]
    """A module that ``fully_shard`` has made a unit of."""

    _shardkit_state: UnitState
    _plain_class: type[nn.Module]
    # Hugging Face's generate reads this, and then keeps the ranks in step.
    _is_fsdp_managed_module = True
    _fsdp_use_orig_params = True
    _orig_cls_mro_index = 3

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A slice of a Sequential makes a new one of its class, which is no unit.
        return cls._plain_class(*args, **kwargs)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gathers this unit's own parameters until ``reshard`` or its next call."""
        unwind_interrupted()
        for unit in self._units(recurse=False):
            unit.unshard()
        return UnshardHandle() if async_op else None

    def reshard(self) -> None:
        for state in states_in(self, recurse=False):
            _calls.reshard(state)

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        for unit in self._units(recurse):
            unit.sync = unit.across_replicas = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        for unit in self._units(recurse):
            unit.across_replicas = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward must be a bool, not {reshard_after_forward!r}")
        for state in states_in(self, recurse):
            state.unit.reshard_after_forward = reshard_after_forward
            state.mirror_unit()

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        for unit in self._units(recurse):
            unit.reshard_after_backward = reshard_after_backward

    def set_memory_budget(self, spare_bytes: int) -> None:
        """For the outermost unit: lets so many bytes of weights stay gathered for backward.

        Those that save the most traffic are chosen after each forward, for the next.
        """
        self._shardkit_state.unit.set_memory_budget(spare_bytes)

    def set_modules_to_forward_prefetch(self, modules: list["FSDPModule"]) -> None:
        """The order is recorded from earlier passes, so only the number of modules counts."""
        if not all(isinstance(module, FSDPModule) for module in modules):
            raise ValueError("only modules that fully_shard was called on can be prefetched")
        unit = self._shardkit_state.unit
        unit.prefetch = max(unit.prefetch, len(modules))

    def set_modules_to_backward_prefetch(self, modules: list["FSDPModule"]) -> None:
        self.set_modules_to_forward_prefetch(modules)

    def set_gradient_divide_factor(self, factor: float) -> None:
        if not factor > 0:
            raise ValueError(f"the divide factor must be positive, not {factor}")
        for unit in self._units(recurse=False):
            unit.divide_factor = factor

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        self.set_gradient_divide_factor(factor)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        for unit in self._units(recurse=False):
            unit.gather_in_backward = unshard_in_backward

    def reset_iter_state(self) -> None:
        """For the handler of an exception that may have come on only some ranks. The others then
        raise too, and it returns once all have called it. Call it before any collective of yours.
        """
        unwind_interrupted()
        self._shardkit_state.unit.reset_iter_state()

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Gives zeros, and not None, to a parameter that no rank has used."""
        for unit in self._units(recurse):
            unit.zeros_for_unused = reduce_scatter_unused_params

    def finalize_backward(self, *, async_op: bool = False) -> UnshardHandle | None:
        """Reduces what backwards without sync have left, if sync is on now. Every rank must call
        it.
        """
        self._shardkit_state.unit.finish_backward()
        return UnshardHandle() if async_op else None

    # With these three, that part of the unit's traffic goes over torch's process groups.

    def set_custom_all_gather(self, comm: Any) -> None:
        for state in states_in(self, recurse=False):
            state.collectives.set_all_gather(comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        for state in states_in(self, recurse=False):
            state.collectives.set_reduce_scatter(comm)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: torch.Stream | None = None
    ) -> None:
        """The hook may change, in place, the unit's reduced gradients as one flat tensor. With or
        without ``stream`` it runs on the current one."""
        for state in states_in(self, recurse=False):
            state.collectives.set_reduced_hook(hook)

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Every backward ends with its reductions complete. Pipelines call it before each."""
        serve_split_backward()

    # What these ask for holds without them.

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Every backward ends with its reductions complete."""

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Reductions are always sums."""

    def set_post_optim_event(self, event: torch.Event | None) -> None:
        """Gathers are ordered after the current stream, which is made to wait for the event."""
        if event is not None:  # A CPU stream records none.
            event.wait()

    # These tune FSDP2's own buffers, streams and communicators. The engine has none of those.

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        """Reductions always have a communicator to themselves."""

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """The engine's pool gives the memory."""

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """The engine's pool gives the memory."""

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """Gradients are sent as they lie, or in buckets of a fixed size."""

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        """The engine's pool uses the memory again."""

    def set_unshard_in_current_stream(self, enable: bool, *, recurse: bool = True) -> None:
        """Copies always run on the current stream."""

    def _get_fsdp_state(self) -> TorchState:
        return TorchState(self._shardkit_state)

    def _rescan(self) -> None:
        """A state dict must hold the tensors that will be trained."""
        unwind_interrupted()
        for state in states_in(self, recurse=False):
            if state.unit.is_idle:
                rescan(state)
        self.reshard()
        _row_views.write_back()

    def _units(self, recurse: bool) -> Iterator[_C.Unit]:
        return (state.unit for state in states_in(self, recurse))

    # nn.Module's own methods.

    @traced_only_inline
    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        # Around the module's hooks, so that they see unsharded parameters too.
        return _calls.run(self._shardkit_state, self, super()._call_impl, args, kwargs)

    @traced_only_inline
    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # Every listing of parameters passes here, also one that begins above the unit.
        if not torch.compiler.is_dynamo_compiling():
            unwind_interrupted()
        return super().named_modules(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        unset = self._shardkit_state.unset
        unset.forget_set()
        result = super(torch_fsdp.FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]
        unset.mark()
        for state in states_in(self, recurse=False):
            for fsdp_param in state.params:
                fsdp_param.restore_hooks()
        return result

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._rescan()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Full tensors load as well as DTensors; each rank takes its part."""
        self._rescan()
        for name, param in self.named_parameters(remove_duplicate=False):
            fsdp_param = fsdp_param_of(param)
            # A checkpoint wrapper puts its name into the keys only when its own turn comes.
            for key in {prefix + name, prefix + name.replace(f"{CHECKPOINT_WRAPPED}.", "")}:
                if (
                    fsdp_param is not None
                    and fsdp_param.summoned is None
                    and fsdp_param.is_full(state_dict.get(key))
                ):
                    state_dict[key] = fsdp_param.cut(state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """An independent sharded model. Every rank must make the copy."""
        for state in states_in(self):
            rescan(state)
            _calls.reshard(state)
        for param in self.parameters():
            if id(param) not in memo and (fsdp_param := fsdp_param_of(param)) is not None:
                memo[id(fsdp_param)] = twin = fsdp_param.clone()
                memo[id(param)] = twin.sharded
        module = memo[id(self)] = object.__new__(self._plain_class)
        left_out = (STATE, *_torch_private.COMPOSABLE_STATES, "_compiled_call_impl")
        fields = {name: value for name, value in vars(self).items() if name not in left_out}
        module.__setstate__(copy.deepcopy(fields, memo))  # type: ignore[no-untyped-call]
        state = self._shardkit_state
        ignored = [getattr(owner, name) for owner, name in state.living_ignored_places()]
        ignored = [param for param in ignored if fsdp_param_of(param) is None]
        parts = [(part.options, [memo[id(p.sharded)] for p in part.params]) for part in state.parts]
        build_unit([module], state.options, copy.deepcopy(ignored, memo), parts)
        for copied in states_in(module, recurse=False):
            copied.unit.divide_factor = state.unit.divide_factor
            copied.unit.zeros_for_unused = state.unit.zeros_for_unused
        become_fsdp_module(module)
        return module


def _refusing(method: Callable[..., Any]) -> Callable[..., NoReturn]:
    return functools.wraps(method, ["__name__"])(lambda *args, **kwargs: _refuse(method.__name__))


# torch's other methods would run on state that is not there.
for _name, _method in inspect.getmembers(torch_fsdp.FSDPModule, inspect.isfunction):
    if _name not in vars(FSDPModule):
        setattr(FSDPModule, _name, _refusing(_method))


def _through_unit(method: Callable[..., Any]) -> Callable[..., Any]:
    @traced_only_inline
    def call(self: FSDPModule, *args: Any, **kwargs: Any) -> Any:
        state = self._shardkit_state
        if state.traced or (not torch.compiler.is_dynamo_compiling() and id(self) in state.running):
            return method(self, *args, **kwargs)
        return _calls.run(state, self, method, (self, *args), kwargs)

    return functools.update_wrapper(call, method)


def _compilable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo begins no graph in torch's own code, such as the forward of a Sequential."""
    if not getattr(forward, "__module__", "").startswith("torch.nn."):
        return forward

    def call_forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(self, *args, **kwargs)

    return functools.update_wrapper(call_forward, forward)


@functools.cache
def _fsdp_class(plain: type[nn.Module]) -> type[nn.Module]:
    members = {"_plain_class": plain, "forward": _through_unit(_compilable(plain.forward))}
    # Libraries look a model's file up by its class.
    return type(
        f"FSDP{plain.__name__}", (FSDPModule, plain), members | {"__module__": plain.__module__}
    )


@functools.cache
def _register_global_hooks() -> None:
    register_optimizer_step_pre_hook(before_step)
    wrap_backward()
    watch_to_empty()
    watch_zero_grad()
    register_module_parameter_registration_hook(register_sharded_for_unsharded)  # type: ignore[arg-type]


def become_fsdp_module(module: nn.Module) -> None:
    module.__class__ = _fsdp_class(type(module))  # type: ignore[arg-type]
    state = state_of(module)
    assert state is not None
    for each in (state, *state.parts):
        each.before_pass = functools.partial(before_pass, weakref.ref(each))
        each.unit.set_before_pass(each.before_pass)
    _torch_private.set_fsdp_state(module, TorchState(state))
    _register_global_hooks()


class _RegisteredMethod:
    """Holds its module weakly, since the module holds it."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module = weakref.ref(module)
        self._function = function
        self._call = _through_unit(function)
        self.__doc__ = function.__doc__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(functools.partial(self._function, None))

    @traced_only_inline
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module(), *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_RegisteredMethod":
        return _RegisteredMethod(memo[id(self._module())], self._function)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Has a method run with the unit gathered, as ``forward`` does, if the module is a unit."""
    if state_of(module) is None:
        return
    module = getattr(module, "_fsdp_wrapped_module", module)
    method = getattr(module, method_name, None)
    if not callable(method):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}")
    bound = getattr(method, "__self__", None) is module
    function = method.__func__ if bound else lambda _, *args, **kwargs: method(*args, **kwargs)
    setattr(module, method_name, _RegisteredMethod(module, function))


def share_comm_ctx(modules: list[FSDPModule]) -> None:
    """Units on one mesh share their communicators and buffers as it is."""

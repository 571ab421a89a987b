"""One parameter of a unit, in its sharded and its unsharded form."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C, _mesh, _subclasses, _torch_private
from .._torch_private import Spec, SpmdTypes, hide_from_compiler
from ._subclass_gather import Gather, Shard, Subclass, gather_rows

# By the ids of its tensors, which it keeps alive. A weak reference to a tensor would keep
# to_empty from swapping it.
_by_id: "weakref.WeakValueDictionary[int, FSDPParam]" = weakref.WeakValueDictionary()
# A module that is sharded later may still hold the original of a tied weight.
_by_original = WeakIdKeyDictionary()


def fsdp_param_of(param: torch.Tensor) -> "FSDPParam | None":
    fsdp_param = _by_id.get(id(param))
    if fsdp_param is not None and fsdp_param.has(param):
        return fsdp_param
    reference = _by_original.get(param)  # type: ignore[no-untyped-call]
    return reference and reference()  # type: ignore[no-any-return]


def is_over_a_shard(local: torch.Tensor) -> bool:
    storage = _torch_private.storage_id(local)
    return any(
        _torch_private.storage_id(_torch_private.local_of(fsdp_param.sharded)) == storage
        for fsdp_param in _by_id.values()
    )


class Owner(Protocol):
    unit: _C.Unit


class Place(NamedTuple):
    module: weakref.ref[nn.Module]
    name: str
    parameters: dict[str, Any]
    unit: int  #: The id of the first module of the unit that it lies in.


class FSDPParam:
    """``sharded`` is the DTensor that users hold, and ``unsharded`` what modules compute with."""

    # The engine's ModuleBinding reads the first seven.
    __slots__ = (  # noqa: RUF023
        "sharded", "unsharded", "summoned", "tp_spec", "places", "last_grad", "stand_in",
        "__dict__", "__weakref__",
    )  # fmt: skip

    #: Grows whenever any of them gets another sharded parameter or owner.
    generation = 0

    sharded: nn.Parameter

    def __init__(
        self,
        original: torch.Tensor,
        spec: Spec,
        dim: int,
        mesh: _C.Mesh,
        home: torch.device,
        summed_dims: frozenset[int],
        sharded: nn.Parameter | None = None,
        spmd_types: SpmdTypes | None = None,
        subclass: Subclass | None = None,
    ) -> None:
        """The sharded parameter is cut from the original, unless it is given."""
        self.dim = dim
        self.mesh = mesh
        self.home = home
        self.subclass = subclass
        #: If the original was a DTensor, so is the unsharded form, and we shard its local tensor.
        self.tp_spec = _torch_private.spec_of(original) if isinstance(original, DTensor) else None
        #: With these the original stands for such a DTensor, and the unsharded form stays plain.
        self.spmd_types = spmd_types
        if spmd_types is not None:
            self.tp_spec = spmd_types.spec
        self.summed_dims = summed_dims  #: Those of its mesh over which the engine reduces it.
        self.shape = _torch_private.local_of(original).shape
        self.shape_text = str(list(self.shape))  #: Dynamo would turn numbers into symbols.
        self._begin(
            _parameter(self.cut(original, spec), like=original) if sharded is None else sharded
        )
        notes = _torch_private.SPMD_NOTES if spmd_types else ()
        self._spmd_notes = {
            name: vars(self.sharded).pop(name) for name in notes if name in vars(self.sharded)
        }
        _by_original[original] = weakref.ref(self)
        if hooks := _torch_private.gradient_hooks_of(original):
            hook = functools.partial(_run_hooks_on_full_gradient, weakref.ref(self), hooks)
            _torch_private.set_gradient_hook(self.sharded, hook)
        _torch_private.share_post_accumulate_hooks(original, self.sharded)

    def _begin(self, sharded: nn.Parameter) -> None:
        self.unsharded: nn.Parameter | None = None
        self.summoned: nn.Parameter | None = None  #: Shown instead of the sharded form.
        self.places: list[Place] = []
        self.last_grad: DTensor | None = None  #: The engine uses it again if nobody else has it.
        self.owner: weakref.ref[Owner] | None = None
        # In its owner.
        self.name = ""
        self.index = 0
        #: For a subclass: what the engine takes for the local shard, and the one that it is for.
        self.stand_in: torch.Tensor | None = None
        self._local: torch.Tensor | None = None
        self._set_sharded(sharded)

    def unit(self) -> _C.Unit | None:
        owner = None if self.owner is None else self.owner()
        return None if owner is None else owner.unit

    def has(self, tensor: object) -> bool:
        return tensor is not None and (
            tensor is self.sharded or tensor is self.unsharded or tensor is self.summoned
        )

    def cut(self, full: torch.Tensor, spec: Spec | None = None) -> DTensor:
        """This rank's shard of a tensor like the original, in memory of its own."""
        spec = spec or self._spec_as(full.dtype)
        local = _torch_private.local_of(full).detach()
        if _subclasses.gathers_itself(local):
            shards = self.mesh.shards
            chunk = _subclasses.chunk_of(local, self.dim, shards, self.mesh.rank % shards)
            own = _subclasses.exact_copy(chunk)
            return _torch_private.make_dtensor(own if own.is_meta else own.to(self.home), spec)
        rows = _C.shard_of(local, self.dim, self.mesh)
        device = rows.device if rows.is_meta else self.home
        return _torch_private.make_dtensor(
            _C.copy_in_format(rows, spec.stride, spec.shape, device), spec
        )

    def is_full(self, tensor: object) -> bool:
        """Whether it is like the original, not like the sharded parameter."""
        if not isinstance(tensor, torch.Tensor) or tensor.shape != self.sharded.shape:
            return False
        if isinstance(tensor, DTensor):
            return self.tp_spec is not None and _mesh.placed_as(tensor, self.tp_spec)
        return self.tp_spec is None

    def clone(self) -> "FSDPParam":
        """With a copy of the values, in no module and no unit."""
        twin = copy.copy(self)
        twin.subclass = copy.copy(self.subclass)
        local = _torch_private.local_of(self.sharded).detach()
        values = self.like_sharded(_subclasses.exact_copy(local))
        twin._begin(_parameter(values, like=self.sharded))
        return twin

    def install(self, module: nn.Module, name: str, unit: int) -> None:
        parameters = _torch_private.parameters_of(module)
        self.places.append(Place(weakref.ref(module), name, parameters, unit))
        if not self.has(parameters[name]):
            setattr(module, name, self.sharded)  # Some modules, such as RNNs, watch for this.
        parameters[name] = self.sharded if self.summoned is None else self.summoned

    def _exchange(self, old: torch.Tensor | None, new: torch.Tensor) -> None:
        _by_id[id(new)] = self
        for _, name, parameters, _ in self.places:
            if old is not None and parameters.get(name) is old:
                parameters[name] = new

    def summon(self, tensor: nn.Parameter | None) -> None:
        """Shows a tensor in place of the sharded parameter, or with None that one again."""
        before, self.summoned = self.summoned, tensor
        self._exchange(
            self.sharded if before is None else before, self.sharded if tensor is None else tensor
        )

    @hide_from_compiler
    def is_shown(self) -> bool:
        """Whether modules show it unsharded between passes, and nothing has outdated that."""
        return (unit := self.unit()) is not None and unit.shows_attribute(self.index)

    def like_sharded(self, local: torch.Tensor) -> DTensor:
        return _torch_private.make_dtensor(local, _torch_private.spec_of(self.sharded))

    @hide_from_compiler
    def wrap_gradient(self, local: torch.Tensor, reused: bool) -> DTensor:
        grad = self.like_sharded(local)
        self.last_grad = grad if reused else None
        return grad

    @hide_from_compiler
    def make_unsharded(self, blank: torch.Tensor) -> nn.Parameter:
        if self.subclass is not None:
            blank = self._gather_first_subclass(self.subclass)
        if self.tp_spec is not None and self.spmd_types is None:
            spec = _torch_private.make_spec(
                self.tp_spec.mesh, self.tp_spec.placements, self.sharded, blank.dtype
            )
            blank = _torch_private.make_dtensor(blank, spec)
        before, self.unsharded = self.unsharded, _parameter(blank, like=self.sharded)
        if self.spmd_types is not None:
            vars(self.unsharded).update(self._spmd_notes)
            self.spmd_types.restore(self.unsharded)
        if self.subclass is not None:
            self.subclass.keep(self.unsharded)
        self._exchange(before, self.unsharded)
        return self.unsharded

    def _gather_first_subclass(self, subclass: Subclass) -> torch.Tensor:
        """Only its own code can make one, and that needs a gather. Every rank must call it."""
        subclass.copy_first_replica(_torch_private.local_of(self.sharded))
        subclass.unsharded = None
        all_gather = functools.partial(gather_rows, subclass.mesh.get_group())
        return Gather([self.prepare_subclass()], all_gather).take()[0]

    def prepare_subclass(self) -> tuple[Subclass, Shard]:
        assert self.subclass is not None
        module = next((place.module() for place in self.places), None)
        return self.subclass, self.subclass.prepare(self.sharded, module)

    def follow_subclass(self) -> None:
        """Another stand-in tells the engine that the shard has been replaced."""
        local = _torch_private.local_of(self.sharded)
        if self.subclass is None or local is self._local:
            return
        if not _subclasses.gathers_itself(local):
            raise TypeError(
                f"{self.name!r} is no longer a tensor subclass; convert the model before sharding"
            )
        zero = torch.zeros((), dtype=local.dtype, device=local.device)
        self._local, self.stand_in = local, zero.expand(local.shape)
        self.subclass.forget_shared()

    @hide_from_compiler
    def plain_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        assert self.tp_spec is not None
        if self.spmd_types is not None:
            spec = _torch_private.make_spec(
                self.tp_spec.mesh, self.spmd_types.gradient_placements, self.sharded, gradient.dtype
            )
            gradient = _torch_private.make_dtensor(gradient, spec)
        assert isinstance(gradient, DTensor)
        placements = tuple(
            gradient.placements[i] if i in self.summed_dims else placement
            for i, placement in enumerate(self.tp_spec.placements)
        )
        if placements != gradient.placements:
            gradient = gradient.redistribute(placements=placements)
        return _torch_private.awaited(_torch_private.local_of(gradient))

    @hide_from_compiler
    def restore_hooks(self) -> None:
        _torch_private.restore_hooks(self.sharded)

    @hide_from_compiler
    def before_listing(self) -> None:
        """Has the sharded form follow what was done to the unsharded one: a write, or freezing."""
        if (unit := self.unit()) is not None:
            unit.keep_writes()
            unit.shows_attribute(self.index)

    def take_replacement(self) -> None:
        """Takes a DTensor of the same shape and placements that the user has put in all its
        places, as a load with ``assign=True`` does.

        A tie is kept. Any other replacement is a new parameter.
        """
        places = [place for place in self.places if place.module() is not None]
        found = [parameters.get(name) for _, name, parameters, _ in places]
        if not found or not all(self._can_be_sharded(tensor) for tensor in found):
            return
        self._set_sharded(found[0])
        for _, name, parameters, _ in places:
            parameters[name] = self.sharded

    def _can_be_sharded(self, tensor: object) -> bool:
        return (
            isinstance(tensor, DTensor)
            and fsdp_param_of(tensor) is None
            and _subclasses.gathers_itself(tensor) == (self.subclass is not None)
            and tensor.shape == self.sharded.shape
            and _mesh.placed_as(tensor, _torch_private.spec_of(self.sharded))
        )

    def move_sharded_into(self, param: nn.Parameter) -> None:
        """Makes a DTensor that an optimizer may hold already the sharded parameter."""
        _by_original.pop(param, None)  # type: ignore[no-untyped-call]
        torch.utils.swap_tensors(param, self.sharded)  # type: ignore[no-untyped-call]
        self._set_sharded(param)

    def as_data(self, value: torch.Tensor) -> torch.Tensor:
        """What ``sharded.data = value`` is to assign."""
        if value.shape != self.sharded.shape:
            raise ValueError(
                f"the .data of a sharded parameter of {list(self.sharded.shape)} cannot be set to "
                f"a tensor of {list(value.shape)}; assign a new nn.Parameter to the module instead"
            )
        if self.is_full(value):
            return self.cut(value)
        spec = _torch_private.spec_of(self.sharded)
        if isinstance(value, DTensor) and not _mesh.placed_as(value, spec):
            return value.redistribute(spec.mesh, spec.placements).detach()
        return value

    def _spec_as(self, dtype: torch.dtype) -> Spec:
        spec = _torch_private.spec_of(self.sharded)
        return _torch_private.make_spec(spec.mesh, spec.placements, self.sharded, dtype)

    def _set_sharded(self, sharded: Any) -> None:
        self.sharded = sharded
        _by_id[id(sharded)] = self
        FSDPParam.generation += 1
        self.follow_subclass()


@hide_from_compiler
def _run_hooks_on_full_gradient(
    reference: weakref.ref[FSDPParam],
    hooks: Mapping[int, Callable[..., Any]],
    gradient: torch.Tensor,
) -> torch.Tensor:
    """A hook from before sharding sees the full, averaged gradient, as in one process."""
    fsdp_param = reference()
    if fsdp_param is None or not hooks:
        return gradient
    full = gradient if fsdp_param.tp_spec is not None else _mesh.full_tensor(gradient)
    for hook in list(hooks.values()):
        if (result := hook(full)) is not None:
            full = result
    return full if fsdp_param.tp_spec is not None else fsdp_param.cut(full)


def _parameter(values: torch.Tensor, like: torch.Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values, requires_grad=like.requires_grad)
    vars(parameter).update(_subclasses.marks_of(like))
    return parameter

"""One sharded parameter as modules see it. The binding reads these fields by name."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C, _mesh, _torch_private
from .._torch_private import Spec, hide_from_compiler
from . import _shown

if TYPE_CHECKING:
    from ._state import UnitState

# By the ids of its tensors, which a face keeps alive. A weak reference to the leaf itself would
# keep to_empty from swapping it.
_by_id: "weakref.WeakValueDictionary[int, Face]" = weakref.WeakValueDictionary()
# A module that is sharded later may still hold the original of a tied weight.
_by_original = WeakIdKeyDictionary()


def face_of(param: torch.Tensor) -> "Face | None":
    face = _by_id.get(id(param))
    if face is not None and face.has(param):
        return face
    reference = _by_original.get(param)  # type: ignore[no-untyped-call]
    return reference and reference()  # type: ignore[no-any-return]


def is_over_a_shard(local: torch.Tensor) -> bool:
    storage = _torch_private.storage_id(local)
    return any(
        _torch_private.storage_id(_torch_private.local_of(face.leaf)) == storage
        for face in _by_id.values()
    )


class Place(NamedTuple):
    module: weakref.ref[nn.Module]
    name: str
    parameters: dict[str, Any]
    unit: int  #: The id of the first module of the unit that it lies in.


class Face:
    """The *leaf* is the DTensor that users hold, and the *whole* what modules compute with."""

    #: Grows whenever any face gets another leaf or owner.
    generation = 0

    leaf: nn.Parameter

    def __init__(
        self,
        original: torch.Tensor,
        spec: Spec,
        dim: int,
        mesh: _C.Mesh,
        home: torch.device,
        summed_dims: frozenset[int],
        leaf: nn.Parameter | None = None,
    ) -> None:
        """The leaf is cut from the original, unless it is given."""
        self.dim = dim
        self.mesh = mesh
        self.home = home
        #: If the original was a DTensor, the whole is one like it, and we shard its local tensor.
        self.inner = _torch_private.spec_of(original) if isinstance(original, DTensor) else None
        self.summed_dims = summed_dims
        self.shape = _torch_private.local_of(original).shape
        self.shape_text = str(list(self.shape))  #: Dynamo would turn numbers into symbols.
        self._begin(_parameter(self.cut(original, spec), like=original) if leaf is None else leaf)
        _by_original[original] = weakref.ref(self)
        if hooks := _torch_private.gradient_hooks_of(original):
            hook = functools.partial(_run_hooks_on_whole, weakref.ref(self), hooks)
            _torch_private.set_gradient_hook(self.leaf, hook)
        _torch_private.share_post_accumulate_hooks(original, self.leaf)

    def _begin(self, leaf: nn.Parameter) -> None:
        self.whole: nn.Parameter | None = None
        self.summoned: nn.Parameter | None = None  #: Shown instead of the leaf.
        self.places: list[Place] = []
        self.guards: list[tuple[weakref.ref[nn.Module], Any]] = []
        self.owner: weakref.ref[UnitState] | None = None
        # In its owner.
        self.name = ""
        self.index = 0
        self.binding = _C.FaceBinding(self)
        self._set_leaf(leaf)

    def state(self) -> "UnitState | None":
        """Of the unit that owns it."""
        return None if self.owner is None else self.owner()

    def has(self, tensor: object) -> bool:
        return tensor is not None and (
            tensor is self.leaf or tensor is self.whole or tensor is self.summoned
        )

    def cut(self, full: torch.Tensor, spec: Spec | None = None) -> DTensor:
        """This rank's shard of a tensor like the original, in memory of its own."""
        spec = spec or self._spec_as(full.dtype)
        rows = _C.shard_of(_torch_private.local_of(full).detach(), self.dim, self.mesh)
        device = rows.device if rows.is_meta else self.home
        return _torch_private.make_dtensor(
            _C.copy_in_format(rows, spec.stride, spec.shape, device), spec
        )

    def is_uncut(self, tensor: object) -> bool:
        """Whether it is like the original, not like the leaf."""
        if not isinstance(tensor, torch.Tensor) or tensor.shape != self.leaf.shape:
            return False
        if isinstance(tensor, DTensor):
            return self.inner is not None and lie_alike(tensor, self.inner)
        return self.inner is None

    def clone(self) -> "Face":
        """With a copy of the values, in no module and no unit."""
        twin = copy.copy(self)
        values = self.like_leaf(_torch_private.local_of(self.leaf).detach().clone())
        twin._begin(_parameter(values, like=self.leaf))
        return twin

    def install(self, module: nn.Module, name: str, unit: int) -> None:
        parameters = _torch_private.parameters_of(module)
        self.places.append(Place(weakref.ref(module), name, parameters, unit))
        if not self.has(parameters[name]):
            setattr(module, name, self.leaf)  # Some modules, such as RNNs, watch for this.
        parameters[name] = self.leaf if self.summoned is None else self.summoned

    def _exchange(self, old: torch.Tensor | None, new: torch.Tensor) -> None:
        _by_id[id(new)] = self
        for _, name, parameters, _ in self.places:
            if old is not None and parameters.get(name) is old:
                parameters[name] = new

    def summon(self, tensor: nn.Parameter | None) -> None:
        """Shows a tensor in place of the leaf, or with None the leaf again."""
        before, self.summoned = self.summoned, tensor
        self._exchange(
            self.leaf if before is None else before, self.leaf if tensor is None else tensor
        )

    @hide_from_compiler
    def show_as_attribute(self, shown: bool) -> None:
        for reference, name, _, _ in self.places:
            if (module := reference()) is not None:
                _shown.show(module, name, self) if shown else _shown.hide(module, name)

    @hide_from_compiler
    def is_shown(self) -> bool:
        """Whether the whole is in view between passes, and nothing has outdated it."""
        state = self.state()
        return state is not None and state.unit.shows_attribute(self.index)

    @hide_from_compiler
    def like_leaf(self, local: torch.Tensor) -> DTensor:
        return _torch_private.make_dtensor(local, _torch_private.spec_of(self.leaf))

    @hide_from_compiler
    def make_whole(self, blank: torch.Tensor) -> nn.Parameter:
        if self.inner is not None:
            spec = _torch_private.make_spec(
                self.inner.mesh, self.inner.placements, self.leaf, blank.dtype
            )
            blank = _torch_private.make_dtensor(blank, spec)
        before, self.whole = self.whole, _parameter(blank, like=self.leaf)
        self._exchange(before, self.whole)
        return self.whole

    @hide_from_compiler
    def plain_gradient(self, gradient: DTensor) -> torch.Tensor:
        assert self.inner is not None
        placements = tuple(
            gradient.placements[i] if i in self.summed_dims else placement
            for i, placement in enumerate(self.inner.placements)
        )
        if placements != gradient.placements:
            gradient = gradient.redistribute(placements=placements)
        return _torch_private.local_of(gradient)

    @hide_from_compiler
    def restore_hooks(self) -> None:
        _torch_private.restore_hooks(self.leaf)

    @hide_from_compiler
    def before_listing(self) -> None:
        """Has the leaf follow what was done to the whole in view: a write, or freezing."""
        if (state := self.state()) is not None:
            state.unit.keep_writes()
            state.unit.shows_attribute(self.index)

    def follow_replacement(self) -> None:
        """Takes as the leaf a tensor like it that the user has put in all its places, as a load
        with ``assign=True`` does. A tie is kept. Any other replacement is a new parameter.
        """
        places = [place for place in self.places if place.module() is not None]
        found = [parameters.get(name) for _, name, parameters, _ in places]
        if not found or not all(self._can_be_leaf(tensor) for tensor in found):
            return
        self._set_leaf(found[0])
        for _, name, parameters, _ in places:
            parameters[name] = self.leaf

    def _can_be_leaf(self, tensor: object) -> bool:
        return (
            isinstance(tensor, DTensor)
            and face_of(tensor) is None
            and tensor.shape == self.leaf.shape
            and lie_alike(tensor, _torch_private.spec_of(self.leaf))
        )

    def move_leaf_into(self, param: nn.Parameter) -> None:
        """Makes a DTensor that an optimizer may hold already the leaf."""
        _by_original.pop(param, None)  # type: ignore[no-untyped-call]
        torch.utils.swap_tensors(param, self.leaf)  # type: ignore[no-untyped-call]
        self._set_leaf(param)

    def as_data(self, value: torch.Tensor) -> torch.Tensor:
        """What ``leaf.data = value`` is to give the leaf."""
        if value.shape != self.leaf.shape:
            raise ValueError(
                f"the .data of a sharded parameter of {list(self.leaf.shape)} cannot be set to a "
                f"tensor of {list(value.shape)}; assign a new nn.Parameter to the module instead"
            )
        if self.is_uncut(value):
            return self.cut(value)
        spec = _torch_private.spec_of(self.leaf)
        if isinstance(value, DTensor) and not lie_alike(value, spec):
            return value.redistribute(spec.mesh, spec.placements).detach()
        return value

    def _spec_as(self, dtype: torch.dtype) -> Spec:
        spec = _torch_private.spec_of(self.leaf)
        return _torch_private.make_spec(spec.mesh, spec.placements, self.leaf, dtype)

    def _set_leaf(self, leaf: Any) -> None:
        self.leaf = leaf
        _by_id[id(leaf)] = self
        Face.generation += 1


@hide_from_compiler
def _run_hooks_on_whole(
    reference: weakref.ref[Face], hooks: Mapping[int, Callable[..., Any]], gradient: torch.Tensor
) -> torch.Tensor:
    """A hook from before sharding sees the whole, averaged gradient, as in one process."""
    face = reference()
    if face is None or not hooks:
        return gradient
    whole = gradient if face.inner is not None else _mesh.full_tensor(gradient)
    for hook in list(hooks.values()):
        if (result := hook(whole)) is not None:
            whole = result
    return whole if face.inner is not None else face.cut(whole)


def lie_alike(tensor: DTensor, spec: Spec) -> bool:
    return tensor.device_mesh == spec.mesh and tensor.placements == spec.placements


def _parameter(values: torch.Tensor, like: torch.Tensor) -> nn.Parameter:
    """Keeps the marks that users put on parameters, such as ``no_weight_decay``."""
    parameter = nn.Parameter(values, requires_grad=like.requires_grad)
    vars(parameter).update(vars(like))
    return parameter

"""One sharded parameter as modules see it. The binding reads these fields by name."""

import copy
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C, _torch_private
from .._torch_private import Spec, hide_from_compiler

if TYPE_CHECKING:
    from ._state import UnitState

# A face keeps its leaf alive, so the id is not reused. A weak reference to the leaf itself would
# keep to_empty from swapping it.
_by_leaf: "weakref.WeakValueDictionary[int, Face]" = weakref.WeakValueDictionary()
# A module that is sharded later may still hold the original of a tied weight.
_by_original = WeakIdKeyDictionary()


def face_of(param: torch.Tensor) -> "Face | None":
    face = _by_leaf.get(id(param))
    if face is not None and face.leaf is param:
        return face
    reference = _by_original.get(param)  # type: ignore[no-untyped-call]
    return reference and reference()  # type: ignore[no-any-return]


class Face:
    """The *leaf* is the DTensor that users hold, and the *whole* what modules compute with."""

    leaf: nn.Parameter

    def __init__(
        self,
        original: torch.Tensor,
        spec: Spec,
        dim: int,
        mesh: _C.Mesh,
        home: torch.device,
        summed_dims: frozenset[int],
    ) -> None:
        self.dim = dim
        self.mesh = mesh
        self.home = home
        #: If the original was a DTensor, the whole is one like it, and we shard its local tensor.
        self.inner = _torch_private.spec_of(original) if isinstance(original, DTensor) else None
        self.summed_dims = summed_dims
        self.shape = _torch_private.local_of(original).shape
        self.shape_text = str(list(self.shape))  #: Dynamo would turn numbers into symbols.
        self.whole: nn.Parameter | None = None
        self.summoned: nn.Parameter | None = None  #: Shown instead of the leaf.
        self.places: list[tuple[weakref.ref[nn.Module], str]] = []
        self.guards: list[tuple[weakref.ref[nn.Module], Any]] = []
        self.owner: weakref.ref[UnitState] | None = None
        self._set_leaf(_parameter(self.cut(original, spec), like=original))
        _by_original[original] = weakref.ref(self)

    def state(self) -> "UnitState | None":
        """Of the unit that owns it."""
        return None if self.owner is None else self.owner()

    def cut(self, full: torch.Tensor, spec: Spec | None = None) -> DTensor:
        """This rank's shard of a tensor like the original, in memory of its own."""
        spec = spec or self._spec_as(full.dtype)
        rows = _C.shard_of(_torch_private.local_of(full).detach(), self.dim, self.mesh)
        device = rows.device if rows.is_meta else self.home
        local = rows.to(device, copy=True, memory_format=torch.contiguous_format)
        return _torch_private.make_dtensor(local, spec)

    def is_uncut(self, tensor: object) -> bool:
        """Whether it is like the original, not like the leaf."""
        if not isinstance(tensor, torch.Tensor) or tensor.shape != self.leaf.shape:
            return False
        if isinstance(tensor, DTensor):
            return self.inner is not None and _lie_alike(tensor, self.inner)
        return self.inner is None

    def clone(self) -> "Face":
        """With a copy of the values, in no module and no unit."""
        twin = copy.copy(self)
        twin.whole = twin.summoned = twin.owner = None
        twin.places, twin.guards = [], []
        values = self.like_leaf(_torch_private.local_of(self.leaf).detach().clone())
        twin._set_leaf(_parameter(values, like=self.leaf))
        return twin

    def install(self, module: nn.Module, name: str) -> None:
        self.places.append((weakref.ref(module), name))
        setattr(module, name, self.leaf)  # Some modules, such as RNNs, watch for this.

    @hide_from_compiler
    def like_leaf(self, local: torch.Tensor) -> DTensor:
        return _torch_private.make_dtensor(local, _torch_private.spec_of(self.leaf))

    @hide_from_compiler
    def make_whole(self, blank: torch.Tensor) -> nn.Parameter:
        if self.inner is not None:
            spec = _torch_private.make_spec(
                self.inner.mesh, self.inner.placements, self.leaf.shape, blank.dtype
            )
            blank = _torch_private.make_dtensor(blank, spec)
        self.whole = _parameter(blank, like=self.leaf)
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
    def follow_replacement(self, expected: torch.Tensor) -> None:
        """Takes as the leaf what the user has put in its place. A tie is kept."""
        replacement = None
        for reference, name in list(self.places):
            module = reference()
            found = None if module is None else _torch_private.parameters_of(module).get(name)
            # A compiled graph puts back what it found in the module, which may be the whole.
            if found is expected or (found is not None and found is self.whole):
                continue
            lender = None if found is None else face_of(found)
            if module is None or found is None:
                self.places.remove((reference, name))
            elif lender is not None and lender is not self and lender.owner is not None:
                self.places.remove((reference, name))
                self._hand_over(module, name, lender)
            elif replacement is None and lender is not self:
                replacement = self._as_leaf(found, name)
        if replacement is not None:
            self._set_leaf(replacement)
        _C.show_face(self, expected is self.whole)

    def _hand_over(self, module: nn.Module, name: str, lender: "Face") -> None:
        """For a weight that was tied to another after sharding."""
        ours, theirs = self.state(), lender.state()
        assert ours is not None
        assert theirs is not None
        ours.borrow_from(theirs)
        lender.install(module, name)

    def _as_leaf(self, found: nn.Parameter, name: str) -> nn.Parameter:
        if isinstance(found, DTensor) and self.is_uncut(found):
            # In place, since an optimizer may hold it already. A plain tensor cannot be cut so.
            torch.utils.swap_tensors(found, _parameter(self.cut(found), like=found))  # type: ignore[no-untyped-call]
        spec = self._spec_as(found.dtype)
        if not (
            isinstance(found, DTensor) and found.shape == spec.shape and _lie_alike(found, spec)
        ):
            raise ValueError(
                f"{name!r} was replaced by a {type(found).__name__} of {list(found.shape)}, but "
                f"must be a DTensor of {list(spec.shape)} placed as {spec.placements}; use "
                "distribute_tensor, or give whole tensors to the sharded model's load_state_dict"
            )
        return found

    def _spec_as(self, dtype: torch.dtype) -> Spec:
        spec = _torch_private.spec_of(self.leaf)
        return _torch_private.make_spec(spec.mesh, spec.placements, spec.shape, dtype)

    def _set_leaf(self, leaf: nn.Parameter) -> None:
        self.leaf = leaf
        _by_leaf[id(leaf)] = self


def _lie_alike(tensor: DTensor, spec: Spec) -> bool:
    return tensor.device_mesh == spec.mesh and tensor.placements == spec.placements


def _parameter(values: torch.Tensor, like: torch.Tensor) -> nn.Parameter:
    """Keeps the marks that users put on parameters, such as ``no_weight_decay``."""
    parameter = nn.Parameter(values, requires_grad=like.requires_grad)
    vars(parameter).update(vars(like))
    return parameter

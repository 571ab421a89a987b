"""Which boxes of a DTensor this rank holds."""

import itertools

from torch.distributed.tensor import DTensor

from . import _C
from . import _torch_private as private

Run = tuple[int, int]  # An offset and a size.
Part = tuple[list[int], list[int], list[int]]  # Offsets, sizes, and offsets in the local tensor.


def _chunk(length: int, parts: int, index: int) -> Run:
    size = -(-length // parts)
    start = min(length, size * index)
    return start, min(size, length - start)


def _take(runs: list[Run], start: int, size: int) -> list[Run]:
    """The runs that positions `start` to `start + size` of the runs, laid end to end, come from."""
    taken = []
    for offset, length in runs:
        first, last = max(start, 0), min(start + size, length)
        if first < last:
            taken.append((offset + first, last - first))
        start -= length
    return taken


def _shard_runs(runs: list[Run], split_factor: int, parts: int, index: int) -> list[Run]:
    length = sum(size for _, size in runs)
    kept = []
    for piece in range(split_factor):
        piece_start, piece_size = _chunk(length, split_factor, piece)
        start, size = _chunk(piece_size, parts, index)
        kept += _take(runs, piece_start + start, size)
    return kept


def parts_of(tensor: DTensor) -> list[Part]:
    """A strided placement gives several boxes, and a rank outside the mesh holds none."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    runs = [[(0, size)] for size in tensor.shape]
    strided = False
    for mesh_dim, placement in enumerate(tensor.placements):
        if (factor := private.split_factor_of(placement)) is not None:
            dim = placement.dim  # type: ignore[attr-defined]
            runs[dim] = _shard_runs(runs[dim], factor, mesh.size(mesh_dim), coordinate[mesh_dim])
            strided = strided or factor > 1
        elif not (placement.is_replicate() or placement.is_partial()):
            raise _C.Error(f"its placement {placement!r} is unknown; redistribute it first")
    if not strided and private.has_own_shard_order(tensor):
        raise _C.Error("its mesh dimensions cut it in an order of their own; redistribute it first")
    expected = [sum(size for _, size in dim_runs) for dim_runs in runs]
    found = private.local_of(tensor)
    if list(found.shape) != expected and (found.numel() > 0 or 0 not in expected):
        raise _C.Error(
            f"its local tensor is {list(found.shape)} but its placements imply {expected}; "
            "for uneven shards, give DTensor.from_local the shape and stride"
        )
    placed = [
        zip(dim_runs, itertools.accumulate((size for _, size in dim_runs), initial=0), strict=False)
        for dim_runs in runs
    ]
    return [
        ([run[0] for run, _ in cell], [run[1] for run, _ in cell], [at for _, at in cell])
        for cell in itertools.product(*placed)
    ]

"""Copying a checkpoint into another format."""

import os
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from shardkit import _C


class ConvertResult(NamedTuple):
    format: str
    tensors: int
    bytes: int
    left_out: list[str]
    """The keys that the format has no place for, such as plain values in safetensors."""
    overflowed: list[str]
    """The tensors with finite elements that became infinite in the new dtype."""


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    format: Literal["shardkit", "dcp", "safetensors", "torch"] | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    strip_prefix: str = "",
    dtype: torch.dtype | None = None,
    max_file_bytes: int | None = None,
) -> ConvertResult:
    """Copies a checkpoint of any format, in bounded memory. One process calls it.

    It replaces nothing: the destination must not exist, or be a folder with no checkpoint.

    Args:
        format: By default, what the destination's ending implies, or else "shardkit". An ending
            such as ".ckpt" or ".tar" needs it.
        include: Shell globs for the dotted keys to keep, or for their beginnings; by default all.
        exclude: The same, for keys to leave out.
        strip_prefix: Taken, with its dot, from the keys that begin so.
        dtype: For floating-point tensors.
        max_file_bytes: For the formats that are folders; by default 5 GB.
    """
    result = ConvertResult(
        *_C.convert(
            os.fsencode(source),
            os.fsencode(destination),
            format,
            [include] if isinstance(include, str) else list(include),
            [exclude] if isinstance(exclude, str) else list(exclude),
            strip_prefix,
            dtype,
            max_file_bytes,
        )
    )
    if result.left_out:
        warnings.warn(f"convert: {result.format} has no place for {result.left_out}", stacklevel=2)
    if result.overflowed:
        warnings.warn(f"convert: values overflowed {dtype} in {result.overflowed}", stacklevel=2)
    return result

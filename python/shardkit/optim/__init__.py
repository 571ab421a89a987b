"""torch's optimizers and clipping, made for sharded parameters.

They are subclasses of torch's, with its arguments and state dicts. ``foreach`` and ``fused`` are
accepted and change nothing.
"""

from ._clip import clip_grad_norm_
from ._fused import SGD, Adam, AdamW
from ._muon import Muon

__all__ = ["SGD", "Adam", "AdamW", "Muon", "clip_grad_norm_"]

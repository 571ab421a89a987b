"""The model of examples/gpt/model.h. It draws its weights in the same order, so they are equal."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int, breaks: bool) -> None:
        super().__init__()
        self.heads = heads
        self.breaks = breaks
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))

    def attend(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        if self.breaks:
            torch._dynamo.graph_break()
        attended = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        return self.mix(attended.transpose(1, 2).flatten(2))


class Gpt(nn.Module):
    """`shard` is given each block as it is made, and last the whole model.

    With `breaks`, attention breaks the compiler's graph.
    """

    def __init__(
        self,
        layers: int,
        width: int,
        heads: int,
        context: int,
        shard: Callable[[nn.Module], object],
        breaks: bool = False,
    ) -> None:
        super().__init__()
        self.bytes = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential()
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)
        for _ in range(layers):
            block = Block(width, heads, breaks)
            shard(block)
            self.blocks.append(block)
        shard(self)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.bytes(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

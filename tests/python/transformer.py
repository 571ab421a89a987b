"""A small transformer whose attention can be made to break the compiler's graph."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from twins import shard_blocks

VOCABULARY = 11


class Attention(nn.Module):
    def __init__(self, width, breaks):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.breaks = breaks

    def forward(self, x):
        q, k, v = self.qkv(x).unsqueeze(1).chunk(3, -1)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])


class Layer(nn.Module):
    def __init__(self, width, breaks):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width, breaks)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.out(x).tanh()


class Transformer(nn.Module):
    def __init__(self, layers=12, width=7, breaks=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Layer(width, breaks) for _ in range(layers))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def sharded_transformer(**shape):
    torch.manual_seed(0)
    return shard_blocks(Transformer(**shape))


def tokens_of(rank, step, length=5):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randint(VOCABULARY, (2, length + 1), generator=generator)


def next_token_loss(model, tokens):
    return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def train_step(model, optimizer, step, loss=next_token_loss):
    optimizer.zero_grad()
    value = loss(model, tokens_of(dist.get_rank(), step))
    value.backward()
    optimizer.step()
    return value.item()

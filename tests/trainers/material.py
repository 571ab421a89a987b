"""The text and the small model that the trainers' jobs start from."""

import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEXT = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())


def passages(count, length):
    return [TEXT[at * length : (at + 1) * length] for at in range(count)]


def timing_rows():
    return torch.tensor([list(text.encode()) for text in passages(64, 64)])


class Stopwatch:
    """Times until the slowest rank is done."""

    def __init__(self):
        self.seconds = defaultdict(list)

    def start(self):
        torch.distributed.barrier()
        self._began = time.perf_counter()

    def stop(self, name):
        torch.distributed.barrier()
        self.seconds[name].append(time.perf_counter() - self._began)

    def wrap(self, owner, method, name):
        call = getattr(owner, method)

        def timed(*args, **kwargs):
            self.start()
            result = call(*args, **kwargs)
            self.stop(name)
            return result

        setattr(owner, method, timed)


def write_model(folder, tied=False):
    """A Llama with random weights, whose sizes do not divide by the ranks, and a byte tokenizer."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", "<pad>"]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(symbols),
        hidden_size=32,
        intermediate_size=45,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        bos_token_id=256,
        eos_token_id=257,
        pad_token_id=258,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def reductions_in(*models):
    """How many shardkit's engine has run for them."""
    fsdp = sys.modules.get("shardkit.fsdp")
    return sum(unit.reductions for model in models for unit in fsdp.summary(model)) if fsdp else 0

"""Fine-tunes a pretrained Hugging Face language model on a text file, then generates from it.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py TEXT

It is an ordinary FSDP2 script, but for the two imports from shardkit.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardkit.fsdp import fully_shard
from shardkit.optim import AdamW, clip_grad_norm_


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, found {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=positive, default=30, help="optimizer steps")
    parser.add_argument("--batch", type=positive, default=6, help="windows a step, over all ranks")
    parser.add_argument("--context", type=positive, default=64, help="tokens a window")
    parser.add_argument("--lr", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16")
    parser.add_argument("--recompute", action="store_true", help="checkpoint the activations")
    parser.add_argument("--no-dropout", action="store_true", help="same losses on any rank count")
    parser.add_argument("--prompt", default="\n", help="how the sample starts")
    parser.add_argument("--sample", type=positive, default=60, help="tokens to generate")
    return parser.parse_args()


def read_windows(options: argparse.Namespace, tokenizer) -> torch.Tensor:
    """One row for each offset in the text."""
    try:
        text = options.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        sys.exit(f"finetune: cannot read the text {options.text}: {error}")
    tokens = tokenizer(text, verbose=False).input_ids
    if len(tokens) < options.context:
        sys.exit(
            f"finetune: the text {options.text} has {len(tokens)} tokens, but --context needs "
            f"{options.context}; give a longer text"
        )
    return torch.tensor(tokens).unfold(0, options.context, 1)


def load_model(options: argparse.Namespace) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options.no_dropout:
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    return model


def shard(model: torch.nn.Module, options: argparse.Namespace) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if options.bf16 else None, torch.float32)
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    # The root goes last, and takes what is left: here the embeddings and the head tied to them.
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)


def train(model: torch.nn.Module, windows: torch.Tensor, options: argparse.Namespace) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    optimizer = AdamW(model.parameters(), lr=options.lr)
    batches = torch.Generator().manual_seed(0)
    torch.manual_seed(1 + rank)  # For dropout.
    model.train()
    for step in tqdm(range(1, options.steps + 1), disable=True if rank else None, leave=False):
        # Every rank draws the whole batch and takes its rows of it.
        offsets = torch.randint(len(windows), (options.batch,), generator=batches)
        tokens = windows[offsets[rank::ranks]]
        loss = model(tokens, labels=tokens, use_cache=False).loss * (len(tokens) / options.batch)
        (loss * ranks).backward()  # Gradients are averaged over the ranks.
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            tqdm.write(f"step {step:4}  loss {total.item():.6f}")


def generate(model: torch.nn.Module, tokenizer, options: argparse.Namespace) -> str:
    """A sharded model's forward needs every rank, so all of them draw the same sample."""
    model.eval()
    torch.manual_seed(0)
    tokens = model.generate(
        **tokenizer(options.prompt, return_tensors="pt"),
        max_new_tokens=options.sample,
        do_sample=True,
        synced_gpus=True,
        pad_token_id=tokenizer.eos_token_id,
    )
    text = tokenizer.decode(tokens[0], skip_special_tokens=True)
    # Control characters could steer the terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def main() -> None:
    options = parse_options()
    dist.init_process_group("gloo")
    try:
        if options.batch < dist.get_world_size():
            sys.exit(
                f"finetune: --batch must be at least {dist.get_world_size()}, one for each rank"
            )
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        windows = read_windows(options, tokenizer)
        model = load_model(options)
        shard(model, options)
        train(model, windows, options)
        sample = generate(model, tokenizer, options)
        if dist.get_rank() == 0:
            print(f"sample:\n{sample}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Trains with Lightning's Fabric or Trainer."""

import os
import sys

import lightning
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from comparison import SAVED_AT, STEPS
from lightning.fabric import strategies as fabric_strategies
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch import strategies as trainer_strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from material import Stopwatch, passages, reductions_in, timing_rows
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

MICROBATCHES = 2


def _batches(first_step):
    """This rank's microbatches."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rows = torch.tensor([list(text.encode()) for text in passages(4 * MICROBATCHES * STEPS, 48)])
    return [batch.chunk(ranks)[rank] for batch in rows.split(4)][MICROBATCHES * (first_step - 1) :]


def _shard(model, mesh):
    for module in (*model.model.layers, model):
        torch.distributed.fsdp.fully_shard(module, mesh=mesh["data_parallel"])
    return model


def _strategy(strategies, name, full, **for_fabric):
    if os.environ["WORLD_SIZE"] == "1":
        return "auto"
    if name == "model_parallel":
        return strategies.ModelParallelStrategy(
            data_parallel_size=2,
            tensor_parallel_size=1,
            save_distributed_checkpoint=not full,
            **for_fabric,
        )

    class OnCpus(strategies.FSDPStrategy):
        """Lightning refuses the class itself without a GPU."""

    kind = "full" if full else "sharded"
    return OnCpus(auto_wrap_policy={LlamaDecoderLayer}, state_dict_type=kind)


def _mean(value):
    value = value.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(value)
    return value.item() / int(os.environ["WORLD_SIZE"])


def _norm(model):
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    return (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).item()


def _export(model):
    options = state_dicts.StateDictOptions(full_state_dict=True)
    state = state_dicts.get_model_state_dict(model, options=options)
    if os.environ["RANK"] == "0":
        torch.save(state, "export.pt")


def fabric(weights, strategy, full=False, resume=None):
    strategy = _strategy(fabric_strategies, strategy, full, parallelize_fn=_shard)
    fabric = lightning.Fabric(
        accelerator="cpu", strategy=strategy, devices=int(os.environ["WORLD_SIZE"])
    )
    fabric.launch()
    model = AutoModelForCausalLM.from_pretrained(weights).train()
    if isinstance(strategy, fabric_strategies.FSDPStrategy):
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 1e-3))
    else:
        model = fabric.setup(model)
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 1e-3))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if resume:
        fabric.load(resume, state)
    batches, steps = iter(_batches(state["step"] + 1)), {}
    for step in range(state["step"] + 1, STEPS + 1):
        state["step"] = step
        total = 0
        for index, batch in zip(range(MICROBATCHES), batches, strict=False):
            with fabric.no_backward_sync(model, enabled=index < MICROBATCHES - 1):
                loss = model(batch, labels=batch).loss / MICROBATCHES
                fabric.backward(loss)
            total += loss
        steps[step] = _mean(total), _norm(model)
        optimizer.step()
        optimizer.zero_grad()
        if step == SAVED_AT:
            fabric.save("saved.ckpt", state)
    _export(model._forward_module)
    return {"steps": steps, "reductions": reductions_in(model)}


class Language(lightning.LightningModule):
    def __init__(self, weights):
        super().__init__()
        self.llama = AutoModelForCausalLM.from_pretrained(weights).train()
        self.steps, self.total = {}, 0

    def configure_model(self):
        if self.device_mesh is not None:
            _shard(self.llama, self.device_mesh)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)

    def training_step(self, batch):
        loss = self.llama(batch, labels=batch).loss
        self.total += loss.detach() / MICROBATCHES
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.steps[self.global_step + 1], self.total = (_mean(self.total), _norm(self)), 0


def trainer(weights, strategy, full=False, resume=None):
    saving = ModelCheckpoint("run", "{step}", every_n_train_steps=SAVED_AT, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=_strategy(trainer_strategies, strategy, full),
        max_steps=STEPS,
        accumulate_grad_batches=MICROBATCHES,
        callbacks=[saving],
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
    )
    model = Language(weights)
    # Lightning resumes the count of batches, and starts a plain loader from its beginning.
    batches = _batches(SAVED_AT + 1 if resume else 1) * 2
    trainer.fit(model, DataLoader(batches, batch_size=None), ckpt_path=resume)
    _export(model)
    return {"steps": model.steps, "reductions": reductions_in(model)}


def timed(weights, resume=None):
    """For benchmarks/trainers.py."""
    strategy = _strategy(fabric_strategies, "model_parallel", full=False, parallelize_fn=_shard)
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2)
    fabric.launch()
    model = fabric.setup(AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).train())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 1e-5, fused=True))
    state, watch = {"model": model, "optimizer": optimizer}, Stopwatch()
    watch.wrap(fabric, "save", "save")
    watch.wrap(fabric, "load", "load")
    if resume:
        fabric.load(resume, state)
        return {"seconds": watch.seconds}
    for batch in timing_rows().split(4)[:7]:
        watch.start()
        rows = batch.chunk(2)[fabric.global_rank]
        fabric.backward(loss := model(rows, labels=rows).loss)
        optimizer.step()
        optimizer.zero_grad()
        watch.stop("step")
    fabric.save("run/checkpoint-7", state)
    return {"seconds": watch.seconds, "loss": _mean(loss)}


def consolidate(checkpoint):
    """What `fabric consolidate` runs, in a process that has not imported shardkit."""
    torch.save(_load_distributed_checkpoint(checkpoint), "consolidated.pt")
    return "shardkit" in sys.modules

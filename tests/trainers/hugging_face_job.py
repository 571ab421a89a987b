"""Trains with Hugging Face's Trainer, TRL's trainers, or Accelerate alone."""

import os
import sys

import torch
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import merge_fsdp_weights
from comparison import SAVED_AT, STEPS
from datasets import Dataset
from material import Stopwatch, passages, reductions_in, timing_rows
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from transformers.distributed import checkpoint as distributed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

BATCH = 4  # Of all ranks.
ADAPTERS = {"r": 3, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"}


def _let_accelerate_shard_on_cpus():
    """It chooses FSDP only for accelerators, with stock PyTorch too."""
    construct = AcceleratorState.__init__

    def as_if_on_gpus(state, *args, **kwargs):
        construct(state, *args, **kwargs)
        plugin = kwargs.get("fsdp_plugin")
        if plugin is None or state.distributed_type is not DistributedType.MULTI_CPU:
            return
        state.fsdp_plugin = plugin
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        if state._mixed_precision != "no":
            plugin.set_mixed_precision(state._mixed_precision)

    AcceleratorState.__init__ = as_if_on_gpus
    configure = FullyShardedDataParallelPlugin.__post_init__

    def with_any_device(plugin):
        syncs, plugin.sync_module_states = plugin.sync_module_states, False
        loads, plugin.cpu_ram_efficient_loading = plugin.cpu_ram_efficient_loading, False
        configure(plugin)
        plugin.sync_module_states, plugin.cpu_ram_efficient_loading = syncs, loads
        if syncs:
            plugin.param_init_fn = lambda module: module.to_empty(device="cpu", recurse=False)
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(bool(loads))

    if os.environ["FSDP_VERSION"] == "1":
        FullyShardedDataParallelPlugin.__post_init__ = with_any_device


def _begin(version, ram_efficient=False):
    """Returns the number of ranks."""
    ranks = int(os.environ["WORLD_SIZE"])
    if ranks > 1:
        # As `accelerate launch` sets them.
        os.environ["ACCELERATE_USE_FSDP"] = "true"
        os.environ["FSDP_VERSION"] = str(version)
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(ram_efficient)
        _let_accelerate_shard_on_cpus()
    transformers.set_seed(0)
    return ranks


def _tokens(tokenizer):
    ids = tokenizer(passages(64, 48))["input_ids"]
    return [{"input_ids": torch.tensor(row), "labels": torch.tensor(row)} for row in ids]


def _batches(weights, resume):
    """Each step that is still to come, with this rank's rows."""
    rows = torch.stack([row["labels"] for row in _tokens(AutoTokenizer.from_pretrained(weights))])
    for step in range(SAVED_AT + 1 if resume else 1, STEPS + 1):
        yield (
            step,
            rows.split(BATCH)[step].chunk(int(os.environ["WORLD_SIZE"]))[int(os.environ["RANK"])],
        )


def _count_vowels(completions, **_):
    return [float(sum(map(text.count, "aeiouAEIOU")) + len(set(text))) for text in completions]


def _trl_trainer(kind, weights, tokenizer, peft_config, options):
    texts = passages(64, 48)
    given = {"model": str(weights), "processing_class": tokenizer, "peft_config": peft_config}
    if kind == "sft":
        data = Dataset.from_dict({"text": texts})
        return SFTTrainer(args=SFTConfig(**options), train_dataset=data, **given)
    prompts = {"prompt": [text[:24] for text in texts]}
    if kind == "dpo":
        answers = {"chosen": [t[24:] for t in texts], "rejected": [t[:23:-1] for t in texts]}
        data = Dataset.from_dict(prompts | answers)
        return DPOTrainer(args=DPOConfig(**options), train_dataset=data, **given)
    config = GRPOConfig(num_generations=2, max_completion_length=12, beta=0.04, **options)
    data = Dataset.from_dict(prompts)
    return GRPOTrainer(args=config, train_dataset=data, reward_funcs=_count_vowels, **given)


def _options(ranks, bf16=False):
    return {
        "output_dir": "run",
        "use_cpu": True,
        "max_steps": STEPS,
        "save_steps": SAVED_AT,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": BATCH // ranks,
        "bf16": bf16,
        "gradient_accumulation_steps": 2 if bf16 else 1,
        "gradient_checkpointing": False,
        "report_to": [],
        "disable_tqdm": True,
    }


def _train(trainer, resume):
    trainer.train(resume_from_checkpoint=resume)
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    steps = {
        log["step"]: (log["loss"], log["grad_norm"]) for log in logs[SAVED_AT if resume else 0 :]
    }
    return {"steps": steps, "reductions": reductions_in(trainer.model)}


def train(
    weights,
    kind="trainer",
    version=2,
    state_dict="SHARDED_STATE_DICT",
    lora=False,
    bf16=False,
    ram_efficient=False,
    resume=None,
):
    ranks = _begin(version, ram_efficient)
    options = _options(ranks, bf16)
    if ranks > 1:
        options["fsdp"] = True
        options["fsdp_config"] = {
            "version": version,
            "state_dict_type": state_dict,
            "activation_checkpointing": bf16,
            "cpu_ram_efficient_loading": ram_efficient,
        }
    tokenizer = AutoTokenizer.from_pretrained(weights)
    adapters = LoraConfig(**ADAPTERS)
    if kind == "trainer":
        arguments = transformers.TrainingArguments(**options)
        model = AutoModelForCausalLM.from_pretrained(weights)
        transformers.set_seed(0)
        model = get_peft_model(model, adapters) if lora else model
        trainer = transformers.Trainer(model, arguments, train_dataset=_tokens(tokenizer))
    else:
        trainer = _trl_trainer(kind, weights, tokenizer, adapters if lora else None, options)
    result = _train(trainer, resume)
    if ranks > 1:  # As Accelerate's docs have it for the last save.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model("export")
    return result


def accelerate(weights, version=2, state_dict="SHARDED_STATE_DICT", resume=None):
    """The optimizer is made before the model is sharded."""
    ranks = _begin(version)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        state_dict_type=state_dict,
        auto_wrap_policy="transformer_based_wrap",
        **({"use_orig_params": True} if version == 1 else {}),
    )
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin if ranks > 1 else None)
    model = AutoModelForCausalLM.from_pretrained(weights)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
    if resume:
        accelerator.load_state(resume)
    steps = {}
    for step, batch in _batches(weights, resume):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        steps[step] = accelerator.reduce(loss.detach(), "mean").item(), norm.item()
        if step == SAVED_AT:
            accelerator.save_state(f"run/checkpoint-{step}")
    state = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained("export", state_dict=state)
    return {"steps": steps, "reductions": reductions_in(model)}


def _sharded_at_load(weights):
    transformers.set_seed(0)
    return AutoModelForCausalLM.from_pretrained(
        weights, distributed_config=DistributedConfig(fsdp_size=2)
    )


def sharded_at_load(weights, resume=None):
    """transformers shards the model by itself, and saves it from all ranks."""
    model = _sharded_at_load(resume or weights).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    if resume:
        distributed.load_optimizer_distributed(model, optimizer, f"{resume}/optimizer")
    steps = {}
    for step, batch in _batches(weights, resume):
        loss = model(batch, labels=batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        steps[step] = loss.item(), norm.full_tensor().item()
        model.save_pretrained(folder := f"run/checkpoint-{step}", distributed_checkpoint=True)
        distributed.save_optimizer_distributed(model, optimizer, f"{folder}/optimizer")
    if os.environ["RANK"] == "0":
        distributed.consolidate_distributed_checkpoint(folder, "export")
    return {"steps": steps, "reductions": reductions_in(model)}


def adapters_after_sharding(weights):
    """Trainer takes them for replicated, and averages their gradients by itself."""
    model = _sharded_at_load(weights)
    model.add_adapter(LoraConfig(**ADAPTERS))
    arguments = transformers.TrainingArguments(**_options(ranks=2), save_strategy="no")
    data = _tokens(AutoTokenizer.from_pretrained(weights))
    return _train(transformers.Trainer(model, arguments, train_dataset=data), None)


def timed(weights, resume=None):
    """For benchmarks/trainers.py."""
    options = _options(_begin(version=2)) | {"max_steps": 7, "save_steps": 7, "learning_rate": 1e-5}
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    arguments = transformers.TrainingArguments(**options, fsdp=True, fsdp_config=config)
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    rows = [{"input_ids": row, "labels": row} for row in timing_rows()]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    watch = Stopwatch()

    class EachStep(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            watch.start()

        def on_step_end(self, *args, **kwargs):
            watch.stop("step")

    trainer.add_callback(EachStep())
    watch.wrap(trainer, "_save_checkpoint", "save")
    watch.wrap(trainer, "_load_from_checkpoint", "load")
    watch.wrap(trainer, "_load_optimizer_and_scheduler", "load")
    trainer.train(resume_from_checkpoint=resume)
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return {"seconds": watch.seconds, "loss": losses[-1]}


def merge(checkpoint):
    """Accelerate's tool, in a process that has not imported shardkit."""
    merge_fsdp_weights(checkpoint, "export")
    return "shardkit" in sys.modules

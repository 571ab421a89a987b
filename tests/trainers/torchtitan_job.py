"""Trains one of torchtitan's debug models."""

import json
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from comparison import SAVED_AT, STEPS
from material import passages, reductions_in
from torch.distributed.fsdp import FSDPModule

# torchtitan takes a GPU for granted. Stock PyTorch needs all of this as well.

torch._utils._get_available_device_type = lambda: "cpu"
torch.cpu.get_device_name = lambda device: "cpu"
torch.cpu.get_device_properties = lambda device: SimpleNamespace(total_memory=1 << 34)
torch.cpu.memory_stats = lambda device: {}
torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None

from torchtitan.components.metrics import MetricsProcessor  # noqa: E402
from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.models.common import attention, decoder  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402
from torchtitan.models.qwen3.config_registry import qwen3_moe_debug  # noqa: E402
from torchtitan.tools import utils  # noqa: E402


def _attend(self, q_BLNH, k_BLNH, v_BLNH, *, scale=None, enable_gqa=False, **_):
    """FlexAttention has no backward on CPUs."""
    heads_first = (tensor.transpose(1, 2) for tensor in (q_BLNH, k_BLNH, v_BLNH))
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return F.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def _divide_after_summing(module, factor, divide=FSDPModule.set_gradient_divide_factor):
    """Gloo cannot scale as it sums."""
    divide(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def _all_to_all(outputs, inputs, group):
    """Gloo's takes only tensors of one size."""
    received = torch.cat(outputs)
    sizes = [[len(tensor) for tensor in tensors] for tensors in (outputs, inputs)]
    dist.all_to_all_single(received, torch.cat(inputs), *sizes, group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


dist.all_to_all = _all_to_all
utils.get_local_device = distributed.get_local_device = lambda: torch.device("cpu")
distributed.set_pg_timeouts = lambda *args, **kwargs: None
attention.FlexAttention.forward = _attend
decoder.Decoder.get_attention_masks = lambda *args, **kwargs: None
FSDPModule.set_gradient_divide_factor = _divide_after_summing


def _configure(assets, experts, settings):
    config = qwen3_moe_debug() if experts else llama3_debugmodel()
    model = config.model_spec.model
    model.layers = model.layers[: 1 if experts else 2]
    common = {
        "dump_folder": "run",
        "hf_assets_path": str(assets / "tokenizer"),
        "dataloader.dataset_path": str(assets / "text"),
        "debug.seed": 0,
        "training.steps": STEPS,
        "training.seq_len": 32,
        "training.local_batch_size": 4,
        "training.disable_cuda_graphs": True,
        "training.mixed_precision_param": "float32",
        "checkpoint.enable": True,
        "checkpoint.interval": SAVED_AT,
        "checkpoint.last_save_model_only": True,
        "checkpoint.export_dtype": "float32",
    }
    for key, value in (common | settings).items():
        parent, _, name = key.rpartition(".")
        setattr(attrgetter(parent)(config) if parent else config, name, value)
    return config


def write_seed(assets, experts):
    """The text, and the weights that every run starts from."""
    (assets / "text").mkdir()
    lines = [json.dumps({"text": text}) for text in passages(48, 200)]
    Path(assets, "text/train.json").write_text("\n".join(lines))
    settings = {"dump_folder": str(assets), "checkpoint.create_seed_checkpoint": True}
    _configure(assets, experts, settings).build().checkpointer.save(0, last_step=True)


def train(assets, experts=False, resume=None, **settings):
    """torchtitan finds the checkpoint by itself."""
    steps = {}

    def log(self, step, loss, highest_loss, norm, **_):
        steps[step] = float(loss), norm

    MetricsProcessor.log = log
    settings["checkpoint.initial_load_path"] = str(assets / "checkpoint/step-0")
    trainer = _configure(assets, experts, settings).build()
    trainer.train()
    trainer.close()
    return {"steps": steps, "reductions": reductions_in(*trainer.model_parts)}

"""torchtitan under the drop-in gives what it gives with stock PyTorch."""

import importlib.util

import pytest
import torch
from comparison import SAVED_AT, STEPS, cases, compare
from launcher import launch
from material import write_model
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torchtitan") is None, reason="torchtitan needs Python 3.11"
)

BF16 = {"training.mixed_precision_param": "bfloat16", "tolerance": 1e-2}


def exported(folder):
    last = folder / f"run/checkpoint/step-{STEPS}"
    if files := sorted(last.glob("model*.safetensors")):
        return {name: tensor for file in files for name, tensor in load_file(file).items()}
    dcp_to_torch_save(last, folder / "export.pt")
    return torch.load(folder / "export.pt")


@cases(
    ("default", BF16),
    float32={},
    tensor_parallel={"ranks": 4, "parallelism.tensor_parallel_degree": 2},
    pipeline={
        "ranks": 4,
        "parallelism.pipeline_parallel_degree": 2,
        "parallelism.pipeline_parallel_schedule": "1F1B",
    },
    experts={"experts": True, "ranks": 4, "parallelism.expert_parallel_degree": 2},
    hybrid={"ranks": 4, "parallelism.data_parallel_replicate_degree": 2},
    compiled={"compile.enable": True, "compile.backend": "aot_eager"},
    background_saves={"checkpoint.async_mode": "async"},
    last_save_in_hf={"checkpoint.last_save_in_hf": True},
)
def test_torchtitan(case, tmp_path):
    assets = tmp_path / "assets"
    write_model(assets / "tokenizer")
    experts = case.get("experts", False)
    launch("torchtitan_job.write_seed", assets, ranks=1, assets=assets, experts=experts)
    checkpoint = f"run/checkpoint/step-{SAVED_AT}"
    compare("torchtitan_job.train", tmp_path, checkpoint, exported, assets=assets, **case)

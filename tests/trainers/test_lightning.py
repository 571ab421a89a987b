"""Lightning's Fabric and Trainer under the drop-in give what they give with stock PyTorch."""

import torch
from comparison import SAVED_AT, STEPS, cases, compare
from launcher import launch
from material import write_model

MODEL_PARALLEL = {"strategy": "model_parallel"}
# PyTorch's FSDP1 does not run on CPUs.
FSDP = {"strategy": "fsdp", "stock": {"ranks": 1}}
FULL = {"full": True}


def exported(folder):
    return torch.load(folder / "export.pt")


@cases(
    ("fsdp-sharded", FSDP),
    fsdp_full=FSDP | FULL,
    model_parallel_sharded=MODEL_PARALLEL,
    model_parallel_full=MODEL_PARALLEL | FULL,
)
def test_fabric(case, tmp_path):
    weights = write_model(tmp_path / "weights")
    compare("lightning_job.fabric", tmp_path, "saved.ckpt", exported, weights=weights, **case)


@cases(
    ("model_parallel-sharded", MODEL_PARALLEL),
    model_parallel_full=MODEL_PARALLEL | FULL,
    fsdp_sharded=FSDP,
    fsdp_full=FSDP | FULL,
)
def test_trainer(case, tmp_path):
    weights, checkpoint = write_model(tmp_path / "weights"), f"run/step={SAVED_AT}.ckpt"
    compare("lightning_job.trainer", tmp_path, checkpoint, exported, weights=weights, **case)


def test_lightnings_tool_consolidates_a_checkpoint_with_shardkit_absent(tmp_path):
    weights = write_model(tmp_path / "weights")
    launch("lightning_job.trainer", tmp_path, dropin=True, weights=weights, **MODEL_PARALLEL)
    checkpoint = tmp_path / f"run/step={STEPS}.ckpt"
    assert (checkpoint / "manifest.json").exists()
    assert launch("lightning_job.consolidate", tmp_path, ranks=1, checkpoint=checkpoint) == [False]
    state = torch.load(tmp_path / "consolidated.pt", weights_only=False)
    torch.testing.assert_close(state["state_dict"], exported(tmp_path), rtol=0, atol=0)

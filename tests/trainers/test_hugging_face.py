"""Trainer, Accelerate and TRL under the drop-in give what they give with stock PyTorch."""

import torch
from comparison import SAVED_AT, cases, compare
from launcher import launch
from material import write_model
from safetensors.torch import load_file

CHECKPOINT = f"run/checkpoint-{SAVED_AT}"
FULL = {"state_dict": "FULL_STATE_DICT"}
# PyTorch's FSDP1 does not run on CPUs.
FSDP1 = {"version": 1, "stock": {"ranks": 1}}
BF16 = {"bf16": True, "tolerance": 1e-2}


def exported(folder):
    files = sorted((folder / "export").glob("*.safetensors"))
    state = {name: tensor for file in files for name, tensor in load_file(file).items()}
    # One process stores a tied head once, and a gathered state dict has two copies.
    if "lm_head.weight" in state and state["lm_head.weight"].equal(
        state["model.embed_tokens.weight"]
    ):
        del state["lm_head.weight"]
    return state


def compare_on_llama(job, folder, tied=False, **case):
    weights = write_model(folder / "weights", tied)
    compare(f"hugging_face_job.{job}", folder, CHECKPOINT, exported, weights=weights, **case)


@cases(
    ("fsdp2-sharded", {}),
    fsdp2_full_tied=FULL | {"tied": True},
    fsdp2_lora={"lora": True},
    fsdp2_lora_full=FULL | {"lora": True},
    fsdp2_bf16=BF16,
    fsdp2_ram_efficient={"ram_efficient": True, "tied": True},
    fsdp1_sharded=FSDP1,
    fsdp1_full_tied=FSDP1 | FULL | {"tied": True},
    fsdp1_lora=FSDP1 | {"lora": True},
    fsdp1_bf16=FSDP1 | BF16,
    fsdp1_ram_efficient=FSDP1 | {"ram_efficient": True, "tied": True},
)
def test_trainer(case, tmp_path):
    compare_on_llama("train", tmp_path, **case)


@cases(
    ("fsdp1-sharded", FSDP1),
    fsdp1_full=FSDP1 | FULL,
    fsdp2_sharded={},
    fsdp2_full=FULL,
)
def test_accelerate(case, tmp_path):
    compare_on_llama("accelerate", tmp_path, **case)


@cases(
    ("sft", {"kind": "sft"}),
    sft_lora={"kind": "sft", "lora": True},
    dpo={"kind": "dpo"},
    dpo_lora={"kind": "dpo", "lora": True},
    grpo={"kind": "grpo"},
    grpo_lora={"kind": "grpo", "lora": True},
)
def test_trl(case, tmp_path):
    compare_on_llama("train", tmp_path, **case)


def test_a_model_that_transformers_shards_at_load(tmp_path):
    compare_on_llama("sharded_at_load", tmp_path)


def test_adapters_that_are_added_to_such_a_model(tmp_path):
    job, weights = "hugging_face_job.adapters_after_sharding", write_model(tmp_path / "weights")
    stock, ours = (launch(job, tmp_path, dropin=on, weights=weights)[0] for on in (False, True))
    assert ours["reductions"]
    torch.testing.assert_close(ours["steps"], stock["steps"], rtol=1e-4, atol=0)


def test_accelerates_tool_merges_a_checkpoint_with_shardkit_absent(tmp_path):
    weights = write_model(tmp_path / "weights")
    launch("hugging_face_job.train", tmp_path / "job", dropin=True, weights=weights)
    checkpoint = tmp_path / "job/run/checkpoint-4/pytorch_model_fsdp_0"
    assert (checkpoint / "manifest.json").exists()
    merged = launch("hugging_face_job.merge", tmp_path / "tool", ranks=1, checkpoint=checkpoint)
    assert merged == [False]
    torch.testing.assert_close(
        exported(tmp_path / "tool"), exported(tmp_path / "job"), rtol=0, atol=0
    )

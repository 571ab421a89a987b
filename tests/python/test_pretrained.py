"""`load_pretrained` and `save_pretrained`, beside `from_pretrained`."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from ranks import pool
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from saved_states import PeakBytes, assert_same, mesh_of, whole

import shardkit
from shardkit.checkpoint import load_pretrained, save_pretrained
from shardkit.fsdp import fully_shard


def on_meta(kind, source, **settings):
    config = transformers.AutoConfig.from_pretrained(source, **settings)
    with torch.device("meta"):
        model = getattr(transformers, kind).from_config(config, dtype=torch.float32)
    for blocks in [m for m in model.modules() if isinstance(m, torch.nn.ModuleList)][:1]:
        for block in blocks:
            fully_shard(block, mesh=mesh_of())
    return fully_shard(model, mesh=mesh_of())


def reference(kind, source):
    return getattr(transformers, kind).from_pretrained(source, dtype=torch.float32)


@torch.no_grad()
def output_of(model):
    tokens = torch.arange(3, 9)[None]
    inputs = {"input_ids": tokens}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.arange(3 * 28 * 28.0).view(1, 3, 28, 28).sin()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return model.eval()(**inputs)[0].numpy()


def keys_in(folder):
    found = []
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found += file.keys()
    return sorted(found)


def go_there_and_back(kind, source, folder):
    model = on_meta(kind, source)
    load_pretrained(model, source)
    save_pretrained(model, folder)
    return output_of(model)


def check_round_trip(kind, source, tmp_path):
    found = pool(3, timeout=300).run(go_there_and_back, kind, source, tmp_path / "ours")
    original, ours = reference(kind, source), reference(kind, tmp_path / "ours")
    for output in found:
        assert_same(torch.from_numpy(output), torch.from_numpy(output_of(original)), 1e-4)
    assert_same(dict(ours.state_dict()), dict(original.state_dict()))
    assert type(ours) is type(original)
    assert getattr(ours, "generation_config", 0) == getattr(original, "generation_config", 0)
    return original


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModel", "google-bert/bert-base-uncased"),
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
        ("AutoModel", "facebook/dinov2-small"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        ("AutoModelForCausalLM", "openai-community/gpt2"),
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_a_published_model_goes_there_and_back(tmp_path, kind, name):
    try:
        snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    check_round_trip(kind, name, tmp_path)


def tiny(folder, kind="Llama", **settings):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes, **heads, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("experts", [2, 5])
def test_experts_are_stacked_and_taken_apart_as_the_library_does(tmp_path, experts):
    source = tiny(tmp_path / "source", "Mixtral", num_local_experts=experts)
    check_round_trip("AutoModelForCausalLM", source, tmp_path)
    assert keys_in(tmp_path / "ours") == keys_in(source)
    assert any("experts.1.w3" in key for key in keys_in(source))


def add_a_head(source):
    model = on_meta("AutoModelForSequenceClassification", source, num_labels=40)
    with pytest.raises(shardkit.Error, match=r"lacks \['score.weight'\].*strict=False"):
        load_pretrained(model, source)
    assert all(parameter.is_meta for parameter in model.parameters())
    torch.manual_seed(0)
    assert load_pretrained(model, source, strict=False) == (["score.weight"], ["lm_head.weight"])
    state = whole(dict(model.state_dict()))
    assert 0.015 < state.pop("score.weight").std() < 0.025
    assert_same(
        state, {k: v for k, v in load_file(source / "model.safetensors").items() if k in state}
    )
    output_of(model)


def test_a_new_head_is_an_error_or_is_initialised(tmp_path):
    pool(3).run(add_a_head, tiny(tmp_path))


def refuse(source, reason, **settings):
    with pytest.raises(shardkit.Error, match=reason):
        load_pretrained(on_meta("AutoModelForCausalLM", source, **settings), source)


def test_weights_that_do_not_fit_are_refused(tmp_path):
    source = tiny(tmp_path)
    pool(3).run(refuse, source, r"is \[50, 16\] in the checkpoint but \[60, 16\]", vocab_size=60)
    weights = load_file(source / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1, -1] += 1
    save_file(weights, source / "model.safetensors")
    pool(3).run(refuse, source, "differ in the checkpoint", tie_word_embeddings=True)
    weights["lm_head.weight"] = weights["lm_head.weight"].to(torch.float8_e4m3fn)
    save_file(weights, source / "model.safetensors")
    pool(3).run(refuse, source, "is quantised")
    save_file({"other": torch.ones(1)}, source / "model.safetensors")
    pool(3).run(refuse, source, "none of the model's weights")


def load_after_to_empty(source):
    model = on_meta("AutoModelForCausalLM", source).to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.fill_(77)
    load_pretrained(model, source)
    expected = output_of(reference("AutoModelForCausalLM", source))
    assert_same(torch.from_numpy(output_of(model)), torch.from_numpy(expected), 1e-6)


def test_buffers_are_set_after_to_empty_too(tmp_path):
    pool(3).run(load_after_to_empty, tiny(tmp_path))


def save_in_bfloat16(source, folder, no_dist):
    model = on_meta("AutoModelForCausalLM", source)
    load_pretrained(model, source)
    with PeakBytes() as memory:
        save_pretrained(model, folder, dtype=torch.bfloat16)
    own_shards = sum(p.to_local().nbytes for p in model.parameters())
    assert memory.peak - own_shards < 0.8 * sum(2 * p.numel() for p in model.parameters())
    if no_dist and dist.get_rank() == 0:
        save_pretrained(reference("AutoModelForCausalLM", source), folder, no_dist=True)


def test_a_save_replaces_the_folders_weights_and_stores_a_tied_head_once(tmp_path):
    source = tiny(tmp_path / "source", tie_word_embeddings=True)
    folder = tiny(tmp_path / "out", tie_word_embeddings=False)
    expected = reference("AutoModelForCausalLM", source)
    for no_dist, dtype in ((False, torch.bfloat16), (False, torch.bfloat16), (True, torch.float32)):
        pool(3).run(save_in_bfloat16, source, folder, no_dist)
        assert keys_in(folder) == keys_in(source)
        assert json.loads((folder / "config.json").read_text())["dtype"] == str(dtype)[6:]
        found = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        assert_same(dict(found), {key: t.to(dtype) for key, t in expected.state_dict().items()})

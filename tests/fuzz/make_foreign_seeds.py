"""Writes the seeds of the foreign formats' fuzzers, with PyTorch and safetensors."""

import io
import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tool"))
from states import SAMPLES, other_values, plain_values, sample  # noqa: E402


def seed(fuzzer, name, data):
    (HERE / "seeds" / fuzzer).mkdir(parents=True, exist_ok=True)
    (HERE / "seeds" / fuzzer / name).write_bytes(data)


def folder_seed(name, files):
    seed("foreign_folder", name, b"".join(b"@@@%s\n%s" % (n.encode(), b) for n, b in files.items()))


def archive(state, **options):
    buffer = io.BytesIO()
    torch.save(state, buffer, **options)
    return buffer.getvalue()


base = torch.arange(12.0).view(3, 4)
views = {"t": base.T, "p": torch.nn.Parameter(base[1:, ::2]), "u": base.to(torch.uint16), "n": 1}
seed("torch_archive", "with_crcs", archive(views))
older = archive(views, _use_new_zipfile_serialization=False)
seed("torch_archive", "older", older)
seed("torch_archive", "python2", (SAMPLES / "python2.pth").read_bytes())
folder_seed("older", {"pytorch_model.fp16-00001-of-00001.bin": older})
seed("pickle", "tensors", zipfile.ZipFile(io.BytesIO(archive(views))).read("archive/data.pkl"))
for protocol in (2, 5):
    seed("pickle", f"values_{protocol}", pickle.dumps(plain_values() | other_values(), protocol))
seed("dcp_metadata", "megatron", (SAMPLES / "megatron-0.16/.metadata").read_bytes())
for release in ("dcp-2.1", "dcp-2.14"):
    seed("dcp_metadata", release, (sample(release) / ".metadata").read_bytes())

# Without CRCs, a mutation gets past the zip and reaches what is in it.
torch.serialization.set_crc32_options(False)
seed("torch_archive", "without_crcs", archive(views))
folder_seed("torch", {"pytorch_model.bin": archive(views)})
with tempfile.TemporaryDirectory() as folder:
    dcp.save({"a": [{"t": base.T}, (base, 1)]}, checkpoint_id=folder, no_dist=True)
    files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
index = pickle.loads(files.pop(".metadata"))
index.storage_meta = None
metadata = pickle.dumps(index)
folder_seed("dcp", files | {".metadata": metadata})
folder_seed("dcp_by_rank", files | {"__0.metadata": metadata, "__1.metadata": metadata})

weight_map = json.dumps({"weight_map": {"w": "a.safetensors"}}).encode()
seed("hugging_face", "index", weight_map)
weights = safetensors.torch.save({"w": base})
folder_seed("indexed", {"model.safetensors.index.json": weight_map, "a.safetensors": weights})
shards = {}
for rank in range(2):
    info = json.dumps({"w": {"saved_offsets": [3 * rank, 0]}})
    name = f"shard-0000{rank + 1}-model-00001-of-00001.safetensors"
    shards[name] = safetensors.torch.save({"w": base}, {"DCP_SHARDING_INFO": info})
seed("hugging_face", "sharding_info", info.encode())
folder_seed("shards", shards)

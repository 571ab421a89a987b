"""States to save, and an exact comparison. The truth in these tests is PyTorch's own reading."""

import collections
import io
import shutil
from pathlib import Path

import numpy as np
import torch

SAMPLES = Path(__file__).resolve().parents[1] / "data" / "checkpoints"
SAMPLE_NAMES = ["dcp-2.1", "dcp-2.6", "dcp-2.14", "fsdp1-2.14"]

FLOAT8 = [
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
SAFETENSORS_DTYPES = [
    *(torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.float4_e2m1fn_x2, *FLOAT8),
]


def sample(name):
    return SAMPLES / name / "checkpoint"


def expected(name):
    return torch.load(SAMPLES / name / "expected.pt")


def copy_of_sample(name, folder):
    return Path(shutil.copytree(sample(name), folder / name))


def saved(state, path, **options):
    torch.save(state, path, **options)
    return path


def read_by_tool(tool, source, folder, *options):
    """What the tool makes of a checkpoint, handed over as a torch.save file."""
    path = folder / "read.pt"
    tool("convert", source, path, *options)
    state = torch.load(path, weights_only=False)
    path.unlink()
    return state


def random_tensors(dtypes):
    generator = torch.Generator().manual_seed(0)

    def random_bits(dtype):
        shape = (3, 5 * dtype.itemsize)
        return torch.randint(256, shape, dtype=torch.uint8, generator=generator).view(dtype)

    return {str(dtype).removeprefix("torch."): random_bits(dtype) for dtype in dtypes} | {
        "mask": torch.tensor([True, False, True]),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(2, 0, 3),
    }


def plain_values():
    """What `torch.load(weights_only=True)` accepts."""
    return {
        "integers": [0, -1, 255, 256, 65536, 2**31, -(2**31) - 1, 2**63 - 1, -(2**63)],
        "big": [2**63, -(2**63) - 1, 2**64 - 1, -(2**71), 3**200, -(3**200)],
        "floats": [0.1, -0.0, float("inf"), 5e-324, 1 + 2j],
        "text": ["", "läufer 🏃", "a\0b\n", "\ud800"],
        "bytes": [bytes(range(256)), bytearray(b"\xff\x00")],
        "containers": [(), (1,), (1, (2, [3])), [], {1, "a"}, None, True],
        "keys": {1: "int", (2, 3): "tuple", None: "none", "a.b": "dotted"},
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), torch.device("cpu")],
        "milestones": collections.Counter([10, 20, 20]),
    }


def other_values():
    """What only `weights_only=False` accepts."""
    return {
        "arrays": [
            np.arange(6, dtype=">i2").reshape(2, 3),
            np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
            np.array(["ab", "ü"]),
            np.zeros((0, 2), dtype=bool),
        ],
        "scalars": [np.float32(0.1), np.uint64(2**63), np.bool_(True)],
        "rest": [frozenset([1]), b"", bytearray(), io.BytesIO(b"\x80log"), 7**1000],
    }


def bits(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_same(found, wanted, key="state"):
    if isinstance(wanted, torch.Tensor):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), key
        assert wanted.numel() == 0 or torch.equal(bits(found), bits(wanted)), key
        return
    plain = dict if type(wanted) in (collections.OrderedDict, collections.defaultdict) else None
    assert type(found) in (type(wanted), plain), key
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys(), key
        for name, value in wanted.items():
            assert_same(found[name], value, f"{key}.{name}")
    elif isinstance(wanted, list | tuple):
        for position, (a, b) in enumerate(zip(found, wanted, strict=True)):
            assert_same(a, b, f"{key}.{position}")
    elif isinstance(wanted, np.ndarray):
        assert found.dtype.newbyteorder("=") == wanted.dtype.newbyteorder("="), key
        assert np.array_equal(found, wanted), key
    elif isinstance(wanted, io.BytesIO):
        assert found.getvalue() == wanted.getvalue(), key
    elif isinstance(wanted, float):
        assert repr(found) == repr(wanted), key
    else:
        assert found == wanted, key

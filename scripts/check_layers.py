"""Checks that each folder of src/shardkit includes only what its place in the design allows."""

import re
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "src" / "shardkit"

TORCH_FREE = ["base", "layout", "io", "format", "store", "schedule"]
# The layers of one level are siblings, which do not include each other. "" is the top folder.
LEVELS = [
    *([name] for name in TORCH_FREE),
    ["tensor"],
    ["comm"],
    ["optim"],
    ["fsdp", "state"],
    ["checkpoint"],
    [""],
    ["python"],
]
MAY_INCLUDE = {
    name: {name}.union(*LEVELS[:depth]) for depth, level in enumerate(LEVELS) for name in level
} | {"cli": {"cli", *TORCH_FREE}}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')
TORCH = re.compile(r"(torch|ATen|c10|c10d|caffe2|gloo)/")
C10D = re.compile(r"(.*/)?(c10d|gloo)/")
PYTHON = re.compile(r"Python\.h|pybind11/|torch/(python|extension)\.h")


def layer_of(path: Path) -> str:
    return path.parts[0] if len(path.parts) > 1 else ""


def objection(layer: str, header: str, quoted: bool) -> str | None:
    if header.startswith("shardkit/") and ".." not in header:
        other = layer_of(Path(header).relative_to("shardkit"))
        return None if other in MAY_INCLUDE[layer] else f"{other or header} is not below {layer}"
    if quoted:
        return 'name our headers as "shardkit/LAYER/..." and others in <>'
    if TORCH.match(header) and layer in (*TORCH_FREE, "cli"):
        return f"{layer} must build without torch"
    if C10D.match(header) and layer not in ("comm", "python"):
        return "only comm and python may use c10d"
    if PYTHON.match(header) and layer != "python":
        return "only the binding may use Python"
    return None


def main() -> int:
    problems = []
    for path in sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")]):
        layer = layer_of(path.relative_to(SOURCES))
        if layer not in MAY_INCLUDE:
            problems.append(f"{path}: {layer} is not a layer; add it to {Path(__file__).name}")
            continue
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            include = INCLUDE.match(line)
            if include and (reason := objection(layer, include[2], include[1] == '"')):
                problems.append(f"{path}:{number}: includes {include[2]}: {reason}")
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

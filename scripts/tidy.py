"""Runs clang-tidy on one generated file per CMake target, which includes all of its sources.

Most of clang-tidy's time goes into parsing torch's and other libraries' headers. This way it
parses them once a target, not once a file.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLANG_TIDY = Path(sys.executable).parent / "clang-tidy"
FLAGS_WITH_A_VALUE = ("-I", "-isystem", "-D", "-U", "-include", "-o", "-c", "-x", "-Xclang")


@dataclass
class Target:
    sources: list[Path] = field(default_factory=list)
    # An ordered set: a flag that any one source needs is given to all.
    flags: dict[tuple[str, ...], None] = field(default_factory=dict)


def portable_flags(command: list[str]) -> list[tuple[str, ...]]:
    """The flags that say how to parse. Clang cannot read GCC's precompiled headers."""
    flags = []
    words = iter(command[1:])
    for word in words:
        flag = (word, next(words)) if word in FLAGS_WITH_A_VALUE else (word,)
        if word.startswith(("-I", "-isystem", "-D", "-U", "-std=")):
            flags.append(flag)
    return flags


def read_targets(build: Path) -> dict[str, Target]:
    targets: dict[str, Target] = defaultdict(Target)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.name.startswith("cmake_pch") or source.is_relative_to(build / "_deps"):
            continue
        command = shlex.split(entry["command"])
        name = re.findall(r"CMakeFiles/([^/]+)\.dir/", command[command.index("-o") + 1])[0]
        targets[name].sources.append(source)
        targets[name].flags |= dict.fromkeys(portable_flags(command))
    return targets


def unity_text(sources: list[Path]) -> str:
    # Every fuzzer defines the same entry point.
    return "".join(
        f"#define LLVMFuzzerTestOneInput fuzzer_{index}\n"
        f'#include "{source}"\n'
        "#undef LLVMFuzzerTestOneInput\n"
        for index, source in enumerate(sources)
    )


def tidy(build: Path, name: str, target: Target) -> bool:
    unity = build / "tidy" / f"{name}.cpp"
    unity.parent.mkdir(exist_ok=True)
    unity.write_text(unity_text(target.sources))
    started = time.monotonic()
    result = subprocess.run(
        [CLANG_TIDY, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unity, "--"]
        + [word for flag in target.flags for word in flag],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    findings = result.stdout if result.returncode != 0 else ""
    print(f"{findings}  {name}: {time.monotonic() - started:.0f} s", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("targets", nargs="*", help="the CMake targets to check (default: all)")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()

    build = options.build.resolve()
    targets = read_targets(build)
    if unknown := set(options.targets) - set(targets):
        parser.error(f"no target {', '.join(unknown)}; there are {', '.join(targets)}")
    # Later targets include more, so starting with them keeps every core busy to the end.
    names = options.targets or list(reversed(targets))
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda name: tidy(build, name, targets[name]), names))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

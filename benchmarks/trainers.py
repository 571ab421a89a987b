"""Times a step, a save and a resume of real trainers, with stock PyTorch and under the drop-in.

It runs the trainers' jobs from the tests, on two ranks. The first two steps are a warm-up.
"""

import argparse
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/trainers"))

from launcher import launch

JOBS = {"Trainer": "hugging_face_job.timed", "Fabric": "lightning_job.timed"}


def measure(job: str, weights: str, folder: Path, dropin: bool) -> dict[str, float]:
    first = launch(job, folder, dropin=dropin, weights=weights)[0]
    again = launch(job, folder, dropin=dropin, weights=weights, resume="run/checkpoint-7")[0]
    shutil.rmtree(folder)
    return {
        "step": statistics.median(first["seconds"]["step"][2:]),
        "save": sum(first["seconds"]["save"]),
        "resume": sum(again["seconds"]["load"]),
        "loss": first["loss"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", help="where to write, on the disk to be measured")
    options = parser.parse_args()
    weights = snapshot_download(options.model, allow_patterns=["config.json", "*.safetensors"])
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        for name, job in JOBS.items():
            stock, ours = (measure(job, weights, Path(root, "job"), on) for on in (False, True))
            if not math.isclose(stock["loss"], ours["loss"], rel_tol=1e-3):
                sys.exit(f"{name}: the losses are {stock['loss']} and {ours['loss']}")
            for part in ("step", "save", "resume"):
                ratio = stock[part] / ours[part]
                print(f"{name} {part}: {stock[part]:.2f} s, then {ours[part]:.2f} s; {ratio:.1f}x")


if __name__ == "__main__":
    main()

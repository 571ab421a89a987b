"""Trains the example GPT on a text with and without int8, and compares the validation losses."""

import argparse
import subprocess
import tempfile
from pathlib import Path
from statistics import mean

import chart
import launch
from training import verdict

SEEDS = (0, 1, 2)


def validation_losses(text: Path, seed: int, *options: str) -> dict[int, float]:
    with tempfile.NamedTemporaryFile("r") as log:
        program = [launch.BUILD / "bin/train_gpt", text, f"--seed={seed}", f"--log={log.name}"]
        launch.run_printing([*program, "--sample=0", *options], 2, "c10d", subprocess.DEVNULL)
        return {int(line.split()[0]): float(line.split()[-1]) for line in log}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the curves in")
    options = parser.parse_args()
    curves = {
        name: [validation_losses(options.text, seed, *flags) for seed in SEEDS]
        for name, flags in (("exact", []), ("int8", ["--int8"]))
    }
    last = {name: [run[max(run)] for run in runs] for name, runs in curves.items()}
    for name, losses in last.items():
        print(f"  {name:6}{'  '.join(f'{loss:.4f}' for loss in losses)}  mean {mean(losses):.4f}")
    change = mean(last["int8"]) / mean(last["exact"]) - 1
    print(f"  {change:+.2%}  {verdict('within 1%', abs(change) <= 0.01)}")
    if options.chart:
        chart.draw_losses(options.chart, curves)


if __name__ == "__main__":
    main()

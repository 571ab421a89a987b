"""Draws the charts of the docs in SVG."""

from pathlib import Path

BARS = {
    "python shm": ("shardkit, one host", "#0b6e4f"),
    "python c10d": ("shardkit over Gloo", "#5fb49c"),
    "python fsdp2": ("PyTorch FSDP2", "#9a9a9a"),
}
LEFT, WIDTH, ROW = 70, 440, 20


def draw_step_times(path: Path, seconds: dict[str, dict[str, float]]) -> None:
    """`seconds` is by workload and then by contender."""
    ratios = {
        workload: {name: times[name] / times["python floor"] for name in BARS}
        for workload, times in seconds.items()
    }
    scale = WIDTH / max(max(bars.values()) for bars in ratios.values())
    title = "Time of a training step, in multiples of the floor (2 CPU ranks; shorter is better)"
    parts = [f'<text x="10" y="22" font-weight="bold">{title}</text>']
    y = 40
    for workload, bars in ratios.items():
        parts.append(f'<text x="10" y="{y + ROW + 13}">{workload}</text>')
        for name, ratio in bars.items():
            (label, colour), length = BARS[name], round(ratio * scale)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="17" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + length + 6}" y="{y + 13}">{ratio:.2f} {label}</text>')
            y += ROW
        y += 12
    _write(path, y, parts)


def draw_losses(path: Path, curves: dict[str, list[dict[int, float]]]) -> None:
    """`curves` has the exact runs and those with int8, each a loss by step. Step 0 is left out."""
    points = [p for runs in curves.values() for run in runs for p in run.items() if p[0] > 0]
    last = max(step for step, _ in points)
    low, high = (f(loss for _, loss in points) for f in (min, max))

    def place(step: float, loss: float) -> tuple[int, int]:
        return round(LEFT + 580 * step / last), round(40 + 240 * (high - loss) / (high - low))

    title = "Validation loss by step, three seeds each: exact (grey) and int8 (green, dashed)"
    parts = [f'<text x="10" y="22" font-weight="bold">{title}</text>']
    for i in range(5):
        step, loss = last * i // 4, low + (high - low) * i / 4
        x, y = place(step, loss)
        parts.append(f'<path d="M{LEFT} {y}h580" stroke="#e4e4e4"/>')
        parts.append(f'<text x="25" y="{y + 4}">{loss:.2f}</text>')
        parts.append(f'<text x="{x}" y="302" text-anchor="middle">{step}</text>')
    styles = ('stroke="#9a9a9a" stroke-width="3"', 'stroke="#0b6e4f" stroke-dasharray="5 3"')
    for runs, style in zip(curves.values(), styles, strict=True):
        for run in runs:
            line = " ".join("{},{}".format(*place(*p)) for p in run.items() if p[0] > 0)
            parts.append(f'<polyline points="{line}" fill="none" {style}/>')
    _write(path, 315, parts)


def _write(path: Path, height: int, parts: list[str]) -> None:
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" font-size="13" '
        'font-family="sans-serif">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )

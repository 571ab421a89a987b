"""Draws the step times as a bar chart in SVG."""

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
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{y}" font-size="13" '
        'font-family="sans-serif">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )

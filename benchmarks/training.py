"""Measures the time and the memory of a training step, and prints them beside their targets."""

import math
from dataclasses import asdict, replace
from statistics import median

from launch import CPP_MEMORY, CPP_STEP, PYTHON_STEP, peak_memory, run_on_limited_link, run_ranks
from slow_link import run_across_link
from workloads import Workload

MIB = 2**20
WARM_UP_ROUNDS = 2
# The second step is the first with optimizer state, and the first that follows a recorded order.
MEMORY_ROUNDS = 3
TRANSPORTS = ("shm", "c10d")
CONTENDERS = {
    "cpp": ["floor", *TRANSPORTS],
    "python": ["floor", *TRANSPORTS, "sockets", "ddp", "zero3", "fsdp2"],
}


class LossMismatchError(Exception):
    pass


def check_losses(results: dict[str, dict]) -> None:
    """The floor updates no weights, so only its first loss counts. Sockets have none."""
    reference = next(name for name in reversed(results) if "floor" not in name)
    expected = results[reference]["losses"]
    for name, result in results.items():
        found = result["losses"][: 0 if "sockets" in name else 1 if "floor" in name else None]
        tolerance = 2e-2 if "int8" in name else 1e-4
        if not all(
            math.isclose(a, b, abs_tol=tolerance) for a, b in zip(found, expected, strict=False)
        ):
            raise LossMismatchError(
                f"{name} has the losses {found}, but {reference} has {expected}"
            )
    print(f"  all reach the same loss: {expected[0]:.4f} at first, {expected[-1]:.4f} at last")


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def time_in_turn(workload: Workload, language: str, rounds: int) -> dict[str, dict]:
    job = {
        **asdict(workload),
        "rounds": WARM_UP_ROUNDS + rounds,
        "contenders": CONTENDERS[language],
    }
    results = run_ranks(CPP_STEP if language == "cpp" else PYTHON_STEP, 2, job)
    for result in results.values():
        result["median"] = median(result["seconds"][WARM_UP_ROUNDS:])
    return results


def step_time(workload: Workload, languages: list[str], rounds: int) -> dict[str, float]:
    print(f"\n{workload}\n  2 ranks, median of {rounds} steps")
    results = {
        f"{language} {name}": result
        for language in languages
        for name, result in time_in_turn(workload, language, rounds).items()
    }
    seconds = {name: result["median"] for name, result in results.items()}

    print(f"  {'':14}{'ms':>7}{'x floor':>9}{'speed-up':>10}  target")
    for language in languages:
        for contender in CONTENDERS[language]:
            name = f"{language} {contender}"
            over_floor = seconds[name] / seconds[f"{language} floor"]
            speed_up = seconds.get("python fsdp2", math.nan) / seconds[name]
            target = ""
            if contender in TRANSPORTS:
                limit = workload.over_floor if contender == "shm" else workload.over_floor_on_gloo
                target = verdict(f"at most {limit:.2f}x the floor", over_floor <= limit)
            shown = "-" if math.isnan(speed_up) else f"{speed_up:.2f}"
            print(f"  {name:14}{1e3 * seconds[name]:7.0f}{over_floor:9.2f}{shown:>10}  {target}")
    check_losses(results)
    return seconds


def _print_beside_fsdp2(results: dict[str, dict], fsdp2: str, floor: str) -> None:
    seconds = {name: median(r["seconds"][WARM_UP_ROUNDS:]) for name, r in results.items()}
    print(f"  {'':14}{'ms':>7}{'x floor':>9}{'speed-up':>10}")
    for name, taken in seconds.items():
        ratios = f"{taken / seconds[floor]:9.2f}{seconds[fsdp2] / taken:10.2f}"
        print(f"  {name:14}{1e3 * taken:7.0f}{ratios}")
    check_losses(results)


def compiled_step_time(workload: Workload, rounds: int) -> None:
    print(f"\n{workload}\n  compiled by inductor, block by block or whole; median of {rounds}")
    names = ["floor blocks", "shm blocks", "shm whole", "c10d blocks", "c10d whole", "fsdp2 blocks"]
    job = {**asdict(workload), "rounds": WARM_UP_ROUNDS + rounds, "contenders": names}
    _print_beside_fsdp2(run_ranks(PYTHON_STEP, 2, job), "fsdp2 blocks", "floor blocks")


def compiled_memory(workload: Workload) -> None:
    print(f"\n{workload}\n  peak resident MiB of a step over Gloo, on the fuller of 2 ranks")
    peaks = {}
    for name in ("c10d", "c10d whole", "c10d breaks"):
        job = {**asdict(workload), "rounds": MEMORY_ROUNDS, "contenders": [name], "peak": True}
        peaks[name] = run_ranks(PYTHON_STEP, 2, job)[name]["peak"]
        ratio = peaks[name] / peaks["c10d"]
        target = "" if name == "c10d" else verdict("at most 1.10x eager", ratio <= 1.1)
        print(f"  {name:14}{peaks[name] / MIB:7.0f}{ratio:9.2f}  {target}")


def step_time_with_delay(workload: Workload, rounds: int) -> None:
    print(f"\n{workload}\n  2 hosts, 1 ms added each way; median of {rounds} steps")
    names = ["floor", "c10d", "fsdp2"]
    job = {**asdict(workload), "rounds": WARM_UP_ROUNDS + rounds, "contenders": names}
    _print_beside_fsdp2(run_across_link(PYTHON_STEP, job, 0.001), "fsdp2", "floor")


def step_time_on_limited_link(workload: Workload, rounds: int) -> None:
    gigabits = 2
    print(f"\n{workload}\n  2 ranks that share {gigabits} Gbit/s; median of {rounds} steps")
    names = ["floor", "c10d", "int8", "ddp", "fsdp2"]
    job = {**asdict(workload), "rounds": WARM_UP_ROUNDS + rounds, "contenders": names}
    results = run_on_limited_link(PYTHON_STEP, job, f"{gigabits}gbit")
    _print_beside_fsdp2(results, "fsdp2", "floor")
    seconds, sent = (
        {name: median(result[key][WARM_UP_ROUNDS:]) for name, result in results.items()}
        for key in ("seconds", "bytes")
    )
    over_limit = seconds["c10d"] / max(seconds["floor"], 8 * sent["c10d"] / (gigabits * 1e9))
    speed_up, share = seconds["c10d"] / seconds["int8"], sent["int8"] / sent["c10d"]
    print(f"  exact: {sent['c10d'] / 1e6:.0f} MB, and FSDP2 {sent['fsdp2'] / 1e6:.0f}")
    print(f"  exact: {over_limit:.2f}x the limit  {verdict('at most 1.10x', over_limit <= 1.1)}")
    print(f"  int8: {speed_up:.2f}x as fast  {verdict('at least 2x', speed_up >= 2)}")
    print(f"  int8: {share:.3f} of the bytes  {verdict('at most 0.28', share <= 0.28)}")


def memory_against_fsdp2(workload: Workload) -> None:
    ranks = 4
    print(f"\n{workload}\n  peak proportional set size, summed over {ranks} Python ranks")
    peaks, results = {}, {}
    for name in (*TRANSPORTS, "fsdp2"):
        job = {**asdict(workload), "rounds": MEMORY_ROUNDS, "contenders": [name]}
        peaks[name], result = peak_memory(PYTHON_STEP, ranks, job)
        results.update(result)
    allowed = peaks["fsdp2"] + ranks * workload.extra_mib * MIB

    print(f"  {'':14}{'MiB':>7}{'x FSDP2':>9}  target")
    for name, peak in peaks.items():
        target = (
            "" if name == "fsdp2" else verdict(f"at most {allowed // MIB} MiB", peak <= allowed)
        )
        print(f"  {name:14}{peak // MIB:7}{peak / peaks['fsdp2']:9.2f}  {target}")
    check_losses(results)


def memory_by_ranks(workload: Workload) -> None:
    print(
        f"\n{workload}\n  MiB on the fullest C++ rank after a step; resident includes all buffers"
    )
    columns = ("parameters", "gradients", "optimizer", "resident")
    print(f"  {'':6}{'ranks':>6}" + "".join(f"{c:>12}" for c in columns) + f"{'x 1 rank':>10}")
    job = {**asdict(workload), "rounds": MEMORY_ROUNDS}
    for transport in TRANSPORTS:
        rows = {ranks: run_ranks(CPP_MEMORY, ranks, job, transport) for ranks in (1, 2, 3, 4)}
        for ranks, row in rows.items():
            cells = "".join(f"{row[column] / MIB:12.0f}" for column in columns)
            print(f"  {transport:6}{ranks:6}{cells}{row['resident'] / rows[1]['resident']:10.2f}")


def growth_with_depth(workload: Workload, rounds: int) -> None:
    print(f"\n{workload}\n  2 C++ ranks: growth at ten times the layers")
    tenth = math.ceil(workload.layers / 10)
    models = [replace(workload, layers=layers) for layers in (tenth, 10 * tenth)]
    short, long = (time_in_turn(model, "cpp", rounds) for model in models)
    jobs = [{**asdict(model), "rounds": MEMORY_ROUNDS} for model in models]

    print(f"  {f'{tenth} to {10 * tenth}':14}{'time':>7}{'memory':>9}  target")
    for name in CONTENDERS["cpp"]:
        time = long[name]["median"] / short[name]["median"]
        line = f"  {name:14}{time:7.1f}"
        if name != "floor":
            less, more = (run_ranks(CPP_MEMORY, 2, job, name)["resident"] for job in jobs)
            line += f"{more / less:9.1f}  {verdict('at most 10x', max(time, more / less) <= 10)}"
        print(line)

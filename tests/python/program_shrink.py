"""Makes a failing random program as small as it can be while it fails in the same way."""

import time

_REQUIRED = ("name",)


def shrink(outcome, check, seconds=120):
    """Returns the outcome of the smallest program that it finds in the time."""
    deadline = time.monotonic() + seconds
    position, failures = 0, 0
    # After a success it goes on from the same place, since earlier cuts will mostly fail again.
    while failures < len(candidates := list(_simpler_programs(outcome.fields))):
        if time.monotonic() > deadline:
            break
        position %= len(candidates)
        tried = check(candidates[position])
        if _kind(tried) == _kind(outcome):
            outcome, failures = tried, 0
        else:
            position, failures = position + 1, failures + 1
    return outcome


def _kind(outcome):
    return outcome.problem and outcome.problem.partition(":")[0]


def _simpler_programs(fields):
    calls = fields["calls"]
    for length in sorted({len(calls) // 4, len(calls) // 2, 3 * len(calls) // 4} - {0}):
        yield fields | {"calls": calls[:length]}
    mesh = fields.get("mesh", (1,))
    if mesh not in ((1,), (2,)):
        yield fields | {"mesh": (2,)}
    for key, value in fields.items():
        if key != "calls":
            yield _without(fields, key)
        for simpler in _simpler(value, key):
            yield fields | {key: simpler}


def _simpler(value, field):
    """Each way to leave out one item, option or block of a route, at any depth."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _REQUIRED:
                yield _without(value, key)
            yield from (value | {key: simpler} for simpler in _simpler(item, key))
    elif isinstance(value, list):
        for index in reversed(range(len(value))):
            yield value[:index] + value[index + 1 :]
        for index, item in enumerate(value):
            for simpler in _simpler(item, field):
                yield [*value[:index], simpler, *value[index + 1 :]]
    elif field in ("calls", "between"):
        name, arguments = value
        yield from ((name, simpler) for simpler in _simpler(arguments, name))
    elif field == "routes":
        yield from (value[:index] + value[index + 1 :] for index in range(len(value)))


def _without(fields, key):
    return {name: value for name, value in fields.items() if name != key}

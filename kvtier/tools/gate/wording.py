"""Numbers and checks in words, the same in the terminal and in the report."""

from collections.abc import Callable

from kvtier.settings.units import format_duration, format_size
from kvtier.tools.gate.results import Check, GateRun, Unit

Say = Callable[[str], None]
"""Shows a line of progress."""


def quantity(value: float, unit: Unit | None) -> str:
    if unit == "bytes_per_s":
        return f"{format_size(round(value))}/s"
    if unit == "s":
        return f"{value * 1e6:.3g} us" if 0 < value < 999.5e-6 else format_duration(value)
    if unit == "change":
        return f"{value:+.1%}" if value < 100 else "over +10000%"
    return f"{value * 100:.3g}%"


def found(check: Check) -> str:
    if check.value is None:
        return ""
    if check.low is None or check.high is None:
        return quantity(check.value, check.unit)
    return "{} ({} to {})".format(*(quantity(value, check.unit) for value in (check.value, check.low, check.high)))


def wanted(check: Check) -> str:
    if check.at_least is not None:
        return f"at least {quantity(check.at_least, check.unit)}"
    return "" if check.at_most is None else f"at most {quantity(check.at_most, check.unit)}"


def describe(run: GateRun) -> str:
    lines = []
    for name, gate in run.gates.items():
        lines.append(f"{name}  {gate.status:12}  {gate.title}")
        for check in gate.checks:
            facts = "; ".join(filter(None, (found(check), wanted(check), check.detail)))
            lines.append(f"    {check.status:12}    {check.name}: {facts}")
        lines += [f"{'':20}{note}" for note in gate.notes]
    return "\n".join([*lines, *(f"Note: {note}" for note in run.notes), "", f"{run.verdict.upper()}: {run.summary}"])

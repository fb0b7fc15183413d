"""A run's results as Markdown."""

from collections.abc import Iterable, Sequence
from math import floor, log10

from benchmarks.targets import Runs, Spread, Verdict, series, verdicts


def summary(results: dict) -> str:
    """Return what was run, what went wrong, and the table of targets."""
    facts = [results["hardware"], results["versions"] | {"C module": "yes" if results["native"] else "no"}]
    if "steady" in results["suites"]:
        facts.append({"Trace": results["plan"]["trace"] or "generated chat"})
    lines = (", ".join(f"{name}: {value}" for name, value in known.items()) + "." for known in facts)
    parts = [f"# Benchmark of {results['date']}", *lines, *_warnings(results)]
    if judged := verdicts(results["suites"]):
        measured = [verdict for verdict in judged if verdict.value]
        full = results["plan"]["scale"] == 1
        score = f"{sum(verdict.met for verdict in measured)} of {len(measured)} are met" if full else "None is judged"
        rows = (_target_row(verdict, full) for verdict in judged)
        parts += [
            "## Targets",
            f"{score}. A ratio is the median of the "
            "rounds' ratios, with their range, against the rival whose median is best. The peers all read straight "
            "into the caller's memory, as kvtier does with `zero_copy=True`. Only kvtier checksums payloads.",
            _table(("Work", "Figure", "Of", "Over", "Result", "Target", "Verdict"), rows),
        ]
    return "\n\n".join(parts)


def markdown(results: dict) -> str:
    """Return the summary, and then each contender's own figures."""
    parts = [summary(results)]
    for name, suite in results["suites"].items():
        parts += [f"## {name.capitalize()}", suite["method"]]
        for case, runs in suite["cases"].items():
            parts += [f"### {case}", _figures(runs)] if runs else []
    return "\n\n".join(parts) + "\n"


def _warnings(results: dict) -> Iterable[str]:
    if not results["complete"]:
        yield "**The run was cut short.**"
    if (scale := results["plan"]["scale"]) != 1:
        yield f"**Sizes were {scale:g} of a full run's, which the targets and the texts below are for.**"
    if results["failures"]:
        yield "## FAILURES"
        yield "\n".join(f"- {' '.join(failure.split())}" for failure in results["failures"])


def _target_row(verdict: Verdict, full: bool) -> Sequence[str]:
    target = verdict.target
    over = target.rivals.label if target.rivals else ""
    if verdict.rival not in (None, over):
        over += f" ({verdict.rival})"
    bound = f"≥ {target.least:.3g}" if target.most is None else f"≤ {target.most:.3g}"
    if verdict.value is None:
        word = "not measured"
    elif not full:
        word = "scaled"
    else:
        word = "met" if verdict.met else "**missed**"
    word += ", **with FAILURES**" if verdict.doubtful else ""
    return f"{target.suite}, {target.case}", target.metric, target.contender, over, _cell(verdict.value), bound, word


def _figures(runs: Runs) -> str:
    metrics = list(dict.fromkeys(metric for rounds in runs.values() for figures in rounds for metric in figures or ()))
    rows = []
    for name, rounds in runs.items():
        label = f"{name} (**FAILED** {rounds.count(None)} of {len(rounds)})" if None in rounds else name
        rows.append([label, *(_cell(Spread.of(series(runs, name, metric))) for metric in metrics)])
    return _table(["Contender", *metrics], rows)


def _cell(spread: Spread | None) -> str:
    if spread is None:
        return ""
    median, low, high = map(_number, spread)
    return median if low == high else f"{median} ({low} to {high})"


def _number(value: float) -> str:
    """Three figures, but no exponent and at most three decimals."""
    return f"{value:,.{min(max(2 - floor(log10(abs(value))), 0), 3) if value else 0}f}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))

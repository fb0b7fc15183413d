"""Confidence intervals for geometric means and their ratios.

Concurrent requests wait for each other, so they are not independent samples. A sample here is always a whole round, or
a long stretch of a soak. There are few of those, which calls for Student's t and rules out a bootstrap. The work is
done on logarithms, which turn a ratio into a difference. A function returns None if it has too few samples, or one that
is not positive.
"""

import math
from collections.abc import Sequence
from statistics import fmean, variance

import numpy as np

from kvtier.tools.gate.results import Interval

_MAX_LOG_WIDTH = 50.0  # an interval this wide says nothing already, and the cap keeps exp() finite


def t_quantile(confidence: float, degrees: float) -> float:
    """Return the critical value of Student's t for a two-sided interval, with these degrees of freedom."""
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1), over a finite range.
    edges = np.linspace(0, math.pi / 2, 4097)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, edges))


def mean(samples: Sequence[float], confidence: float) -> Interval | None:
    if not (logs := _logs(samples)):
        return None
    return _around(fmean(logs), variance(logs) / len(logs), len(logs) - 1, confidence)


def paired_ratio(after: Sequence[float], before: Sequence[float], confidence: float) -> Interval | None:
    """Return the ratio of samples that were taken in pairs, so that whatever slowed both cancels out."""
    return mean([a / b if b else 0 for a, b in zip(after, before, strict=False)], confidence)


def ratio(after: Sequence[float], before: Sequence[float], confidence: float) -> Interval | None:
    """Return the ratio of two independent sets of samples, with Welch's interval."""
    if not (new := _logs(after)) or not (old := _logs(before)):
        return None
    of_new, of_old = variance(new) / len(new), variance(old) / len(old)
    spread = of_new**2 / (len(new) - 1) + of_old**2 / (len(old) - 1)
    degrees = (of_new + of_old) ** 2 / spread if spread else 1
    return _around(fmean(new) - fmean(old), of_new + of_old, degrees, confidence)


def _logs(samples: Sequence[float]) -> list[float]:
    return [math.log(sample) for sample in samples] if len(samples) > 1 and min(samples) > 0 else []


def _around(centre: float, squared_error: float, degrees: float, confidence: float) -> Interval:
    width = min(t_quantile(confidence, degrees) * math.sqrt(squared_error), _MAX_LOG_WIDTH)
    return Interval(value=math.exp(centre), low=math.exp(centre - width), high=math.exp(centre + width))

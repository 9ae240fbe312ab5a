"""Statistics over the scores of a few seeds."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WITHIN, BEYOND, UNKNOWN = "within the spread", "beyond the spread", "spread unknown"
TIE = "tie"


class Candle(NamedTuple):
    worst: float
    bottom: float
    top: float
    best: float


def percent(score: float) -> float:
    """Returns the score as the report shows it. Scores that look equal count as equal."""
    return round(100 * score, 2)


def mean(scores: Sequence[float]) -> float | None:
    return statistics.fmean(scores) if scores else None


def half_range(scores: Sequence[float]) -> float | None:
    return (max(scores) - min(scores)) / 2 if len(scores) > 1 else None


def candle(scores: Sequence[float]) -> Candle:
    """The box is the quartiles. Of three runs, those are the means of the worse and better two."""
    return Candle(*np.percentile(scores, [0, 25, 75, 100]))


def verdict(scores: Sequence[float], others: Sequence[float]) -> str:
    """A difference is beyond the spread if every run on one side beats every run on the other."""
    if percent(statistics.fmean(scores)) == percent(statistics.fmean(others)):
        return TIE
    if min(len(scores), len(others)) < 2:
        return UNKNOWN
    ours, theirs = list(map(percent, scores)), list(map(percent, others))
    return BEYOND if min(ours) > max(theirs) or max(ours) < min(theirs) else WITHIN


def band(curves: Sequence[dict[float, float]]) -> tuple[list[float], np.ndarray, np.ndarray]:
    """Returns the epochs that all curves have, with the mean and its standard error at each."""
    epochs = sorted(set(curves[0]).intersection(*curves))
    scores = np.array([[curve[epoch] for epoch in epochs] for curve in curves])
    deviation = scores.std(axis=0, ddof=int(len(curves) > 1))
    return epochs, scores.mean(axis=0), deviation / np.sqrt(len(curves))

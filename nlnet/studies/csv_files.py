"""The report's CSV files. Scores are fractions, and unknown values are empty."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nlnet.studies import spread
from nlnet.studies.groups import Comparison, Group
from nlnet.studies.published import published
from nlnet.studies.results import Result
from nlnet.support.tables import write_csv


def write_csv_files(comparisons: Sequence[Comparison], folder: Path) -> None:
    pairs = [(comparison, group) for comparison in comparisons for group in comparison.groups]
    runs = [_run_row(*pair, result) for pair in pairs for result in pair[1].results]
    groups = [_group_row(*pair) for pair in pairs]
    for name, rows in (("results.csv", groups), ("runs.csv", runs)):
        write_csv(folder / name, rows[0], (row.values() for row in rows))


def _group_row(comparison: Comparison, group: Group) -> dict[str, Any]:
    baseline, paper = comparison.baseline(group), published(group.results[0])
    difference = comparison.difference(group)
    return {
        "data": comparison.title,
        "name": group.name,
        "score": comparison.score,
        "runs": len(group.results),
        "finished": len(group.scores),
        "mean": spread.mean(group.scores),
        "half_range": spread.half_range(group.scores),
        "best_mean": spread.mean(group.best_scores),
        "best_half_range": spread.half_range(group.best_scores),
        "baseline": baseline and baseline.name,
        "difference": difference and difference.size,
        "verdict": difference and difference.verdict,
        "parameters": group.run.metadata.parameters,
        "macs": group.run.metadata.macs,
        "images_per_second": group.images_per_second,
        "paper": paper and paper.score,
        "paper_spread": paper and paper.spread,
    }


def _run_row(comparison: Comparison, group: Group, result: Result) -> dict[str, Any]:
    return {
        "data": comparison.title,
        "name": group.name,
        "seed": result.run.config.seed,
        "status": result.status,
        "step": result.step,
        "final": result.final,
        "best": result.best,
        "images_per_second": result.images_per_second,
        "directory": str(result.run.path),
    }

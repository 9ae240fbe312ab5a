"""Sorts runs by data set and by config, and names each config."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from nlnet.runs import Run
from nlnet.studies import spread
from nlnet.studies.results import Result

# A segmentation network's name sets these, so they seldom tell more than it does.
_SET_BY_NAME = tuple(
    f"model.{field}"
    for field in ("skip", "downsampling", "dilation", "coordinates", "normalization", "activation")
)


class Difference(NamedTuple):
    size: float
    verdict: str


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The runs that differ only in their seed, one for each."""

    name: str
    results: list[Result]

    @property
    def run(self) -> Run:
        return self.results[0].run

    @property
    def settings(self) -> dict[str, Any]:
        return self.results[0].settings

    @property
    def finished(self) -> list[Result]:
        return [result for result in self.results if result.final is not None]

    @property
    def scores(self) -> list[float]:
        return sorted(result.final for result in self.results if result.final is not None)

    @property
    def best_scores(self) -> list[float]:
        return [max(result.curve.values()) for result in self.finished]

    @property
    def images_per_second(self) -> float | None:
        rates = [result.images_per_second for result in self.results if result.images_per_second]
        return statistics.median(rates) if rates else None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The groups on one data set. Scores on different data are never set against each other."""

    title: str
    groups: list[Group]
    varied: list[str]  # the settings that differ between the groups
    repeats: list[Result]  # further runs with a config and a seed that are there already

    @property
    def task(self) -> str:
        return self.groups[0].run.config.task

    @property
    def scored(self) -> list[Group]:
        return [group for group in self.groups if group.scores]

    def baseline(self, group: Group) -> Group | None:
        """The first group with the same network, and for that one the first of all."""
        earlier = self.groups[: self.groups.index(group)]
        network = group.run.config.model.name
        alike = [each for each in earlier if each.run.config.model.name == network]
        return next(iter(alike + earlier), None)

    def difference(self, group: Group) -> Difference | None:
        """From the group's baseline, once both have a score."""
        baseline = self.baseline(group)
        if not (baseline and baseline.scores and group.scores):
            return None
        size = statistics.fmean(group.scores) - statistics.fmean(baseline.scores)
        return Difference(size, spread.verdict(group.scores, baseline.scores))


def compare(results: Sequence[Result]) -> list[Comparison]:
    return [_comparison(part) for part in _partition(results, _data_set)]


def _data_set(result: Result) -> tuple[Any, ...]:
    config, metadata = result.run.config, result.run.metadata
    return (
        config.task,
        config.data.source,
        config.data.path,
        config.data.tfds_name,
        metadata.class_names,
    )


def _comparison(results: list[Result]) -> Comparison:
    members, repeats = [], []
    for part in _partition(results, lambda result: tuple(result.settings.values())):
        part.sort(key=lambda result: (result.run.config.seed, result.final is None, -result.step))
        by_seed = _partition(part, lambda result: result.run.config.seed)
        members.append([furthest for furthest, *_ in by_seed])
        repeats += [other for _, *others in by_seed for other in others]
    settings = [part[0].settings for part in members]
    varied = _varied(settings)
    names = [_name(part) for part in members]
    counts = collections.Counter(names)
    described = _descriptions(settings, varied)
    groups = [
        Group(name if name and counts[name] == 1 else description, part)
        for name, description, part in zip(names, described, members, strict=True)
    ]
    data = results[0].run.config.data
    return Comparison(data.path or data.tfds_name or data.source, groups, varied, repeats)


def _name(results: list[Result]) -> str:
    return next((result.note.variant for result in results if result.note.variant), "")


def _varied(settings: Sequence[dict[str, Any]]) -> list[str]:
    names = sorted(settings[0], key=lambda name: name != "model.name")
    return [name for name in names if len({values[name] for values in settings}) > 1]


def _descriptions(settings: list[dict[str, Any]], varied: list[str]) -> list[str]:
    networks = _partition(settings, lambda values: values["model.name"])
    within_a_network = {name for part in networks for name in _varied(part)}
    shown = [name for name in varied if name in within_a_network or name not in _SET_BY_NAME]
    return [
        ", ".join(_describe(name, values[name]) for name in shown or ["model.name"])
        for values in settings
    ]


def _describe(name: str, value: Any) -> str:
    return value if name == "model.name" else f"{name.rpartition('.')[2]}={value!r}"


def _partition(items: Iterable[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    parts = collections.defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())

"""Compiles all contenders side by side, then times them one at a time."""

import abc
import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

_SECONDS_A_TURN = 0.2


class Outputs(NamedTuple):
    """What must agree: a result or a loss, and a gradient or the first change of the weights."""

    value: np.ndarray
    gradient: np.ndarray | None = None


class Measurement(NamedTuple):
    outputs: Outputs
    seconds: float
    memory: int | None  # bytes: XLA's temporaries, or PyTorch's peak


class Contender(abc.ABC):
    """May compile in the background once it is made."""

    memory: int | None = None

    @abc.abstractmethod
    def first_run(self) -> Outputs: ...

    @abc.abstractmethod
    def run(self, times: int) -> None:
        """Returns when the device has finished."""

    def is_ready(self) -> bool:
        return True

    def seconds(self, times: int) -> float:
        start = time.perf_counter()
        self.run(times)
        return (time.perf_counter() - start) / times


class Isolated(Protocol):
    """A contender in another process, which measures itself and then ends."""

    def is_ready(self) -> bool: ...
    def measure(self, rounds: int) -> Measurement | None: ...


@dataclasses.dataclass
class Work:
    """One computation in several forms. The first is the one that the others are compared with."""

    title: str
    contenders: Mapping[str, Contender | Isolated]
    tolerances: tuple[float, float] = (0.02, 0.02)  # relative, for the value and the gradient


def measure(contenders: Sequence[Contender], rounds: int) -> list[Measurement]:
    """They take turns, so that a slow spell of the machine falls on all alike."""
    outputs = [contender.first_run() for contender in contenders]
    turns = [(c, max(round(_SECONDS_A_TURN / c.seconds(1)), 1)) for c in contenders]
    seconds = np.median([[c.seconds(times) for c, times in turns] for _ in range(rounds)], axis=0)
    return list(map(Measurement, outputs, seconds, (c.memory for c in contenders)))


def hold(works: Iterable[Work], rounds: int, patience: float) -> bool:
    """Prints a table for each work, and returns whether all contenders agreed."""
    deadline = time.monotonic() + patience
    works = list(works)
    everyone = [contender for work in works for contender in work.contenders.values()]
    while time.monotonic() < deadline and not all(c.is_ready() for c in everyone):
        time.sleep(0.2)
    # The other processes go first, because XLA does not give a GPU's memory back.
    results: dict[object, Measurement | None] = {
        c: c.measure(rounds) for c in everyone if not isinstance(c, Contender)
    }
    here = [contender for contender in everyone if isinstance(contender, Contender)]
    results.update(zip(here, measure(here, rounds), strict=True))
    infos = [_compare(work, results) for work in works]
    return all(infos)


def _compare(work: Work, results: Mapping[object, Measurement | None]) -> bool:
    print(f"\n{work.title}\n  {'':24}{'ms':>10}{'ratio':>8}{'GB':>7}  difference: value, gradient")
    agreed, first = True, None
    for name, contender in work.contenders.items():
        result = results[contender]
        if result is None:
            print(f"  {name:24}did not compile in time")
            continue
        first = first or result
        differences = [
            np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            for ours, theirs in zip(result.outputs, first.outputs, strict=True)
            if ours is not None and theirs is not None
        ]
        agrees = all(d <= limit for d, limit in zip(differences, work.tolerances, strict=False))
        agreed &= agrees
        memory = "" if result.memory is None else f"{result.memory / 1e9:.2f}"
        print(
            f"  {name:24}{result.seconds * 1e3:10.3f}{result.seconds / first.seconds:8.2f}"
            f"{memory:>7}  {'' if result is first else ', '.join(f'{d:.1e}' for d in differences)}"
            f"{'' if agrees else '  DISAGREES'}",
        )
    return agreed

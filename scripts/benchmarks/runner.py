"""Waits for all implementations to compile, then times and compares them."""

import abc
import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

_SECONDS_PER_TRIAL = 0.2


class Outputs(NamedTuple):
    """What must agree: an output or a loss, and a gradient or the first weight update."""

    value: np.ndarray
    gradient: np.ndarray | None = None


class Measurement(NamedTuple):
    outputs: Outputs
    seconds: float
    memory: int | None  # bytes: XLA's temporaries, or PyTorch's peak


class Implementation(abc.ABC):
    """One way to compute a benchmark. It may compile in the background until `is_ready`."""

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


class ChildProcess(Protocol):
    """An implementation in another process, which measures itself and then ends."""

    def is_ready(self) -> bool: ...
    def measure(self, rounds: int) -> Measurement | None: ...


@dataclasses.dataclass
class Benchmark:
    """Implementations of one computation. The first is the reference for the others."""

    title: str
    implementations: Mapping[str, Implementation | ChildProcess]
    tolerances: tuple[float, float] = (0.02, 0.02)  # relative, for the value and the gradient


def measure(implementations: Sequence[Implementation], rounds: int) -> list[Measurement]:
    """Interleaves the trials, so that noise on the machine affects all alike."""
    outputs = [implementation.first_run() for implementation in implementations]
    trials = [
        (each, max(round(_SECONDS_PER_TRIAL / each.seconds(1)), 1)) for each in implementations
    ]
    seconds = np.median(
        [[each.seconds(times) for each, times in trials] for _ in range(rounds)], axis=0
    )
    return list(map(Measurement, outputs, seconds, (each.memory for each in implementations)))


def run_benchmarks(benchmarks: Iterable[Benchmark], rounds: int, timeout: float) -> bool:
    """Prints a table for each benchmark, and returns whether all results agree."""
    deadline = time.monotonic() + timeout
    benchmarks = list(benchmarks)
    implementations = [each for b in benchmarks for each in b.implementations.values()]
    while time.monotonic() < deadline and not all(each.is_ready() for each in implementations):
        time.sleep(0.2)
    # The other processes go first, because XLA does not give a GPU's memory back.
    results: dict[object, Measurement | None] = {
        each: each.measure(rounds)
        for each in implementations
        if not isinstance(each, Implementation)
    }
    in_process = [each for each in implementations if isinstance(each, Implementation)]
    results.update(zip(in_process, measure(in_process, rounds), strict=True))
    agreements = [_compare(benchmark, results) for benchmark in benchmarks]
    return all(agreements)


def _compare(benchmark: Benchmark, results: Mapping[object, Measurement | None]) -> bool:
    print(f"\n{benchmark.title}")
    print(f"  {'':24}{'ms':>10}{'ratio':>8}{'GB':>7}  difference: value, gradient")
    agreed, reference = True, None
    for name, implementation in benchmark.implementations.items():
        result = results[implementation]
        if result is None:
            print(f"  {name:24}did not compile in time")
            continue
        reference = reference or result
        differences = [
            np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            for ours, theirs in zip(result.outputs, reference.outputs, strict=True)
            if ours is not None and theirs is not None
        ]
        agrees = all(
            d <= limit for d, limit in zip(differences, benchmark.tolerances, strict=False)
        )
        agreed &= agrees
        shown = "" if result is reference else ", ".join(f"{d:.1e}" for d in differences)
        memory = "" if result.memory is None else f"{result.memory / 1e9:.2f}"
        print(
            f"  {name:24}{result.seconds * 1e3:10.3f}{result.seconds / reference.seconds:8.2f}"
            f"{memory:>7}  {shown}{'' if agrees else '  DISAGREES'}"
        )
    return agreed

"""Reads every example once: counts its labels, and finds what is unreadable or repeated."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np

from nlnet.data.readers.segmentation.examples import file_of
from nlnet.data.source import IGNORED, Examples
from nlnet.errors import UserError
from nlnet.support.threads import CORES

_THREADS = min(CORES, 8)  # Each holds a decoded image.
_PIXELS_AT_A_TIME = 1 << 20
_NO_DIGEST = bytes(12)


class Reading(NamedTuple):
    """What is kept of one example."""

    image: bytes  # a digest of its pixels
    target: bytes  # a digest of its class or mask
    pixels: np.ndarray | None  # of a mask: how many each class has, then how many are ignored
    label: int | None


class SplitStats:
    """One split's counts. It keeps 24 bytes an example."""

    def __init__(self, length: int, num_classes: int, name: Callable[[int], str]) -> None:
        self.name = name
        self.examples = np.zeros(num_classes, np.int64)  # that show each class
        self.pixels = np.zeros(num_classes + 1, np.int64)
        self.digests = np.zeros(length, [("image", "V12"), ("target", "V12")])
        self.readable = np.zeros(length, bool)

    def add(self, index: int, reading: Reading) -> None:
        self.readable[index] = True
        self.digests[index] = reading.image, reading.target
        if reading.pixels is None:
            self.examples[reading.label] += 1
        else:
            self.examples += reading.pixels[:-1] > 0
            self.pixels += reading.pixels


def read_all(examples: Examples, num_classes: int) -> Iterator[Reading | list[str]]:
    """In order, each example's reading or else its faults."""

    def read(index: int) -> Reading | list[str]:
        parts, faults = [], []
        for part in (examples.image, examples.target):
            try:
                parts.append(part(index))
            except UserError as error:
                faults.append(str(error))
        return faults or measure(parts[0], parts[1], num_classes)

    with ThreadPool(_THREADS) as pool:
        yield from pool.imap(read, range(len(examples)), chunksize=8)


def measure(image: np.ndarray, target: Any, num_classes: int) -> Reading:
    if np.ndim(target) == 0:
        return Reading(_digest(image), int(target).to_bytes(12), None, int(target))
    ids, counts = target.ravel(), np.zeros(num_classes + 1, np.int64)
    for start in range(0, ids.size, _PIXELS_AT_A_TIME):
        counts += np.bincount(ids[start : start + _PIXELS_AT_A_TIME] - IGNORED, None, counts.size)
    # Tiles of open water or no data, and slices of air, are alike without being copies.
    is_blank = (image[0] == image[0, 0]).all() and (image == image[0]).all()
    return Reading(
        _NO_DIGEST if is_blank else _digest(image), _digest(target), np.roll(counts, -1), None
    )


def repeats(censuses: Mapping[str, SplitStats]) -> Iterator[str]:
    """A fault for each picture that is in more than one split, or has more than one label."""
    splits, digests = list(censuses), [census.digests for census in censuses.values()]
    if not digests:
        return
    everything = np.concatenate(digests)
    starts = np.cumsum([0, *map(len, digests)])
    order = np.argsort(everything["image"], kind="stable")
    values, firsts, counts = np.unique(
        everything["image"][order], return_index=True, return_counts=True
    )
    repeated = (counts > 1) & (values != np.void(_NO_DIGEST))
    for first, count in zip(firsts[repeated], counts[repeated], strict=True):
        copies = order[first : first + count]
        owners = np.searchsorted(starts, copies, side="right") - 1
        its_splits = [splits[owner] for owner in np.unique(owners)]
        causes = [f"is in {' and '.join(its_splits)}"] if len(its_splits) > 1 else []
        if len(np.unique(everything["target"][copies])) > 1:
            causes.append("has different labels")
        if causes:
            files = dict.fromkeys(
                file_of(censuses[splits[owner]].name(copy - starts[owner]))
                for owner, copy in zip(owners, copies, strict=True)
            )
            yield f"The same picture {', and '.join(causes)}: {', '.join(files)}"


def _digest(array: np.ndarray) -> bytes:
    digest = hashlib.sha256(str(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.digest()[:12]

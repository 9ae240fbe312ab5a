"""Splits a table for a new run, and records that split in a manifest."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import numpy as np

from nlnet.data.fingerprints import hash_name
from nlnet.data.manifest import LEFT_OUT, RECORD, SAMPLE, SPLITS, TRAIN, UNSPLIT, VAL, Manifest
from nlnet.data.tables.base import UNKNOWN_CLASS, Table

_SAMPLES = 8  # thumbnails of training examples, and as many of held-out ones


@dataclasses.dataclass(frozen=True)
class Assignment:
    """How a run uses the rows of a table."""

    rows: dict[str, np.ndarray]  # each split's row indices, in order; no split is empty
    labels: np.ndarray  # of all rows
    channels: int
    make_manifest: Callable[[], Manifest]
    changes: list[str]  # phrases such as "3 removed"


def is_held_out(key: str, fraction: float) -> bool:
    """Whether a new run validates on the example or group with this name.

    Only the name decides, so the answer is the same on every machine. The key must not contain the
    data's location: give a relative path, a drive or a patient.
    """
    return hash_name(key) < fraction * 2**64


def split_by_hash(table: Table, val_fraction: float, channels: int | None) -> Assignment:
    """Keeps the data's own splits, and holds out `val_fraction` if it has none for validation."""
    splits, labels = table.locations.copy(), table.labels()
    unsplit = np.flatnonzero(splits == UNSPLIT)
    held_out = [is_held_out(table.hash_key(table.rows[row]), val_fraction) for row in unsplit]
    splits[unsplit] = np.where(held_out, VAL, TRAIN)
    splits[labels == UNKNOWN_CLASS] = LEFT_OUT
    used = np.flatnonzero(splits != LEFT_OUT)
    rows = rows_by_split(used, splits)
    count = channels or table.count_channels(rows.get("train", used))

    def make_manifest() -> Manifest:
        records = describe_rows(table)[used]
        records["content"], records["split"] = table.fingerprints(used), splits[used]
        groups = hash_groups(table, np.flatnonzero(splits == VAL))
        return Manifest(records, count, np.unique(groups), _samples(table, used, splits, count))

    unknown = len(splits) - len(used)
    changes = [f"{unknown:,} left out as the run lacks their class"] if unknown else []
    return Assignment(rows, labels, count, make_manifest, changes)


def rows_by_split(rows: np.ndarray, splits: np.ndarray) -> dict[str, np.ndarray]:
    parts = {name: rows[splits[rows] == split] for split, name in enumerate(SPLITS)}
    return {name: part for name, part in parts.items() if len(part)}


def describe_rows(table: Table) -> np.ndarray:
    """A record for each row, without its content and split."""
    records = np.zeros(len(table.rows), RECORD)
    hash_suffix = functools.cache(lambda suffix: hash_name(suffix) % 2**16)
    records["name"] = np.fromiter((hash_name(row.name) for row in table.rows), np.uint64)
    records["suffix"] = np.fromiter((hash_suffix(row.suffix) for row in table.rows), np.uint16)
    records["label"], records["location"] = table.labels(), table.locations
    return records


def hash_groups(table: Table, rows: Iterable[int]) -> np.ndarray:
    """A hash of each row's group, or 0 where it has none."""
    groups = (table.rows[row].group for row in rows)
    return np.fromiter((0 if group is None else hash_name(group) for group in groups), np.uint64)


def _samples(table: Table, used: np.ndarray, splits: np.ndarray, channels: int) -> np.ndarray:
    samples = []
    for side in (np.flatnonzero(splits[used] == TRAIN), np.flatnonzero(splits[used] != TRAIN)):
        for record in side[:: len(side) // _SAMPLES + 1]:
            if (thumbnail := table.thumbnail(used[record], channels)) is not None:
                samples.append((record, thumbnail))
    return np.array(samples, SAMPLE)

"""The manifest of a TFDS data set, which has one record for each split.

TFDS stores examples in the order of a hash of their keys. Preparing a set again from other files
therefore moves training examples into the slice of "train" that a run holds out.
"""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nlnet.data.manifest import RECORD, SPLITS, TRAIN, UNSPLIT, VAL, Manifest, hash_bytes
from nlnet.errors import UserError
from nlnet.runs.storage import as_path

_SAMPLE_RECORDS = 16


def record_splits(splits: Mapping[str, Any], channels: int) -> Manifest:
    """Fingerprints each split by its length and its first records."""
    files = {name: [each.path for each in split.file_ranges] for name, split in splits.items()}
    is_sliced = "val" in files and "-train." in os.path.basename(files["val"][0])
    records = np.zeros(len(splits), RECORD)
    for record, (name, split) in zip(records, splits.items(), strict=True):
        is_slice = is_sliced and name != "test"
        sample = itertools.islice(
            _histograms(files["train" if is_slice else name]), _SAMPLE_RECORDS
        )
        record["content"] = hash_bytes([len(split).to_bytes(8), *sample])
        record["split"] = SPLITS.index(name)
        record["location"] = UNSPLIT if is_slice else record["split"]
    return Manifest(records, channels)


def compare(now: Manifest, before: Manifest, name: str) -> list[str]:
    """Lists the splits that have changed. Refuses a change that moves the held-out slice."""
    changed = [split for split in SPLITS if now.digest(split) != before.digest(split)]
    records = np.concatenate([now.records, before.records])
    if (records["location"] == UNSPLIT).any() and {SPLITS[TRAIN], SPLITS[VAL]} & set(changed):
        raise UserError(
            f"The TFDS data set {name} was prepared again with other records, so the part of train "
            "that this run holds out may now include training examples. Set data.path to the "
            "earlier copy, score other data with --data, or start a new run."
        )
    return [f"the {split} split was prepared again with other records" for split in changed]


def _histograms(paths: list[str]) -> Iterator[bytes]:
    """Each record's byte counts, which do not depend on the order of its features."""
    for path in paths:
        try:
            with as_path(path).open("rb") as file:
                # A record is its length in 8 bytes, a checksum, the content and another checksum.
                while len(header := file.read(12)) == 12:
                    content = file.read(min(int.from_bytes(header[:8], "little"), 2**28))
                    file.read(4)
                    yield np.bincount(np.frombuffer(content, np.uint8), minlength=256).tobytes()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error}. Copy or prepare it again.") from error

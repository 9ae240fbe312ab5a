"""Splits a table for a run that has a manifest, so that no example changes sides.

An example that was ever trained on goes on training, and a held-out one stays held out. New ones
join the split that the data puts them in, which is "train" unless it has validation data.
"""

import dataclasses

import numpy as np

from nlnet.data import matching
from nlnet.data.fingerprints import look_alike
from nlnet.data.manifest import LEFT_OUT, MISSING, SPLITS, TEST, TRAIN, UNSPLIT, VAL, Manifest
from nlnet.data.matching import NONE, lookup
from nlnet.data.splitting import Assignment, describe_rows, hash_groups, rows_by_split
from nlnet.data.tables.base import UNKNOWN_CLASS, Table
from nlnet.errors import UserError

_MIN_SAMPLES = 3  # One or two files may simply have been replaced.


class OtherDataError(UserError):
    """The data has none of the run's training examples. The message follows the data's path."""


def split_as_recorded(table: Table, manifest: Manifest, training: bool) -> Assignment:
    """Follows the manifest. Unless `training`, files are read only as far as scoring needs."""
    records = manifest.records
    found = describe_rows(table)
    _read_contents(table, found, records, training)
    match, is_doubtful = _match(table, found, manifest)
    is_known = match != NONE
    known = records[match[is_known]]

    found["split"] = np.where(found["location"] == UNSPLIT, TRAIN, found["location"])
    found["split"][is_known] = known["split"]
    _fill_labels(found, np.flatnonzero(is_known), known)
    _place_copies(found, is_known, np.concatenate([records, found[is_known]]))
    if table.has_file_names:
        _place_converted_copies(table, found, is_known, known["name"], manifest.channels)
    groups = _protect_groups(table, found, is_known, manifest.held_out_groups)
    found["split"][is_doubtful | (found["label"] == UNKNOWN_CLASS)] = LEFT_OUT
    _resolve_new_duplicates(found, records)

    # The recorded order comes first, so that renaming files changes no batch.
    added = np.flatnonzero(~is_known & (found["label"] != UNKNOWN_CLASS))
    order = np.concatenate([np.flatnonzero(is_known)[np.argsort(match[is_known])], added])
    updated = dataclasses.replace(
        manifest,
        records=np.concatenate([_updated_records(found, records, match), found[added]]),
        held_out_groups=groups,
        mask_folders=table.mask_folders(),
    )
    return Assignment(
        rows_by_split(order, found["split"]),
        found["label"].astype(np.int32),
        manifest.channels,
        lambda: updated,
        _changes(found, records, match),
    )


def _read_contents(table: Table, found: np.ndarray, records: np.ndarray, training: bool) -> None:
    """Fills in the fingerprints."""
    unread = np.ones(len(found), bool)
    if not training:
        # If the held-out files are exactly as they were, the training files need not be opened.
        place = ("name", "suffix", "location")
        present = records[records["location"] != MISSING]
        held_out = present[present["split"] != TRAIN]
        same = lookup(matching.keys(found, place), matching.keys(present, place))
        unread = same != NONE
        unread[unread] = present["split"][same[unread]] == TRAIN
        found["content"][~unread] = table.fingerprints(np.flatnonzero(~unread))
        wanted, seen = (matching.keys(each, ("content", *place)) for each in (held_out, found))
        has_new = not np.isin(seen[~unread & np.isin(found["location"], (VAL, TEST))], wanted).all()
        if len(held_out) and np.isin(wanted, seen).all() and not has_new:
            found["content"][unread] = present["content"][same[unread]]
            return
    found["content"][unread] = table.fingerprints(np.flatnonzero(unread))


def _match(table: Table, found: np.ndarray, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
    """Each row's record, and which rows have a held-out file's name that cannot be trusted."""
    records = manifest.records
    by_content = matching.match_by_content(found, records)
    match, is_doubtful = by_content, np.zeros(len(found), bool)
    if table.has_file_names:
        match = matching.match_by_name(found, records, by_content)
    by_name = np.where(by_content == NONE, match, NONE)
    if _is_renumbered(found, records, by_content) or _shows_other_pictures(
        table, manifest, by_name
    ):
        _require_training_examples(records, by_content)
        is_doubtful = (by_name != NONE) & (records["split"][by_name] != TRAIN)
    _require_training_examples(records, match)
    return np.where(is_doubtful, NONE, match), is_doubtful


def _require_training_examples(records: np.ndarray, match: np.ndarray) -> None:
    splits = records["split"][match[match != NONE]]
    if TRAIN in splits:
        return
    if held_out := _by_split(splits):
        raise OtherDataError(f"holds only the run's held-out examples ({held_out})")
    raise OtherDataError(f"is another data set: none of its {len(match):,} examples is the run's")


def _is_renumbered(found: np.ndarray, records: np.ndarray, match: np.ndarray) -> bool:
    """Whether most of the files that match by content now have another record's name."""
    names, before = found["name"][match != NONE], records["name"][match[match != NONE]]
    return np.sum(lookup(names[names != before], records["name"]) != NONE) > len(names) / 2


def _shows_other_pictures(table: Table, manifest: Manifest, by_name: np.ndarray) -> bool:
    """Whether most of the sampled files that match by name alone now show other pictures."""
    rows = lookup(manifest.samples["record"], by_name)
    alike = [
        look_alike(before, now)
        for row, before in zip(rows, manifest.samples["thumbnail"], strict=True)
        if row != NONE and (now := table.thumbnail(row, manifest.channels)) is not None
    ]
    return len(alike) >= _MIN_SAMPLES and sum(alike) < len(alike) / 2


def _fill_labels(found: np.ndarray, rows: np.ndarray, originals: np.ndarray) -> None:
    """A file in a folder that is no class of the run keeps its recorded label."""
    labels = found["label"][rows]
    found["label"][rows] = np.where(labels == UNKNOWN_CLASS, originals["label"], labels)


def _place_copies(found: np.ndarray, is_known: np.ndarray, originals: np.ndarray) -> None:
    """Keeps byte-for-byte copies on the side of their originals."""
    rows = np.flatnonzero(~is_known)
    originals = originals[np.argsort(originals["split"], kind="stable")]  # Training wins.
    hits = lookup(found["content"][rows], originals["content"])
    rows, originals = rows[hits != NONE], originals[hits[hits != NONE]]
    _fill_labels(found, rows, originals)
    is_train = originals["split"] == TRAIN
    found["split"][rows[~is_train & (found["split"][rows] == TRAIN)]] = LEFT_OUT
    found["split"][rows[is_train]] = TRAIN


def _place_converted_copies(
    table: Table, found: np.ndarray, is_known: np.ndarray, old_names: np.ndarray, channels: int
) -> None:
    """Does the same for a new file that has the name and the looks of one on the other side.

    The name alone is not enough, since each split's files are often numbered from 0.
    """
    is_train = found["split"] == TRAIN
    is_new = ~is_known & (found["split"] != LEFT_OUT)
    is_new[is_new] = lookup(found["content"][is_new], found["content"][is_known]) == NONE
    known = np.tile(np.flatnonzero(is_known), 2)
    names = np.concatenate([found["name"][is_known], old_names])
    for side, split_of_copies in ((is_train, TRAIN), (~is_train, LEFT_OUT)):
        originals, rows = known[side[known]], np.flatnonzero(is_new & ~side)
        hits = lookup(found["name"][rows], names[side[known]])
        for pair in zip(rows[hits != NONE], originals[hits[hits != NONE]], strict=True):
            copy, original = (table.thumbnail(row, channels) for row in pair)
            if copy is None or original is None or look_alike(copy, original):
                found["split"][pair[0]] = split_of_copies


def _protect_groups(
    table: Table, found: np.ndarray, is_known: np.ndarray, recorded: np.ndarray
) -> np.ndarray:
    """Leaves out new frames of held-out drives and the like. Returns the held-out groups."""
    held_out = np.flatnonzero(is_known & (found["split"] == VAL))
    groups = np.union1d(recorded, hash_groups(table, held_out))
    rows = np.flatnonzero(~is_known & (found["location"] == UNSPLIT))
    found["split"][rows[np.isin(hash_groups(table, rows), groups[groups != 0])]] = LEFT_OUT
    return groups


def _resolve_new_duplicates(found: np.ndarray, records: np.ndarray) -> None:
    """A new image that comes on both sides at once is trained on."""
    splits, contents = found["split"], found["content"]
    rows = np.flatnonzero((splits != TRAIN) & (splits != LEFT_OUT))
    rows = rows[lookup(contents[rows], records["content"]) == NONE]
    splits[rows[lookup(contents[rows], contents[splits == TRAIN]) != NONE]] = TRAIN


def _updated_records(found: np.ndarray, records: np.ndarray, match: np.ndarray) -> np.ndarray:
    """The records as they are now. Removed and overwritten files stay, in case they come back."""
    now, indices = found[match != NONE], match[match != NONE]
    updated = records.copy()
    updated["location"] = MISSING
    overwritten = updated[indices[records["content"][indices] != now["content"]]]
    updated[indices] = now
    return np.concatenate([updated, overwritten])


def _changes(found: np.ndarray, records: np.ndarray, match: np.ndarray) -> list[str]:
    now, before, new = found[match != NONE], records[match[match != NONE]], found[match == NONE]
    is_removed = records["location"] != MISSING
    is_removed[match[match != NONE]] = False
    is_back = before["location"] == MISSING
    is_resaved = now["content"] != before["content"]
    is_renamed = (now["name"] != before["name"]) | (now["suffix"] != before["suffix"])
    is_moved = (now["location"] != before["location"]) & ~is_back
    is_misplaced = (now["location"] != now["split"]) & (now["location"] != UNSPLIT)
    is_left_out, lacks_class = found["split"] == LEFT_OUT, found["label"] == UNKNOWN_CLASS

    splits = {
        "added": np.concatenate([new["split"], now["split"][is_back]]),
        "removed": records["split"][is_removed],
        "renamed or moved": now["split"][is_renamed & ~is_resaved],
        "saved again": now["split"][is_resaved],
        "relabelled": now["split"][now["label"] != before["label"]],
        "kept in their split though now filed under another": now["split"][is_moved & is_misplaced],
    }
    splits = {what: each[each != LEFT_OUT] for what, each in splits.items()}
    left_out = {
        "the run lacks their class": np.sum(is_left_out & lacks_class),
        "they may be copies of held-out ones, or of their drive or patient": np.sum(
            is_left_out & ~lacks_class
        ),
    }
    return [
        *(
            f"{len(each):,} {what} ({_by_split(each)})"
            for what, each in splits.items()
            if len(each)
        ),
        *(f"{count:,} left out as {why}" for why, count in left_out.items() if count),
    ]


def _by_split(splits: np.ndarray) -> str:
    counts = zip(SPLITS, np.bincount(splits), strict=False)
    return ", ".join(f"{count:,} {name}" for name, count in counts if count)

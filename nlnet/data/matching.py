"""Finds which of today's examples are which of a manifest's records.

`found` and `records` are both arrays of `manifest.RECORD`. A match is an array that gives each
found example the index of its record, or NONE.
"""

import numpy as np

from nlnet.data.manifest import MISSING, TRAIN

NONE = -1
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def match_by_content(found: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Pairs examples with records of the same bytes, one to one.

    The closest matches come first, so that duplicates on both sides of the split stay put.
    """
    match = np.full(len(found), NONE)
    _pair(found, records, match, ("content", "name", "suffix", "location"), np.arange(len(records)))
    for fields in (("content", "name"), ("content", "label", "location"), ("content",)):
        _pair(found, records, match, fields, _unmatched(records, match))
    return match


def match_by_name(found: np.ndarray, records: np.ndarray, match: np.ndarray) -> np.ndarray:
    """Extends a match to files that were saved again: new bytes under a recorded name."""
    match = match.copy()
    is_new = match == NONE
    is_new[is_new] = lookup(found["content"][is_new], records["content"]) == NONE
    for fields in (("name", "location"), ("name",)):
        free = _unmatched(records, match)
        free_keys, is_train = keys(records[free], fields), records["split"][free] == TRAIN
        # A name that could also be a training file's proves nothing about a held-out one.
        is_usable = is_train | ~np.isin(free_keys, free_keys[is_train])
        _pair(found, records, match, fields, free[is_usable], is_new)
    return match


def lookup(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The first index of each wanted value in `among`, or NONE."""
    return _search(wanted, among, skip=0)


def keys(records: np.ndarray, fields: tuple[str, ...]) -> np.ndarray:
    """Combines fields into one 64-bit key for each record."""
    combined = np.zeros(len(records), np.uint64)
    for field in fields:
        combined = combined * _MULTIPLIER + records[field].astype(np.uint64)
    return combined


def _unmatched(records: np.ndarray, match: np.ndarray) -> np.ndarray:
    """Indices of the records that are still free. Training comes first, as the safe choice."""
    is_free = np.ones(len(records), bool)
    is_free[match[match != NONE]] = False
    free = np.flatnonzero(is_free)
    return free[np.lexsort((records["location"][free] == MISSING, records["split"][free]))]


def _pair(
    found: np.ndarray,
    records: np.ndarray,
    match: np.ndarray,
    fields: tuple[str, ...],
    candidates: np.ndarray,
    eligible: np.ndarray | bool = True,
) -> None:
    """Gives the n-th unmatched example with some key the n-th candidate record with that key."""
    rows = np.flatnonzero((match == NONE) & eligible)
    row_keys = keys(found[rows], fields)
    order = np.argsort(row_keys, kind="stable")
    rows, row_keys = rows[order], row_keys[order]
    rank = np.arange(len(rows)) - np.searchsorted(row_keys, row_keys)
    hits = _search(row_keys, keys(records[candidates], fields), skip=rank)
    match[rows[hits != NONE]] = candidates[hits[hits != NONE]]


def _search(wanted: np.ndarray, among: np.ndarray, skip: np.ndarray | int) -> np.ndarray:
    if not (len(wanted) and len(among)):
        return np.full(len(wanted), NONE)
    order = np.argsort(among, kind="stable")
    places = np.searchsorted(among[order], wanted) + skip
    indices = order[places.clip(max=len(among) - 1)]
    return np.where((places < len(among)) & (among[indices] == wanted), indices, NONE)

"""Accounts for the images under data.path that are in no split."""

import os
from collections.abc import Mapping

import numpy as np

from nlnet.data.manifest import TEST
from nlnet.data.readers import listing
from nlnet.data.tables.base import Faults, Table
from nlnet.errors import UserError


def find_unused(
    root: str, table: Table, rows: Mapping[str, np.ndarray], faults: Faults
) -> dict[str, str]:
    """Each such image's path, with the reason. `rows` are the indices in use, by split."""
    try:
        names = listing.list_names(root)
    except UserError:  # It is a file, or has a folder that is unreadable and that nothing needs.
        return faults.unused
    start, files = os.path.join(root, ""), set(table.files())
    others = {start + name: name for name in names if start + name not in files}
    files = set(map(os.path.normpath, files)) if others else files
    has_test = TEST in table.locations

    def reason(name: str) -> str:
        is_test = not has_test and listing.split_of_path(name) == "test"
        return "test images without labels" if is_test else "outside the layout"

    unused = {
        path: faults.unused.get(path) or reason(name)
        for path, name in others.items()
        if os.path.normpath(path) not in files
    }
    is_left_out = np.ones(len(table.rows), bool)
    for indices in rows.values():
        is_left_out[indices] = False
    left_out = (table.rows[index].image for index in np.flatnonzero(is_left_out))
    return unused | dict.fromkeys(left_out, "left out by the run")

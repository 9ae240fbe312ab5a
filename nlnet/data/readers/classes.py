"""Rules for the classes of a classification set, whatever it is read from."""

from collections.abc import Iterable

from nlnet.data.fingerprints import normalize_name
from nlnet.data.source import MAX_CLASSES
from nlnet.data.tables.base import UNKNOWN_CLASS
from nlnet.errors import UserError


def check_count(count: int, where: str, advice: str = "") -> None:
    problem = f"A data set can have 2 to {MAX_CLASSES:,} classes, and {where} has {count:,}."
    if count < 2:
        raise UserError(f"{problem} {advice}".strip())
    if count > MAX_CLASSES:
        raise UserError(problem)


def ids_by_name(
    names: Iterable[str], known: tuple[str, ...], where: str, allow_unknown: bool = False
) -> list[int]:
    """Each name's index in `known`. Other names are refused, or else get UNKNOWN_CLASS."""
    table = {normalize_name(name): id_ for id_, name in enumerate(known)}
    ids = []
    for name in names:
        ids.append(table.get(normalize_name(name), UNKNOWN_CLASS))
        if ids[-1] == UNKNOWN_CLASS and not allow_unknown:
            examples = ", ".join(known[:5]) + (", ..." if len(known) > 5 else "")
            raise UserError(
                f"{where} has the class {name!r}, which is not among those of the training "
                f"data ({examples}). Rename or remove it."
            )
    return ids

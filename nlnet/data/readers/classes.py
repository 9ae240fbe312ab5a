"""Rules for the classes of a classification set, whatever it is read from."""

import unicodedata
from collections.abc import Iterable, Sequence

from nlnet.data.source import MAX_CLASSES
from nlnet.errors import UserError


def check_count(count: int, where: str) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise UserError(
            f"A data set can have 2 to {MAX_CLASSES:,} classes, and {where} has {count:,}."
        )


def same_everywhere(name: str) -> str:
    """macOS stores accents decomposed, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def ids_by_name(names: Iterable[str], known: Sequence[str], where: str) -> list[int]:
    """The id that each of these names has in training."""
    ids = {same_everywhere(name): id_ for id_, name in enumerate(known)}
    try:
        return [ids[same_everywhere(name)] for name in names]
    except KeyError as error:
        examples = ", ".join(known[:5]) + (", ..." if len(known) > 5 else "")
        raise UserError(
            f"{where} has the class {error.args[0]!r}, which is not among those of the training "
            f"data ({examples}). Rename or remove it."
        ) from None

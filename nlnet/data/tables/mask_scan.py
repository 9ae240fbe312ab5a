"""Looks at every mask of a data set, and finds the one encoding that fits them all."""

import collections
import contextlib
import dataclasses
import enum
from collections.abc import Iterable

import numpy as np

from nlnet.data.decoding import binary_masks, masks
from nlnet.data.decoding.mask_files import GREY, WHITE, StoredMask, count_values, pack
from nlnet.data.decoding.masks import MAX_CLASSES, MaskEncoding, hex_color, listed
from nlnet.data.decoding.volumes import slices_hint
from nlnet.data.readers.choices import choose, flags
from nlnet.errors import UserError

_MAX_VALUES = 2 * MAX_CLASSES  # ids or colours that are kept count of
_MAX_PLAIN_CLASSES = 200  # Photos and blurred masks hold every id too.
_MIN_SOFT_LEVELS = 3  # Fewer greys along the edges may be a class, or the ignored label.
_MIN_CLASS_SHARE = 0.01  # of the ignored pixels. Below it, the ids may be strays.


class Look(enum.Enum):
    """How one mask could be read as two classes."""

    EMPTY = enum.auto()
    ONES = enum.auto()  # 0 and 1
    WHITE = enum.auto()  # black and white
    DIM = enum.auto()  # black and noise
    OTHER = enum.auto()


@dataclasses.dataclass
class MaskSummary:
    """What one mask holds."""

    name: str
    ids: collections.Counter[int]  # pixels by stored value; empty if the values are no ids
    colors: collections.Counter[int]
    look: Look
    alpha_look: Look  # if an alpha band counts instead of the colours
    ink: tuple[int, ...] | None
    is_opaque: bool
    palette: np.ndarray | None  # the file's own, packed
    is_lossy: bool
    is_colored: bool

    @classmethod
    def of(cls, name: str, mask: StoredMask | np.ndarray, ignore_label: int) -> "MaskSummary":
        mask, ids = StoredMask.of(mask), collections.Counter[int]()
        with contextlib.suppress(UserError):  # `choose_encoding` says what is wrong.
            counts = {} if mask.is_lossy else count_values(masks.id_plane(mask, name))
            ids.update({int(value): count for value, count in counts.items()})
        plain = binary_masks.without_ignored(mask, ignore_label)[0]
        look = alpha_look = _look(plain, use_alpha=False)
        colors = collections.Counter[int]() if mask.is_lossy else mask.color_counts()
        ink, is_opaque = binary_masks.ink(mask), True
        if mask.has_alpha:
            alpha = mask.values[..., -1]
            alpha_look = _look(plain, use_alpha=True) if ink or not alpha.any() else Look.OTHER
            is_opaque = bool(alpha.all())
        palette = pack(mask.palette[None])[0] if mask.is_indexed else None  # type: ignore[index]
        looks = look, alpha_look, ink, is_opaque
        return cls(
            name, ids, colors, *looks, palette, mask.is_lossy, mask.is_colored and not mask.is_lossy
        )


class MaskScan:
    """What a whole set holds. Its size does not grow with the number of masks."""

    def __init__(self, summaries: Iterable[tuple[object, MaskSummary]]) -> None:
        """Takes each mask's split and summary."""
        self.ids, self.colors = collections.Counter[int](), collections.Counter[int]()
        self.looks, self.alpha_looks = collections.Counter[Look](), collections.Counter[Look]()
        self.inks: set[tuple[int, ...]] = set()  # of masks of one colour on a transparent ground
        self.fills: set[tuple[int, ...]] = set()  # of masks of one colour with an opaque alpha
        self.first: dict[object, str] = {}  # the first mask with each id, colour, look or trait
        self.traits = collections.Counter[object]()  # masks with each trait
        self.most_colors = (0, "")
        self.indexed: set[tuple[int, int]] = set()  # palette entries in use: index and colour
        self.plain_ids: set[int] = set()  # of masks without a palette
        self.palette: np.ndarray | None = None
        # Masks by split, whether they hold a class above 0, and whether they hold 255.
        self.contents = collections.Counter[tuple[object, bool, bool]]()
        for split, summary in summaries:
            self._add(split, summary)

    def suspects(self) -> list[str]:
        """A few masks that between them hold every value. If these fit an encoding, all do."""
        return list(dict.fromkeys(self.first.values()))

    def _add(self, split: object, mask: MaskSummary) -> None:
        traits = {"lossy": mask.is_lossy, "colored": mask.is_colored}
        traits["no ids"] = not (mask.ids or mask.is_colored or mask.is_lossy)
        for kind, total, counts in (("id", self.ids, mask.ids), ("rgb", self.colors, mask.colors)):
            for value, count in counts.most_common(_MAX_VALUES):
                if value in total or len(total) < _MAX_VALUES:
                    total[value] += count
                    self.first.setdefault((kind, value), mask.name)
        self.looks[mask.look] += 1
        self.alpha_looks[mask.alpha_look] += 1
        if mask.ink and len(inks := self.fills if mask.is_opaque else self.inks) < 2:
            inks.add(mask.ink)
        self.most_colors = max(self.most_colors, (len(mask.colors), mask.name))
        if mask.palette is None:
            self.plain_ids |= mask.ids.keys() & self.ids.keys()
        else:
            self.palette = mask.palette if self.palette is None else self.palette
            traits["palette"] = True
            traits["other palette"] = not np.array_equal(mask.palette, self.palette)
            if len(self.indexed) < _MAX_VALUES:
                self.indexed |= {(index, int(mask.palette[index])) for index in mask.ids}
        has_class, has_white = bool(mask.ids.keys() - {0, WHITE}), WHITE in mask.ids
        self.contents[split, has_class, has_white] += 1
        traits |= {"class": has_class, "only white": has_white and not has_class}
        for trait in (mask.look, *(trait for trait, applies in traits.items() if applies)):
            self.first.setdefault(trait, mask.name)
            self.traits[trait] += 1

    def count(self, has_class: bool, has_white: bool) -> int:
        return sum(n for key, n in self.contents.items() if key[1:] == (has_class, has_white))


def choose_encoding(
    scan: MaskScan, count: int, ignore_label: int, table_colors: tuple[int, ...] = ()
) -> MaskEncoding:
    """The encoding that the masks show plainly, or else a refusal with the settings to paste.

    Args:
        scan: What the masks hold.
        count: The number of classes, or 0 if neither the settings nor the data state it.
        ignore_label: data.ignore_label.
        table_colors: The colours in the data's class table, if it has any.
    """
    by_table = MaskEncoding("colors", count, ignore_label, table_colors)
    if table_colors and scan.colors.keys() <= set(table_colors) and "lossy" not in scan.first:
        return by_table
    white_is_first = table_colors[:1] == (WHITE * GREY,)
    if count in (0, 2) and not white_is_first and (kind := _binary_kind(scan, count, ignore_label)):
        return MaskEncoding("ids" if _ones_are_black(scan) else kind, 2, ignore_label)
    # A few odd masks are reported one by one when they are read, along with any other faults.
    few = scan.looks.total() // 4
    if scan.traits["lossy"] > few:
        if count in (0, 2) and Look.WHITE in scan.looks:
            raise _not_all_binary(scan)
        raise masks.jpeg_refusal(scan.first["lossy"])
    if scan.traits["colored"] > (few if count and not table_colors else 0) or _indices_mislead(
        scan
    ):
        return by_table if table_colors else _by_colors(scan, count, ignore_label)
    if ignore_label == WHITE:
        _check_foreground(scan, count)
    ids = scan.ids.keys() - {ignore_label}
    if not scan.indexed and _is_one_color_on_black(scan, count, ignore_label):
        return MaskEncoding("colors", 2, ignore_label, tuple(sorted(scan.colors)))
    if count == 2 and Look.WHITE in scan.looks and len(ids) > 2 + _MIN_SOFT_LEVELS:
        raise _not_all_binary(scan)
    count = count or plain_count(scan, ignore_label)
    # No mask shows a class, or the ids start at 1: no single mask is at fault then.
    if max(ids, default=0) >= count and (not ids & {*range(1, count)} or min(ids) > 0):
        raise _ids_or_greys(scan, count, ignore_label)
    if colors := _palette_colors(scan, count, ignore_label):
        return MaskEncoding("palette", count, ignore_label, colors)
    return MaskEncoding("ids", count, ignore_label)


def plain_count(scan: MaskScan, ignore_label: int) -> int:
    """The number of classes if every id up to the highest occurs. Otherwise it is refused."""
    if not (count := _count_without_gaps(set(scan.ids), ignore_label)):
        raise _ids_or_greys(scan, 0, ignore_label)
    return count


def check_other_data(encoding: MaskEncoding, scan: MaskScan) -> None:
    """Refuses to score masks that a run's encoding would read without an error, but wrongly."""
    if encoding.kind in masks.BINARY_KINDS or (encoding.colors and encoding.kind != "palette"):
        return
    has_own_colors = {color for _, color in scan.indexed} <= set(encoding.colors)
    if encoding.kind != "format1" and not has_own_colors and _indices_mislead(scan):
        raise UserError(
            f"This run takes a palette's indices as ids, but those of {scan.first['palette']} and "
            "the masks beside it do not stand for one class each. Save the ids as grey values."
        )
    is_white = scan.ids.keys() - {0} == {WHITE}
    if is_white and encoding.ignore_label == WHITE and encoding.num_classes == 2:
        raise UserError(
            f"The masks, such as {scan.first['only white']}, hold only 0 and 255, and this run "
            "ignores 255. Store their foreground as 1, as the run's own masks do."
        )


def _look(mask: StoredMask, use_alpha: bool) -> Look:
    grey = binary_masks.brightness(mask, use_alpha)
    if grey is None or not binary_masks.is_black_and_white(grey, mask.is_lossy):
        return Look.OTHER
    if (highest := grey.max()) >= binary_masks.THRESHOLD:
        return Look.WHITE
    if highest == 0:
        return Look.EMPTY
    return Look.ONES if highest == 1 and not mask.is_lossy else Look.DIM


def _binary_kind(scan: MaskScan, count: int, ignore_label: int) -> str | None:
    if len(scan.inks) == 1 and scan.fills <= scan.inks and Look.OTHER not in scan.alpha_looks:
        return "alpha" if Look.WHITE in scan.alpha_looks else None
    if Look.OTHER in scan.looks or Look.WHITE not in scan.looks or len(scan.inks) > 1:
        return None
    greys = scan.colors.keys() - {0, GREY, WHITE * GREY, ignore_label * GREY}
    is_soft = len(greys) >= _MIN_SOFT_LEVELS or "lossy" in scan.first or "no ids" in scan.first
    if greys and not (count or is_soft):
        return None
    only_white = scan.count(has_class=False, has_white=True)
    if ignore_label == WHITE and only_white and scan.looks[Look.WHITE] < scan.looks[Look.ONES]:
        raise _white_is_ambiguous(scan)
    return "binary"


def _ones_are_black(scan: MaskScan) -> bool:
    """Whether the masks store objects as 1, and only show them as black on a white ground.

    That is how `tifffile` saves booleans, and how a palette with a white background looks.
    """
    shown = {WHITE * GREY: scan.ids[0], 0: scan.ids[1]}
    return scan.ids.keys() == {0, 1} and scan.colors == shown and scan.ids[1] < scan.ids[0]


def _check_foreground(scan: MaskScan, count: int) -> None:
    """Refuses a set in which 255 may be the foreground, and would be ignored."""
    if not (only_white := scan.count(has_class=False, has_white=True)):
        return
    both, only_class = scan.count(True, True), scan.count(True, False)
    class_pixels = scan.ids.total() - scan.ids[0] - scan.ids[WHITE]
    if not class_pixels and count > 2:
        raise choose(
            f"The masks, such as {scan.first['only white']}, hold only 0 and 255, but there are "
            f"to be {count} classes.",
            [("If they are black and white", flags(num_classes="2"))],
        )
    with_white = {split for split, _, has_white in scan.contents if has_white}
    with_class = {split for split, has_class, _ in scan.contents if has_class}
    is_rare = not both or class_pixels < _MIN_CLASS_SHARE * scan.ids[WHITE]
    # With more than two classes, a few validation masks may well show none of them.
    is_binary = (count or max(scan.ids.keys() - {WHITE}, default=0) + 1) == 2
    if (is_rare and only_white > both + only_class) or (is_binary and with_white - with_class):
        raise _white_is_ambiguous(scan)


def _indices_mislead(scan: MaskScan) -> bool:
    """Whether palettes only compress the colours, as optimisers and adaptive palettes do."""
    entries = scan.indexed
    is_grey = all(color % GREY == 0 for _, color in entries)
    if entries and is_grey and scan.plain_ids:
        entries = entries | {(value, value * GREY) for value in scan.plain_ids}
    elif "other palette" not in scan.first:
        # Nobody chooses near-black greys to tell classes apart: these are the ids.
        greys = {color // GREY for _, color in entries}
        is_dark = is_grey and max(greys - {WHITE}, default=WHITE) < binary_masks.DARK
        is_identity = all(color == index * GREY for index, color in entries)
        return is_dark and len(greys) == len(entries) and not is_identity
    indices, colors = zip(*entries, strict=True)
    return not len(set(indices)) == len(set(colors)) == len(entries)


def _by_colors(scan: MaskScan, count: int, ignore_label: int) -> MaskEncoding:
    if _is_one_color_on_black(scan, count, ignore_label):
        return MaskEncoding("colors", 2, ignore_label, tuple(sorted(scan.colors)))
    if all(color % GREY == 0 for color in scan.colors):  # ids, which some files keep in a palette
        ids = {color // GREY for color in scan.colors}
        classes = count or _count_without_gaps(ids, ignore_label)
        if classes and ids <= {*range(classes), ignore_label} and ids - {0, WHITE}:
            ignored = [ignore_label] if classes <= ignore_label <= WHITE else []
            greys = tuple(value * GREY for value in (*range(classes), *ignored))
            return MaskEncoding("colors", classes, ignore_label, greys)
    if len(scan.colors) > MAX_CLASSES:
        most, name = scan.most_colors
        raise UserError(
            f"The masks have too many colours to be classes: {name} alone has {most:,}. Masks that "
            "were resized, blended or drawn with smooth edges must be made again."
            + slices_hint(name)
        )
    readings = [_colors_reading(scan, count)]
    if example := scan.first.get("colored"):
        hint = slices_hint(example)
        problem = (
            f"{example} has colours.{hint}"
            if hint
            else f"The masks, such as {example}, are colour-coded."
        )
        raise choose(problem, readings)
    example = scan.first.get("other palette") or scan.suspects()[0]
    raise choose(
        f"The masks' palettes differ, as in {example}, so an index has no one colour.",
        [*readings, ("If the indices are the ids", flags(mask_encoding="ids"))],
    )


def _is_one_color_on_black(scan: MaskScan, count: int, ignore_label: int) -> bool:
    if count not in (0, 2) or len(scan.colors) != 2 or 0 not in scan.colors:
        return False
    color = max(scan.colors)
    is_bright = color > 0 and max(color.to_bytes(3, "big")) >= binary_masks.DARK
    return is_bright and color != ignore_label * GREY and len(scan.ids) <= 2


def _palette_colors(scan: MaskScan, count: int, ignore_label: int) -> tuple[int, ...]:
    """The classes' colours, by which masks that come later are read even if their indices moved."""
    by_index = dict(scan.indexed)
    colors = [by_index.get(index) for index in range(count)]
    if ignore_label >= count and ignore_label in by_index:
        colors.append(by_index[ignore_label])
    known = tuple(color for color in colors if color is not None)
    return known if len(set(known)) == len(colors) else ()


def _count_without_gaps(ids: set[int], ignore_label: int) -> int:
    count = max(ids - {ignore_label}, default=0) + 1
    is_plain = 2 <= count <= _MAX_PLAIN_CLASSES and ids ^ {*range(count)} <= {ignore_label}
    return count if is_plain else 0


def _colors_reading(scan: MaskScan, count: int) -> tuple[str, str]:
    """Greys from dark to light. Otherwise black, and then the most frequent colour, comes first."""
    colors = sorted(scan.colors)
    if any(color % GREY for color in colors):
        colors.sort(key=lambda color: (color != 0, -scan.colors[color]))
    fields = {"colors": ",".join(map(hex_color, colors))}
    if count and len(colors) - count not in (0, 1):
        fields["num_classes"] = str(len(colors))
    return (
        "If each colour is a class, list them in the order of the ids. One more than "
        "data.num_classes is ignored",
        flags(**fields),
    )


def _ids_or_greys(scan: MaskScan, count: int, ignore_label: int) -> UserError:
    if "no ids" in scan.first:
        return UserError(f"{scan.first['no ids']} does not hold one whole class id at each pixel.")
    highest = max(scan.ids.keys() - {ignore_label}, default=0)
    problem = "Set data.num_classes or data.class_names."
    if count:
        problem = (
            f"{scan.first['id', highest]} holds the id {highest}, but the {count} classes have "
            f"the ids 0 to {count - 1}."
        )
    readings = []
    unlabelled = scan.ids.keys() & {-1, 65535} - {ignore_label}
    if len(unlabelled) == 1:
        label = str(*unlabelled)
        readings.append((f"If {label} marks unlabelled pixels", flags(ignore_label=label)))
    elif highest < MAX_CLASSES:
        meaning = "If these are the ids (give one for unlabelled pixels as data.ignore_label)"
        readings.append((meaning, flags(num_classes=str(max(highest + 1, 2)))))
    else:
        problem = f"Ids must be below {MAX_CLASSES}, so number the classes from 0."
    if 2 <= len(scan.colors) == len(scan.ids) <= _MAX_PLAIN_CLASSES:  # Wide ids may share a grey.
        readings.append(_colors_reading(scan, count))
    if count in (0, 2) and Look.WHITE in scan.looks:
        readings.append(_threshold_reading())
    return choose(f"{problem} The masks hold the ids {listed(sorted(scan.ids))}.", readings)


def _not_all_binary(scan: MaskScan) -> UserError:
    other = scan.first.get(Look.OTHER) or scan.suspects()[0]
    return choose(
        f"{scan.first[Look.WHITE]} is black and white, but {other} has areas of other values. "
        "Masks of more than two classes need exact ids, which JPEG and smooth edges destroy.",
        [_threshold_reading()],
    )


def _white_is_ambiguous(scan: MaskScan) -> UserError:
    other = scan.first.get("class") or scan.first.get(Look.OTHER)
    return choose(
        f"Some masks, such as {scan.first['only white']}, hold only 0 and 255, and "
        + (f"others, such as {other}, hold other values." if other else "255 is ignored."),
        [("If 255 marks unlabelled pixels", flags(mask_encoding="ids")), _threshold_reading()],
    )


def _threshold_reading() -> tuple[str, str]:
    return "If there are two classes, and light is class 1", flags(mask_encoding="threshold")

"""From the values that one mask stores to class ids, by the encoding of its data set."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from nlnet.data.decoding import binary_masks
from nlnet.data.decoding.mask_files import WHITE, StoredMask
from nlnet.data.decoding.volumes import slices_hint
from nlnet.data.source import IGNORED
from nlnet.errors import UserError

MAX_CLASSES = 256  # Predicted masks have one byte a pixel.
BINARY_KINDS = ("binary", "alpha", "threshold")
_SHOWN = 16  # ids or colours in a message
_CHUNK_PIXELS = 1 << 20  # Colours are looked up in chunks, to bound the memory for large masks.


@dataclasses.dataclass(frozen=True)
class MaskEncoding:
    """What the values mean in every mask of a data set. docs/masks.md describes the kinds."""

    kind: str  # a value of data.mask_encoding
    num_classes: int
    ignore_label: int = WHITE
    colors: tuple[int, ...] = ()  # 0xrrggbb for each class, and perhaps one that is ignored
    order: tuple[int, ...] = ()  # a run's id for each class, if this data numbers them otherwise

    def to_ids(self, mask: StoredMask | np.ndarray, name: str) -> np.ndarray:
        """int16 [height, width] with IGNORED. Raises a UserError if the mask does not fit."""
        mask = StoredMask.of(mask)
        if self.kind in BINARY_KINDS:
            return self._thresholded(mask, name)
        if mask.is_lossy:
            raise jpeg_refusal(name)
        ids = self._by_color(mask, name) if self._uses_colors(mask) else self._by_value(mask, name)
        return np.array([*self.order, IGNORED], np.int16)[ids] if self.order else ids

    def _uses_colors(self, mask: StoredMask) -> bool:
        if self.kind == "palette":
            return mask.is_indexed and mask.color_counts().keys() <= set(self.colors)
        return bool(self.colors)

    def _thresholded(self, mask: StoredMask, name: str) -> np.ndarray:
        mask, ignored = binary_masks.without_ignored(mask, self.ignore_label)
        grey = binary_masks.brightness(mask, use_alpha=self.kind == "alpha")
        if grey is None or not (
            self.kind == "threshold" or binary_masks.is_black_and_white(grey, mask.is_lossy)
        ):
            raise UserError(
                f"{name} is not black and white, as this run's masks are. Replace or remove it."
            )
        is_zeros_and_ones = grey.max() <= 1 and not mask.is_lossy
        ids = (grey if is_zeros_and_ones else grey >= binary_masks.THRESHOLD).astype(np.int16)
        if ignored is not None:
            ids[ignored] = IGNORED
        return ids

    def _by_value(self, mask: StoredMask, name: str) -> np.ndarray:
        values, count = id_plane(mask, name), self.num_classes
        ignored = values == self.ignore_label
        stray = ((values < 0) | (values >= count)) & ~ignored
        if stray.any():
            found = np.unique(values[stray])
            if count != 2 or found.tolist() != [WHITE] or (values == 1).any():
                raise UserError(
                    f"{name} holds the ids {listed(found)}, but the {count} classes have the ids 0 "
                    f"to {count - 1}. Raise data.num_classes, or set data.ignore_label to an id "
                    "that is no class. Masks of several classes that were resized or drawn with "
                    "smooth edges must be made again."
                )
            values = np.minimum(values, 1)  # Black and white, and white is not the ignored label.
        ids = values.astype(np.int16)
        ids[ignored] = IGNORED
        return ids

    def _by_color(self, mask: StoredMask, name: str) -> np.ndarray:
        classes = np.array([*range(self.num_classes), IGNORED], np.int16)
        if self.kind != "format1" and self.ignore_label != WHITE:
            classes[classes == self.ignore_label] = IGNORED
        order = np.argsort(self.colors)
        codes, classes = np.array(self.colors)[order], classes[order]
        ids = np.empty(mask.values.shape[:2], np.int16)
        rows = max(_CHUNK_PIXELS // mask.values.shape[1], 1)
        for top in range(0, len(ids), rows):
            packed = mask.packed_colors(slice(top, top + rows))
            places = np.searchsorted(codes, packed).clip(max=len(codes) - 1)
            if (codes[places] != packed).any():
                stray = [code for code, _ in mask.color_counts().most_common() if code not in codes]
                raise UserError(
                    f"{name} has colours that data.colors lacks: {listed(map(hex_color, stray))}."
                )
            ids[top : top + rows] = classes[places]
        return ids


def id_plane(mask: StoredMask, name: str) -> np.ndarray:
    """The stored values as [height, width]. Refuses a mask whose values cannot be ids."""
    values = mask.values
    if values.ndim == 3:
        if values.shape[-1] > 4:
            raise UserError(f"{name} has {values.shape[-1]} channels. Store one id for each pixel.")
        if mask.is_colored:
            colors = (hex_color(code) for code, _ in mask.color_counts().most_common())
            raise UserError(
                f"{name} is colour-coded, with the colours {listed(colors)}. "
                "Set data.colors to each class's colour, in the order of the ids."
                + slices_hint(name)
            )
        if mask.has_alpha and np.ptp(values[..., -1]) and not np.ptp(values[..., 0]):
            raise UserError(f"{name} is drawn in its transparency alone. Store ids as grey values.")
        values = values[..., 0]
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.rint(values))).all():
        raise UserError(f"{name} holds fractions, but a mask needs a whole class id at each pixel.")
    return values


def jpeg_refusal(name: str) -> UserError:
    return UserError(
        f"The mask {name} is a JPEG or a lossy WebP, whose compression changes the ids. Only sets "
        "of black and white masks survive that. Save the masks as PNG from their originals."
    )


def hex_color(code: int) -> str:
    return f"#{code:06x}"


def listed(values: Iterable[object]) -> str:
    """The first few values, for a message."""
    words = [str(value) for value in values]
    more = f" and {len(words) - _SHOWN} more" if len(words) > _SHOWN else ""
    return ", ".join(words[:_SHOWN]) + more

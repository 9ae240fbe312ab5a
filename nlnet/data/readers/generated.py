"""Two data sets that need no download. An example depends on its split and index alone."""

import itertools

import numpy as np

from nlnet.data.source import Catalog, Examples
from nlnet.data.tables.base import ReadOptions

_MIN_SIZE = 32  # The patterns need this many pixels; smaller images are resized from it.


class _Generated(Examples):
    class_names: tuple[str, ...]

    def __init__(self, split: str, count: int, size: int) -> None:
        self._split, self._count, self._size = split, count, max(size, _MIN_SIZE)

    def __len__(self) -> int:
        return self._count

    def name(self, index: int) -> str:
        return f"generated {self._split} example {index}"

    def _random(self, index: int) -> np.random.Generator:
        return np.random.default_rng([int(self._split == "train"), index])


class Textures(_Generated):
    """Noisy patterns whose colours, contrast, period and phase are independent of the class."""

    class_names = ("blobs", "checks", "columns", "diagonals", "grain", "rows")

    def target(self, index: int) -> int:
        return index % len(self.class_names)

    def image(self, index: int) -> np.ndarray:
        random = self._random(index)
        pattern = self._pattern(self.class_names[self.target(index)], random)
        pattern = (pattern - pattern.mean()) / pattern.std()
        base, contrast = random.uniform(80, 176, 3), random.uniform(15, 45, 3)
        noise = random.normal(0, 20, (self._size, self._size, 3))
        return (base + contrast * pattern[..., None] + noise).clip(0, 255).astype(np.uint8)

    def _pattern(self, kind: str, random: np.random.Generator) -> np.ndarray:
        radians_per_pixel = 2 * np.pi * random.uniform(4, 8) / self._size
        y, x = np.indices((self._size, self._size)) * radians_per_pixel
        y, x = y + random.uniform(0, 2 * np.pi), x + random.uniform(0, 2 * np.pi)
        match kind:
            case "blobs":
                waves = random.normal(0, 0.3, (8, 2))
                return np.sum([np.sin(a * y + b * x + 100 * a) for a, b in waves], axis=0)
            case "checks":
                return np.sign(np.sin(y) * np.sin(x))
            case "columns":
                return np.sin(x)
            case "diagonals":  # of both slopes, so that a mirror keeps the class
                return np.sin((y + random.choice([-1, 1]) * x) / np.sqrt(2))
            case "rows":
                return np.sin(y)
        return random.normal(size=y.shape)


class Rectangles(_Generated):
    """Four similar rectangles on noise. Finding the topmost and leftmost takes distant context."""

    class_names = ("background", "top", "left")

    def image(self, index: int) -> np.ndarray:
        random = self._random(index)
        boxes = self._boxes(random)
        image = random.integers(0, 128, (self._size, self._size, 3), np.uint8)
        for top, left, bottom, right in boxes:
            image[top:bottom, left:right] += 128
        return image

    def target(self, index: int) -> np.ndarray:
        boxes = self._boxes(self._random(index))
        mask = np.zeros((self._size, self._size), np.int16)
        for axis in (0, 1):
            top, left, bottom, right = boxes[boxes[:, axis].argmin()]
            mask[top:bottom, left:right] = axis + 1
        return mask

    def _boxes(self, random: np.random.Generator) -> np.ndarray:
        """Top, left, bottom and right. The topmost and leftmost boxes lead by 1/32 of the size."""
        while True:
            sides = random.integers(self._size // 16, self._size // 8 + 1, (4, 2))
            starts = random.integers(0, self._size - sides + 1)
            ends = starts + sides
            first, second = np.sort(starts, axis=0)[:2]
            if (
                (second - first >= self._size / 32).all()
                and starts[:, 0].argmin() != starts[:, 1].argmin()
                and all(
                    (starts[a] > ends[b]).any() or (starts[b] > ends[a]).any()
                    for a, b in itertools.combinations(range(4), 2)
                )
            ):
                return np.hstack([starts, ends])


GENERATED = {"textures": Textures, "rectangles": Rectangles}


def read(name: str, examples: int, size: tuple[int, int], options: ReadOptions) -> Catalog:
    """A generated set needs no table, since its splits cannot change."""
    kind = GENERATED[name]
    names = options.masks.class_names(kind.class_names) if options.masks else kind.class_names
    counts = {"train": examples, "val": max(examples // 4, 1)}
    return Catalog(
        names, 3, {split: kind(split, count, max(size)) for split, count in counts.items()}
    )

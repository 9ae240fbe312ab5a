"""From an image's stored bands to the network's channels."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from nlnet.data.preprocess import ValueRange, to_8_bits
from nlnet.data.samples import Sample, sample
from nlnet.errors import UserError


class Values(NamedTuple):
    """An upright image's values, before any scaling."""

    bands: np.ndarray  # [height, width, bands]
    has_alpha: bool = False  # The last band is marked as alpha.
    may_be_data: bool = False  # In a TIFF, that mark is often on infrared.
    no_data: float | None = None

    @property
    def is_transparent(self) -> bool:
        """Whether the last band is transparency, which is mostly opaque wherever it is not 0."""
        if not (self.has_alpha and self.may_be_data):
            return self.has_alpha
        alpha = self.bands[..., -1]
        visible = alpha[alpha > 0]
        return bool(2 * np.count_nonzero(visible == self._opaque) >= visible.size)

    @property
    def _opaque(self) -> int:
        """Wide TIFFs and arrays may keep their alpha at 8 bits."""
        alpha = self.bands[..., -1]
        if alpha.max() <= 1 and alpha.dtype.kind in "fb":
            return 1
        is_16_bit = alpha.max() > 255 or (alpha.dtype == np.uint16 and not self.may_be_data)
        return 65535 if is_16_bit else 255

    def sample(self, channels: int) -> Sample:
        """The `sample` of what a network with these channels sees."""
        found = sample(self.bands, self.no_data)
        if not self.has_alpha or self.bands.shape[-1] == channels:
            return found
        if self.is_transparent:
            found = found._replace(pixels=found.pixels[np.asarray(found.pixels[:, -1]) > 0])
        return Sample(*(part[..., :-1] for part in found))

    def pixels(self, name: str, channels: int, value_range: ValueRange) -> np.ndarray:
        """uint8 [height, width, channels]."""
        bands, count = self.bands, self.bands.shape[-1]
        check_bands(name, count, self.has_alpha, channels)
        if count == channels:
            return to_8_bits(bands, name, value_range)
        colours = to_8_bits(bands[..., : count - self.has_alpha], name, value_range)
        if self.is_transparent:
            alpha = bands[..., -1:]
            colours = np.dstack([colours, to_8_bits(alpha, name, (0, self._opaque))])
        picture = Image.fromarray(colours[..., 0] if colours.shape[-1] == 1 else colours)
        return over_white(picture, channels)


def check_bands(name: str, bands: int, has_alpha: bool, channels: int) -> None:
    """Refuses an image that cannot give these channels. Grey and RGB give each other."""
    if bands != channels and not {bands - has_alpha, channels} <= {1, 3}:
        raise UserError(
            f"{name} has {bands} channels, but the network takes {channels}. "
            "Give images that all have the same bands."
        )


def over_white(image: Image.Image, channels: int) -> np.ndarray:
    """An 8-bit picture as opaque grey or RGB pixels."""
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    mode = "RGB" if channels == 3 else "L"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))

"""A PIL image or an array gives the pixels of its file."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from nlnet.data.decoding.images import read_image
from nlnet.data.decoding.pixels import PixelReader
from nlnet.errors import UserError
from nlnet.serving.images import as_list, to_pixels
from tests.serving.runs import photo, save

RGB, GREY = photo(6, 9), photo(6, 9)[..., 0]
ALPHA = np.tile(np.uint8([0, 0, 90, 200, 255, 255, 255, 255, 255]), (6, 1))
ARRAYS = {
    "rgb.png": RGB,
    "grey.png": GREY,
    "rgba.png": np.dstack([RGB, ALPHA]),
    "grey and alpha.png": np.dstack([GREY, ALPHA]),
    "16 bits.png": GREY.astype(np.uint16) * 250,
    "1 bit.png": GREY > 128,
    "float.tif": GREY / np.float32(255),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_and_a_pil_image_give_their_files_pixels(name, channels, tmp_path):
    path = save(tmp_path / name, ARRAYS[name])
    for image in ARRAYS[name], Image.open(path), path:
        pixels = to_pixels(image, PixelReader(channels), "it")
        np.testing.assert_array_equal(pixels, read_image(path, channels), strict=True)


def test_a_turned_transparent_palette_image_is_read_as_its_file_and_left_alone(tmp_path):
    path, exif, stored = tmp_path / "a.png", Image.Exif(), Image.fromarray(RGB).quantize(8)
    exif[274] = 6
    stored.save(path, transparency=2, exif=exif)
    image = Image.open(path)
    for _ in range(2):
        np.testing.assert_array_equal(to_pixels(image, PixelReader(), "it"), read_image(path))
        image.load()
    assert (image.mode, image.size, image.getexif()[274]) == ("P", (9, 6), 6)


def test_a_2_bit_png_keeps_its_transparent_grey():
    file = io.BytesIO(b"\x89PNG\r\n\x1a\n")
    file.seek(0, io.SEEK_END)
    header, row = struct.pack(">IIBBBBB", 4, 1, 2, 0, 0, 0, 0), zlib.compress(b"\0\x1b")
    for kind, data in (b"IHDR", header), (b"tRNS", b"\0\1"), (b"IDAT", row), (b"IEND", b""):
        PngImagePlugin.putchunk(file, kind, data)
    assert to_pixels(Image.open(file), PixelReader(1), "it").ravel().tolist() == [0, 255, 170, 255]


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_8_bit_pixels_may_come_in_a_wider_type(dtype):
    np.testing.assert_array_equal(to_pixels(RGB.astype(dtype), PixelReader(), "it"), RGB)


def test_a_model_of_four_bands_takes_the_fourth_as_it_is():
    np.testing.assert_array_equal(
        to_pixels(ARRAYS["rgba.png"], PixelReader(4), "it"), ARRAYS["rgba.png"]
    )
    with pytest.raises(UserError, match=r"\[height, width, 4\]"):
        to_pixels(RGB, PixelReader(4), "it")


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (RGB.transpose(2, 0, 1), "Put the channels last"),
        (photo(6, 9, channels=4), "transparency or a band"),
        (RGB[None], r"shape \(1, 6, 9, 3\)"),
        (RGB[:0], "no pixels"),
        (RGB / 127.5 - 1, "scale is unclear"),
        (RGB / 7, "scale is unclear"),
        (RGB * np.nan, "scale is unclear"),
        (RGB.astype(np.int32) * 16, "scale is unclear"),
        (RGB.astype(str), "pixels are numbers"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), "limit"),
        (None, "is a NoneType"),
        (".", "is a folder"),
    ],
)
def test_what_is_no_image_or_has_two_readings_is_refused(image, message):
    with pytest.raises(UserError, match=message):
        to_pixels(image, PixelReader(), "it")


def test_one_image_is_a_list_of_one_and_a_batch_is_a_list():
    for one in "a.png", RGB, GREY, Image.fromarray(RGB):
        assert len(as_list(one)) == 1
    for two in np.stack([RGB, RGB]), np.array(["a.png", "b.png"]), iter([RGB, "a.png"]):
        assert len(as_list(two)) == 2
    assert as_list([]) == as_list(np.array([])) == []

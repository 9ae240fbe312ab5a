import os
import socket
import struct

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from nlnet.data.decoding.images import (
    from_pillow,
    read_header,
    read_image,
)
from nlnet.data.decoding.inspection import inspect
from nlnet.data.decoding.mask_files import read_mask
from nlnet.data.decoding.pixels import count_channels
from nlnet.data.decoding.volumes import open_volume
from nlnet.errors import UserError
from tests import buckets
from tests.data.helpers import encoded, noise, photo, png, turned, write

PHOTO = photo()
GREY = PHOTO[..., 0]


def deep_png(values, **chunks):
    height, width = values.shape[:2]
    rows = [row.astype(">u2").tobytes() for row in values]
    return png(rows, width, height, 16, 2 if values.ndim == 3 else 0, **chunks)


SAME_AS_PHOTO = {
    "png": encoded(PHOTO, "PNG"),
    "bmp": encoded(PHOTO, "BMP"),
    "webp": encoded(PHOTO, "WEBP", lossless=True),
    "tiff": encoded(PHOTO, "TIFF", compression="tiff_lzw"),
    "opaque alpha": encoded(Image.fromarray(PHOTO).convert("RGBA"), "PNG"),
    "16-bit": deep_png(PHOTO * np.uint16(257)),
    "cmyk tiff": encoded(Image.fromarray(PHOTO).convert("CMYK"), "TIFF"),
    "turned png": turned(PHOTO, "PNG"),
}
CLOSE_TO_PHOTO = {
    "turned jpeg": turned(PHOTO),
    "cmyk jpeg": encoded(Image.fromarray(PHOTO).convert("CMYK"), "JPEG", quality=98),
}


@pytest.mark.parametrize("kind", SAME_AS_PHOTO | CLOSE_TO_PHOTO)
def test_the_format_comes_from_the_content(kind, tmp_path):
    path = write(tmp_path / "a.JPEG", (SAME_AS_PHOTO | CLOSE_TO_PHOTO)[kind])
    tolerance = 0 if kind in SAME_AS_PHOTO else 5
    np.testing.assert_allclose(read_image(path).astype(int), PHOTO, atol=tolerance)
    assert read_header(path)[1:4] == (24, 32, 3)
    assert inspect(str(path))[:3] == (False, 24, 32)


@pytest.mark.parametrize("content", [encoded(GREY, "PNG"), deep_png(GREY * np.uint16(257))])
def test_grey_fills_as_many_channels_as_are_asked_for(content, tmp_path):
    path = write(tmp_path / "a.png", content)
    np.testing.assert_array_equal(read_image(path, 3), np.dstack([GREY] * 3))
    np.testing.assert_array_equal(read_image(path, 1), GREY[..., None])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encoded(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 102]]]), "PNG"), [255, 153]),
        (deep_png(np.array([[300, 2570]]), tRNS=struct.pack(">H", 300)), [255, 10]),
        (deep_png(np.array([[[300] * 3, [2570] * 3]]), tRNS=b"\x01\x2c" * 3), [255, 10]),
        (png([b"\x12"], 2, 1, 4, 0, tRNS=b"\0\1"), [255, 34]),
    ],
    ids=["alpha", "16-bit grey", "16-bit colour", "4-bit grey"],
)
def test_what_is_transparent_lies_over_white(content, expected, tmp_path):
    assert read_image(write(tmp_path / "a.png", content))[0, :, 0].tolist() == expected


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("bands", "scale"), [(3, np.uint16(257)), (4, 1), (6, np.uint16(257))])
def test_tiffs_keep_all_their_bands(bands, scale, planar, tmp_path):
    values, path = noise(9, 11, channels=bands), tmp_path / "a.tif"
    stored = np.moveaxis(values, -1, 0) if planar else values
    layout = "separate" if planar else "contig"
    tifffile.imwrite(path, stored * scale, photometric="minisblack", planarconfig=layout)
    assert count_channels([path]) == bands
    np.testing.assert_array_equal(read_image(path, bands), values)
    with pytest.raises(UserError, match=f"a.tif has {bands} channels, but the network takes 5"):
        read_image(path, 5)


def test_opaque_alpha_is_no_band_and_a_mixed_set_is_refused(tmp_path):
    opaque = write(tmp_path / "a.tif", encoded(Image.fromarray(PHOTO).convert("RGBA"), "TIFF"))
    infrared = write(tmp_path / "b.tif", encoded(noise(4, 4, channels=4), "TIFF"))
    rgb = write(tmp_path / "c.png", PHOTO)
    sets = [[opaque], [opaque, rgb], [infrared], [opaque, infrared], [infrared, opaque]]
    assert [count_channels(paths) for paths in sets] == [3, 3, 4, 4, 4]
    with pytest.raises(UserError, match=r"1 with 3, such as .*c.png; 1 with 4, such as .*b.tif"):
        count_channels([infrared, rgb])


def test_floats_run_from_zero_to_one(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(GREY / 255))
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", 1)[..., 0], GREY)
    tifffile.imwrite(tmp_path / "b.tif", np.float32(GREY))
    with pytest.raises(UserError, match=r"b.tif holds float32 values"):
        read_image(tmp_path / "b.tif")


def test_masks_give_what_they_store(tmp_path):
    ids = np.uint8([[0, 1, 2, 3]])
    palette = Image.fromarray(ids)
    palette.putpalette(bytes(range(200, 212)))
    cases = [
        (encoded(palette, "PNG"), ids),
        (encoded(ids > 1, "PNG"), ids > 1),
        (png([b"\x1b"], 4, 1, 2, 0), ids),
        (png([b"\x01\x23"], 4, 1, 4, 0), ids),
        (deep_png(ids * np.uint16(100)), ids * np.uint16(100)),
        (deep_png(np.dstack([ids] * 3)), np.dstack([ids] * 3)),
    ]
    for content, expected in cases:
        np.testing.assert_array_equal(read_mask(write(tmp_path / "a", content)).values, expected)
    for stored in (ids, ids > 1):
        tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite")
        np.testing.assert_array_equal(read_mask(tmp_path / "a.tif").values, stored)
    assert read_mask(write(tmp_path / "a.png", encoded(ids, "JPEG"))).is_lossy


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_the_cheap_check_names_a_file_that_is_cut_off(format, share, tmp_path):
    content = encoded(noise(40, 40), format)
    path = str(write(tmp_path / "cut [1].jpg", content[: int(len(content) * share)]))
    for read in (inspect, read_image):
        with pytest.raises(UserError, match=r"cut \[1\].jpg"):
            read(path)


def test_ordinary_jpegs_are_told_from_the_header(tmp_path):
    upright = Image.Exif()
    upright[0x0112] = 1
    for content in [
        encoded(PHOTO, "JPEG", progressive=True),
        encoded(GREY, "JPEG", exif=upright),
        encoded(PHOTO, "JPEG") + b"a phone's own data",
    ]:
        assert inspect(str(write(tmp_path / "a.png", content)))[:3] == (True, 24, 32)


def test_only_regular_files_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    os.mkfifo("pipe.jpg")
    os.symlink(os.devnull, "device.jpg")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket.jpg")
    for name in ("pipe.jpg", "device.jpg", "socket.jpg"):
        for read in (inspect, read_image, read_header, read_mask, open_volume):
            with pytest.raises(UserError, match=f"^{name} is not a regular file"):
                read(name)


def test_an_image_in_memory_gives_the_pixels_of_its_file_and_is_left_alone(tmp_path):
    with Image.open(write(tmp_path / "a.png", turned(PHOTO, "PNG"))) as image:
        for _ in range(2):
            np.testing.assert_array_equal(from_pillow(image, 3, "a"), PHOTO)
        assert image.size == (24, 32)


@pytest.mark.parametrize(("name", "kind"), [("a.nii", "Nifti1Image"), ("a.nii.gz", "Nifti2Image")])
def test_a_volume_in_a_bucket_is_read_like_a_local_one(name, kind, tmp_path, monkeypatch):
    nibabel.save(getattr(nibabel, kind)(noise(4, 5, channels=6), np.eye(4)), tmp_path / name)
    buckets.mount(monkeypatch, "fsspec")
    slices = open_volume(f"{buckets.PREFIX}{tmp_path / name}").read()
    np.testing.assert_array_equal(slices, open_volume(tmp_path / name).read())


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    jpeg = encoded(PHOTO, "JPEG").replace(struct.pack(">2H", 24, 32), b"\xee" * 4)
    for content in (png([], 20_000, 20_000, 8, 2), jpeg):
        for read in (inspect, read_image, read_mask):
            with pytest.raises(UserError, match="limit is 268,435,456"):
                read(str(write(tmp_path / "a", content)))
    assert read_header(write(tmp_path / "a", png([], 9000, 9500, 8, 2)))[1:3] == (9500, 9000)

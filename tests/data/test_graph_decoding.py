"""The decoder inside TensorFlow gives the picture that `read_image` gives, or an error."""

import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

from nlnet.data.decoding.images import read_image
from nlnet.data.decoding.mask_files import read_mask
from nlnet.data.decoding.tensorflow import decode, decode_mask, is_ordinary_jpeg
from tests.data.helpers import encoded, noise, photo, png, write, zeroed_scan_header

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")

PICTURE = Image.fromarray(photo(9, 13))
JPEG = encoded(PICTURE, "JPEG")
UPRIGHT = {  # from the EXIF standard's table
    1: lambda stored: stored,
    2: np.fliplr,
    3: lambda stored: np.rot90(stored, 2),
    4: np.flipud,
    5: lambda stored: stored.swapaxes(0, 1),
    6: lambda stored: np.rot90(stored, -1),
    7: lambda stored: np.rot90(stored, 2).swapaxes(0, 1),
    8: np.rot90,
}
PNG_KINDS = [(0, d) for d in (1, 2, 4, 8, 16)] + [(3, d) for d in (1, 2, 4, 8)]
PNG_KINDS += [(colour_type, depth) for colour_type in (2, 4, 6) for depth in (8, 16)]


@pytest.fixture(scope="module")
def both():
    """Traced once. Gives the RGB and the grey picture."""
    signature = [tf.TensorSpec([], tf.string)]
    return tf.function(lambda c: (decode(c, 3), decode(c, 1)), signature, autograph=False)


@pytest.fixture
def same(both):
    """Checks both decoders against each other, and returns the RGB picture."""

    def check(content, atol=0):
        expected = [read_image("file", channels, io.BytesIO(content)) for channels in (3, 1)]
        for found, picture in zip(both(content), expected, strict=True):
            assert found.shape == picture.shape
            np.testing.assert_allclose(found.numpy().astype(int), picture, atol=atol)
        return expected[0]

    return check


def exif(orientation, order="<"):
    tags = Image.Exif()
    tags.endian = order
    tags.update({0x010F: "A camera maker", 0x0112: orientation, 0x011A: 72.0})
    return tags.tobytes()


def segment(marker, payload):
    return struct.pack(">2BH", 0xFF, marker, len(payload) + 2) + payload


def before_scan(*segments):
    at = JPEG.index(b"\xff\xda")
    return JPEG[:at] + b"".join(segments) + JPEG[at:]


def random_png(colour_type, depth, transparent=False):
    row_bytes = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type] * depth
    rows = [row.tobytes() for row in noise(5, row_bytes, depth, 1)]
    chunks = {"PLTE": noise(1, 2**depth).tobytes()} if colour_type == 3 else {}
    if transparent and colour_type == 3:
        chunks["tRNS"] = bytes([0, 100])
    elif transparent and colour_type in (0, 2):
        first = np.frombuffer(rows[0], ">u2" if depth == 16 else "u1")[: colour_type + 1]
        chunks["tRNS"] = (first >> max(8 - depth, 0)).astype(">u2").tobytes()
    return png(rows, 8, 5, depth, colour_type, **chunks)


@pytest.mark.parametrize(("colour_type", "depth"), PNG_KINDS)
def test_every_kind_of_png(colour_type, depth, same):
    assert same(random_png(colour_type, depth)).min() < 200
    picture = same(random_png(colour_type, depth, transparent=True))
    assert colour_type > 2 or picture[0, 0].tolist() == [255] * 3


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_every_orientation_in_both_byte_orders(format, same):
    stored = same(encoded(PICTURE, format))
    for orientation, upright in UPRIGHT.items():
        for order in "<>":
            content = encoded(PICTURE, format, exif=exif(orientation, order))
            np.testing.assert_array_equal(same(content), upright(stored))
            assert is_ordinary_jpeg(content) == (format == "JPEG" and orientation == 1)


def test_a_jpegs_orientation_is_found_wherever_pillow_finds_it(same):
    xmp = segment(0xE1, b'http://ns.adobe.com/xap/1.0/\0<\xff tiff:Orientation="8"/>')
    thumbnail = segment(0xED, encoded(PICTURE, "JPEG", exif=exif(3)))
    cases = [
        (before_scan(thumbnail, b"\xff\xff", segment(0xE1, exif(6))), 6),
        (before_scan(thumbnail), 1),
        (JPEG + encoded(PICTURE, "JPEG", exif=exif(6)), 1),
        (before_scan(xmp), 8),
        (before_scan(xmp, segment(0xE1, exif(1))), 1),
        (before_scan(segment(0xE1, exif(9))), 1),
    ]
    for content, orientation in cases:
        np.testing.assert_array_equal(same(content), UPRIGHT[orientation](same(JPEG)))


def test_a_pngs_orientation_in_text_or_after_its_pixels(same):
    texts = {
        "Raw profile type exif": f"\nexif\n{len(exif(6)):8}\n{exif(6).hex()}\n",
        "XML:com.adobe.xmp": "<tiff:Orientation>6</tiff:Orientation>",
    }
    files = [png([b"\1\2\3"], 3, 1, 8, 0, IDAT=None, eXIf=exif(6)[6:])]
    for keyword, text in texts.items():
        for add in (PngImagePlugin.PngInfo.add_text, PngImagePlugin.PngInfo.add_itxt):
            for is_compressed in (False, True):
                add(chunks := PngImagePlugin.PngInfo(), keyword, text, zip=is_compressed)
                files.append(encoded(np.uint8([[1, 2, 3]]), "PNG", pnginfo=chunks))
    for content in files:
        assert same(content)[..., 0].tolist() == [[1], [2], [3]]


def test_damaged_exif_stops_neither_decoder(same):
    sound = exif(6)
    damaged = [sound[:length] for length in range(6, len(sound), 3)]
    damaged += [sound[:at] + b"\xff" + sound[at + 1 :] for at in range(6, len(sound))]
    shapes = {same(before_scan(segment(0xE1, each))).shape for each in damaged}
    assert shapes == {(9, 13, 3), (13, 9, 3)}


def test_a_phones_scan_header_prints_no_warning(same, capfd):
    same(zeroed_scan_header(encoded(photo(), "JPEG")))
    assert "SOS" not in capfd.readouterr().err


def test_grey_and_cmyk_jpegs_bitmaps_and_opaque_gifs(same):
    cmyk = encoded(PICTURE.convert("CMYK"), "JPEG")
    for content in (cmyk, cmyk.replace(b"Adobe", b"other")):
        same(content, atol=1)
    same(encoded(PICTURE.convert("L"), "JPEG", progressive=True))
    for mode in ("L", "P", "RGB"):
        same(encoded(PICTURE.convert(mode), "BMP"))
    same(encoded(PICTURE, "GIF", save_all=True, append_images=[PICTURE.rotate(9)], loop=0))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encoded(PICTURE.convert("P"), "GIF", transparency=0, optimize=False), "GIF with transp"),
        (encoded(PICTURE.convert("1"), "BMP"), "only uncompressed BMPs"),
        (encoded(PICTURE, "WEBP"), "only JPEG, PNG, BMP and GIF"),
        (encoded(PICTURE, "TIFF"), "only JPEG, PNG, BMP and GIF"),
        (b"", "only JPEG, PNG, BMP and GIF"),
        (png([], 16_385, 16_384, 1, 0), "more than 268,435,456 pixels"),
        (JPEG.replace(struct.pack(">2H", 9, 13), b"\xee" * 4), "more than 178,956,970 pixels"),
        (b"GIF89a" + b"\xee" * 4 + b"\0\0\0,\0\0\0\0" + b"\xee" * 4, "more than 268,435,456"),
    ],
    ids=["gif", "bmp", "webp", "tiff", "empty", "huge png", "huge jpeg", "huge gif"],
)
def test_what_would_be_misread_or_is_too_large_is_refused(content, message, both):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        both(content)


def test_masks_give_what_they_store(tmp_path):
    ids = noise(4, 6, channels=1)[..., 0]
    files = [random_png(kind, depth, True) for kind, depth in PNG_KINDS if kind in (0, 3)]
    files += [encoded(Image.fromarray(ids).convert(mode), "PNG") for mode in ("LA", "RGB", "RGBA")]
    for content in [*files, encoded(ids, "PNG", exif=exif(6))]:
        stored = np.atleast_3d(read_mask(write(tmp_path / "mask", content)).values)[..., 0]
        np.testing.assert_array_equal(decode_mask(content), stored)
    for content, message in [
        (encoded(ids, "JPEG"), "must be PNGs"),
        (encoded(PICTURE, "PNG"), "colour-coded"),
        (encoded(np.dstack([0 * ids, ids]), "PNG"), "drawn in its transparency"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            decode_mask(content)

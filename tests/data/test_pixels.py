"""Value ranges, bands and pages, as `read_catalog` gives them."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from nlnet.data import Shard, open_source, ranges, read_catalog
from nlnet.data.decoding.images import is_image, read_header, read_image, read_values
from nlnet.data.decoding.inspection import complaints, inspect
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.preprocess import Preprocess, to_8_bits
from nlnet.data.samples import sample
from nlnet.errors import UserError
from tests.data.helpers import configure, encoded, noise, photo, png, write, zeroed_scan_header

PHOTO = photo()
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


def uniform(low, high, dtype=np.float32, channels=1, seed=0):
    return np.random.default_rng(seed).uniform(low, high, (40, 40, channels)).astype(dtype)


def with_corner(values, fill, side=20):
    values[:side, :side] = fill
    return values


def catalog(folder, train, val=(), options=BANDS, **fields):
    for split, images in {"train": train, "val": val}.items():
        for n, values in enumerate(images):
            path = write(folder / split / str(n % 2) / f"{n}.tif")
            tifffile.imwrite(path, values.squeeze(), **options if values.shape[-1] > 1 else {})
    return read_catalog(configure(path=folder, val_fraction=0.0, **fields))


def test_the_range_comes_from_the_training_split_alone(tmp_path):
    train = [uniform(700, 1701, np.uint16, 13, seed) for seed in range(2)]
    found = catalog(tmp_path, train, val=[uniform(0, 9000, np.uint16, 13)])
    assert (found.channels, found.settings["data.value_range"]) == (13, (700, 1700))
    np.testing.assert_allclose(found.splits["train"].image(0), (train[0] - 700) * 0.255, atol=0.51)
    assert found.splits["val"].image(0).max() == 255


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        (uniform(-30, -5), -30, -5),
        (uniform(0, 0.02), 0, 0.02),
        (uniform(-1000, 400, np.int16), -1000, 400),
        (with_corner(uniform(0, 4095, np.uint16), 60_000, side=2), 0, 4095),
        (with_corner(uniform(0, 4095, np.uint16), 65535), 0, 4095),
        (with_corner(uniform(7000, 9000, np.uint16), 0), 7000, 9000),
        (with_corner(with_corner(uniform(3, 9), -9999), -32768, 9), 3, 9),
        (with_corner(with_corner(with_corner(uniform(3, 9), -9999), -999, 15), -32768, 9), 3, 9),
        *((with_corner(uniform(3, 9), fill), 3, 9) for fill in (np.nan, np.inf, -3.4e38)),
    ],
)
def test_data_keeps_its_contrast_whatever_lies_beside_it(values, low, high):
    limits = ranges.choose({"a": sample(values)})
    black, white = to_8_bits(np.array([[low], [high]], values.dtype), "a", limits).ravel()
    assert black < 55 and white - black > 200


def test_one_bright_file_leaves_the_others_their_contrast_and_a_dark_class_stays_dark():
    def greys(*highs):
        images = [uniform(0, high, np.uint16) for high in highs]
        limits = ranges.choose({str(n): sample(each) for n, each in enumerate(images)})
        return [to_8_bits(each, "a", limits).max() for each in images]

    assert min(greys(*[4095] * 7, 65535)) > 200
    assert greys(*[200, 4000] * 4) == [13, 255] * 4


def test_classes_that_differ_in_one_bright_value_stay_distinct():
    images = [with_corner(uniform(90, 110, np.uint16), value) for value in (20_000, 50_000)]
    limits = ranges.measure([sample(each) for each in images])
    dim, bright = (int(to_8_bits(each, "a", limits).max()) for each in images)
    assert bright - dim > 40


def test_validation_floats_may_be_brighter_or_have_gaps_but_not_another_scale(tmp_path):
    val = [with_corner(uniform(0, 2.5), -1), uniform(0, 255)]
    found = catalog(tmp_path, [uniform(0, 1)] * 2, val).splits["val"]
    np.testing.assert_array_equal(found.image(0)[..., :1], np.rint(val[0].clip(0, 1) * 255))
    with pytest.raises(UserError, match=r"1.tif holds float32 values from"):
        found.image(1)


def test_a_declared_no_data_value_is_not_measured(tmp_path):
    values = with_corner(uniform(100, 200, np.uint16, 2), 290)
    found = catalog(tmp_path, [values] * 2, options=BANDS | {"extratags": [(42113, "s", 0, "290")]})
    assert found.settings["data.value_range"] == (100, 199)


def test_only_bands_that_need_it_get_their_own_range():
    bands = np.dstack([uniform(0, 21, np.uint16), uniform(500, 4001, np.uint16)])
    np.testing.assert_allclose(ranges.measure([sample(bands)]), (0, 20, 500, 4000), atol=3)
    colours = np.dstack([uniform(0, 3000), uniform(0, 4000)])
    np.testing.assert_allclose(ranges.measure([sample(colours)]), (0, 4000), atol=3)


def test_rare_objects_on_a_flat_background_keep_their_contrast():
    values = np.zeros((40, 40, 1), np.uint16)
    values[0, :4, 0] = 1000, 2000, 3000, 4000
    assert ranges.measure([sample(values)]) == (0, 4000)


def test_data_that_fills_its_type_is_scaled_by_the_type(tmp_path):
    wide, floats = uniform(0, 65535, np.uint16), uniform(0.1, 0.9)
    found = catalog(tmp_path / "clean", [wide, floats])
    assert found.settings["data.value_range"] == "dtype"
    np.testing.assert_array_equal(found.splits["train"].image(0)[..., :1], wide >> 8)
    np.testing.assert_array_equal(to_8_bits(wide, "it", (0, 65535)), wide >> 8)
    expected = np.rint(floats * 255)
    found = catalog(tmp_path / "gaps", [with_corner(floats, np.nan, 4)] * 2)
    np.testing.assert_array_equal(
        found.splits["train"].image(0)[..., :1], with_corner(expected, 0, 4)
    )


@pytest.mark.parametrize("factor", [np.float32(1 / 255), np.uint16(257)])
def test_dim_8_bit_pixels_in_a_wider_type_stay_as_they_were(factor, tmp_path):
    dim = uniform(10, 60, np.uint8)
    found = catalog(tmp_path, [dim * factor] * 2)
    np.testing.assert_array_equal(found.splits["train"].image(0)[..., :1], dim)


def test_8_bit_files_are_never_rescaled(tmp_path):
    dim = uniform(10, 20, np.uint8)
    for value_range in (None, (10, 20), "per_file"):
        found = catalog(tmp_path, [dim, uniform(0, 900, np.uint16)], value_range=value_range)
        np.testing.assert_array_equal(found.splits["train"].image(0)[..., :1], dim)
        assert found.splits["train"].image(1).max() == 255


def test_integers_beside_fractions_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"0.tif holds integers.*value_range=per_file"):
        catalog(tmp_path, [uniform(0, 4095, np.uint16), uniform(0, 1)])


def test_a_validation_file_with_other_bands_is_named(tmp_path):
    with pytest.raises(UserError, match=r"val/0/0.tif has 3 channels, but the network takes 5"):
        catalog(tmp_path, [noise(8, 8, channels=5)] * 2, val=[noise(8, 8)])


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_16_bit_pngs_keep_their_low_bytes(channels, tmp_path):
    values = uniform(0, 65535, np.uint16, channels)
    path = write(tmp_path / "a.png", imagecodecs.png_encode(values))
    np.testing.assert_array_equal(read_values(path).bands, values)
    header = struct.pack(">2I5B", 1, 1, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 1)  # interlaced
    write(path, png([values[0, 0].astype(">u2").tobytes()], 1, 1, 16, 0, IHDR=header))
    np.testing.assert_array_equal(read_values(path).bands, values[:1, :1])


@pytest.mark.parametrize("channels", [3, 5])
@pytest.mark.parametrize("kind", ["imagej", "ome", "unnamed"])
def test_channels_in_pages_are_channels(kind, channels, tmp_path):
    values, path = noise(20, 24, channels=channels), tmp_path / "a.tif"
    if kind == "unnamed":
        tifffile.imwrite(path, values, photometric="minisblack")
    else:
        planes, metadata = np.moveaxis(values, -1, 0), {"axes": "CYX"}
        tifffile.imwrite(path, planes, metadata=metadata, photometric="minisblack", **{kind: True})
    assert inspect(str(path))[1:4] == (20, 24, channels)
    np.testing.assert_array_equal(read_image(path, channels), values)


@pytest.mark.parametrize("order", [1, -1])
def test_an_overview_is_no_page(order, tmp_path):
    first, second = [Image.fromarray(PHOTO), Image.fromarray(PHOTO).reduce(2)][::order]
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), PHOTO)


@pytest.mark.parametrize("second", [PHOTO[::-1], PHOTO[1:]], ids=["same size", "other size"])
def test_several_pages_are_never_just_the_first(second, tmp_path):
    path = tmp_path / "a.tif"
    Image.fromarray(PHOTO).save(path, save_all=True, append_images=[Image.fromarray(second)])
    assert read_header(path).slices == 2
    for read in (inspect, read_image):
        with pytest.raises(UserError, match=r"a.tif is a stack of 2 pages"):
            read(path)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_wide_tiffs_are_turned_as_pillow_turns_others(orientation, tmp_path):
    for name, values in {"a": PHOTO, "b": PHOTO * np.uint16(257)}.items():
        tifffile.imwrite(tmp_path / name, values, extratags=[(274, "H", 1, orientation)])
    np.testing.assert_array_equal(read_image(tmp_path / "b"), read_image(tmp_path / "a"))


def test_infrared_marked_as_alpha_does_not_fade_rgb_but_transparency_does(tmp_path):
    infrared = write(tmp_path / "a", encoded(np.dstack([PHOTO, photo(seed=1)[..., 0]]), "TIFF"))
    np.testing.assert_array_equal(read_image(infrared), PHOTO)
    alpha = with_corner(np.full((24, 32), 255, np.uint8), 0)
    cut_out = write(tmp_path / "b", encoded(np.dstack([PHOTO, alpha]), "TIFF"))
    np.testing.assert_array_equal(read_image(cut_out), with_corner(PHOTO.copy(), 255))


def test_legacy_tiffs_are_the_first_page_unturned_and_faded_by_any_alpha(tmp_path):
    paths = [write(tmp_path / str(n % 2) / f"{n}.tif") for n in (0, 2, 4, 1)]
    wide, infrared = PHOTO * np.uint16(257), np.full((24, 32), 51, np.uint8)
    tifffile.imwrite(paths[0], np.stack([PHOTO, PHOTO[::-1]]), imagej=True)
    tifffile.imwrite(paths[1], np.stack([wide, wide[::-1]]))
    tifffile.imwrite(paths[2], wide, extratags=[(274, "H", 1, 6)])
    write(paths[3], encoded(np.dstack([PHOTO, infrared]), "TIFF"))
    config = configure(path=tmp_path, val_fraction=0.0, value_range="dtype", legacy_tiff=True)
    found = open_source(config, None, ("0", "1"), 3).splits["train"]
    [batch] = found.evaluation_batches(4, Shard())
    expected = Preprocess.from_config(config).array(PHOTO)
    np.testing.assert_array_equal(batch.images[:3], [expected] * 3)
    np.testing.assert_allclose(batch.images[3], 0.2 * expected + 0.8 * 255, atol=1.5)


JPEG = encoded(noise(96, 96), "JPEG", quality=95)
PROGRESSIVE = encoded(noise(96, 96), "JPEG", quality=95, progressive=True)


@pytest.mark.parametrize(
    "content",
    [
        JPEG[:-2],
        JPEG[:-1],
        PROGRESSIVE[:-2],
        zeroed_scan_header(JPEG),
        zeroed_scan_header(JPEG)[:-2],
    ],
    ids=["no end", "half an end", "progressive", "scan header", "both"],
)
def test_a_jpeg_with_all_its_pixels_is_read_quietly(content, tmp_path, capfd):
    path = str(write(tmp_path / "a.jpg", content))
    np.testing.assert_array_equal(read_image(path), read_image(write(tmp_path / "b.jpg", JPEG)))
    assert not inspect(path).ordinary  # TensorFlow's decoder would fail or print a warning.
    assert (complaints(path), capfd.readouterr().err) == ([], "")


def test_spare_bytes_keep_a_jpeg_from_tensorflow_but_a_flat_end_does_not(tmp_path):
    padded = JPEG[:-2] + bytes(245) + JPEG[-2:]
    flat = encoded(np.zeros((256, 256, 3), np.uint8), "JPEG", optimize=True)
    assert [inspect(write(tmp_path / "a", each)).ordinary for each in (padded, flat)] == [0, 1]


@pytest.mark.parametrize("content", [JPEG, PROGRESSIVE], ids=["baseline", "progressive"])
def test_a_jpeg_that_lacks_pixels_is_refused_or_named(content, tmp_path):
    with pytest.raises(UserError, match="truncated"):
        inspect(str(write(tmp_path / "a.jpg", content[:-30])))
    zeroed = write(tmp_path / "a.jpg", JPEG[:3000] + bytes(4096) + JPEG[7096:])
    assert complaints(zeroed)[0].startswith("Corrupt JPEG data")


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("a.jpg", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        ("a", bytes(128) + b"DICM", "DICOM"),
        ("a.NEF", encoded(PHOTO, "TIFF"), "camera RAW"),
        ("a.cr3", b"\0\0\0\x18ftypcrx ", "camera RAW"),
    ],
    ids=["HEIC", "DICOM", "NEF", "CR3"],
)
def test_other_formats_are_named(name, content, format, tmp_path):
    path = str(write(tmp_path / name, content))
    assert is_image(path)
    with pytest.raises(UserError, match=f"{name} is a {format}.* it to"):
        inspect(path)


def star(peak, seed, ground=100):
    """One blurred spot on a noisy ground, with a hot pixel and a patch of no data."""
    y, x = np.ogrid[-40:88, -70:58]
    values = np.random.default_rng(seed).normal(ground, 8, (128, 128))
    values += peak * np.exp(-(y**2 + x**2) / 2)
    values[9, 9], values[90:94, 90:94] = 60_000, 65535
    return values.astype(np.uint16)[..., None]


@pytest.mark.parametrize(("ground", "peak"), [(100, 600), (100, 30_000), (3000, -2400)])
def test_small_objects_keep_their_brightness_but_hot_pixels_do_not(ground, peak, tmp_path):
    stars = [star(peak / (3, 1)[n % 2], n, ground) for n in range(6)]
    train = catalog(tmp_path, stars).splits["train"]
    dim, bright = (int(train.image(n)[40, 70, 0]) - np.median(train.image(n)) for n in (0, 5))
    assert abs(bright) > 160 and bright / dim == pytest.approx(3, rel=0.1)


def test_glints_do_not_cost_a_picture_its_contrast():
    scene = (np.linspace(0, 3000, 128)[:, None, None] + star(15_000, 0)).clip(max=65535)
    assert ranges.measure([sample(scene)] * 6)[1] < 4000


def test_held_out_images_beyond_the_range_are_clipped(tmp_path):
    usual = [uniform(0, 1000, np.uint16, seed=seed) for seed in range(2)]
    val = [uniform(*ends, np.uint16) for ends in [(0, 5), (20_000, 60_000)]]
    dim, bright = map(catalog(tmp_path, usual, val).splits["val"].image, range(2))
    assert dim.max() <= 1
    assert bright.min() == 255


@pytest.mark.parametrize("order", "<>")
def test_wide_white_is_zero_tiffs_are_inverted_except_in_format_1(order, tmp_path):
    values, path = uniform(0, 65535, np.uint16), tmp_path / "a.tif"
    tifffile.imwrite(path, values[..., 0], photometric="miniswhite", byteorder=order)
    np.testing.assert_array_equal(PixelReader(1).read(path), 255 - (values >> 8))
    np.testing.assert_array_equal(PixelReader(1, first_page=True).read(path), values >> 8)


@pytest.mark.parametrize("codec", ["jp2", "j2k"])
def test_16_bit_colour_jpeg_2000_keeps_its_low_bytes(codec, tmp_path):
    values = uniform(0, 4095, np.uint16, 3)
    path = write(tmp_path / "a.jp2", imagecodecs.jpeg2k_encode(values, 0, codecformat=codec))
    assert not read_header(path).is_8_bit
    np.testing.assert_array_equal(read_values(path).bands, values)
    np.testing.assert_array_equal(read_image(path, first_page=True), Image.open(path))

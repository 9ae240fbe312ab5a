"""Windows, resizing and the caches."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nlnet.data import open_source
from nlnet.data.loaders.cache import Cache
from nlnet.data.loaders.cropping import Cropper
from nlnet.data.loaders.tf_cache import GraphCache
from nlnet.data.resizing import resize_image, resize_mask
from nlnet.data.views import evaluation_view
from nlnet.data.windows import fixed_window, random_window, smallest_side
from tests.data.helpers import assert_same, configure, encoded, noise, photo, take, turned, write

SIDES = st.integers(1, 90)
RESIZED = configure(crop="resized")


@given(st.integers(1, 9000), st.integers(1, 9000), st.lists(st.integers(0, 2**24 - 1), min_size=4))
def test_a_random_window_lies_inside_the_image(height, width, bits):
    uniform = np.float32(bits[:4]) / 2**24
    window = random_window(height, width, uniform, RESIZED)
    assert 0 <= window.top < window.top + window.height <= height
    assert 0 <= window.left < window.left + window.width <= width
    assert min(window[2:]) >= smallest_side(height, width, RESIZED, tf)


def test_random_windows_span_the_recipes_areas_and_aspects():
    draws = np.random.default_rng(0).random((2000, 4), np.float32)
    _, _, heights, widths = np.array([random_window(375, 500, u, RESIZED) for u in draws]).T
    areas, aspects = heights * widths / (375 * 500), widths / heights
    np.testing.assert_allclose([areas.min(), areas.max()], [0.08, 1], rtol=0.05)
    np.testing.assert_allclose([aspects.min(), aspects.max()], [3 / 4, 4 / 3], rtol=0.02)


def test_evaluation_takes_the_centre_square():
    image = noise(16, 30)
    view = evaluation_view(image[None], configure(image_size=14, eval_crop=0.875))
    np.testing.assert_array_equal(view[0], image[1:15, 8:22])


@given(SIDES, SIDES, st.integers(1, 40), st.sampled_from([1, 3, 4]))
def test_pillow_and_tensorflow_resize_alike(height, width, size, channels):
    config, image = configure(image_size=size, eval_crop=0.9), noise(height, width, 0, channels)
    ours = resize_image(fixed_window(height, width, config).of(image), size)
    np.testing.assert_allclose(ours.astype(int), evaluation_view(image[None], config)[0], atol=1)


def test_masks_take_the_pixel_under_each_centre():
    mask = np.arange(6 * 15, dtype=np.int32).reshape(6, 15)
    expected = Image.fromarray(mask).resize((10, 10), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(resize_mask(mask, 10), expected)


def test_a_photo_decoded_at_a_reduced_scale_shows_the_same_crop():
    picture, config = photo(600, 800), configure(crop="resized", image_size=16, min_crop_area=0.3)
    content, uniform = tf.constant(encoded(picture, "JPEG")), np.float32([0.9, 0.3, 0.8, 0.1])
    cropper = Cropper(config)
    assert cropper._whole_jpeg(content).shape == (75, 100, 3)
    expected = resize_image(random_window(600, 800, uniform, config).of(picture), 16)
    found = cropper.view(content, True, None, uniform).numpy()
    assert np.abs(found.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("crop", ["resized", "none"])
def test_a_half_full_cache_changes_no_batch(crop, tmp_path):
    for n, side in enumerate([17, 33, 50, 70, 130, 290]):
        write(tmp_path / str(n % 2) / f"{n}.jpg", encoded(noise(side, side + 9, n), "JPEG"))
    write(tmp_path / "0" / "turned.jpg", turned(noise(80, 90)))
    fields = {"path": tmp_path, "crop": crop, "val_fraction": 0.0, "batch_size": 7}
    sizes = (0.0, 15e-6 if crop == "resized" else 2e-6)
    sources = [open_source(configure(cache_gb=size, **fields)) for size in sizes]
    assert_same(*(take(source.splits["train"], 8) for source in sources))


def test_the_caches_make_an_entry_once_and_stop_at_their_size():
    made = []

    def make(key):
        made.append(key)
        return np.zeros((100, 100, 1), np.uint8)

    cache = Cache(25e-6)
    for key in "abcabc":
        cache.get(key, lambda key=key: (make(key),))
    assert made == list("abcc")

    made.clear()
    in_graph = GraphCache(20e-6)
    for key in "abcabc":
        in_graph.use(key, lambda key=key: make(key), tf.identity, lambda key=key: make(key))
    assert made == list("abcc")

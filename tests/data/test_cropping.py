"""Crop boxes, resizing and the caches."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nlnet.data import open_source
from nlnet.data.loaders.cache import Cache
from nlnet.data.loaders.tf_cache import GraphCache
from nlnet.data.preprocess import Preprocess
from tests.data.helpers import assert_same, configure, encoded, noise, take, turned, write

SIDES = st.integers(1, 90)
RANDOM = Preprocess((8, 8), 0.875, min_crop_area=0.08)


@given(st.integers(1, 9000), st.integers(1, 9000), st.lists(st.integers(0, 2**24 - 1), min_size=4))
def test_a_random_box_lies_inside_the_image_and_is_the_same_in_tensorflow(height, width, bits):
    uniform = np.float32(bits[:4]) / 2**24
    box = RANDOM.training_box(height, width, uniform)
    assert 0 <= box.top < box.top + box.height <= height
    assert 0 <= box.left < box.left + box.width <= width
    assert RANDOM.training_box(height, width, tf.constant(uniform), tf) == box


def test_random_boxes_span_the_recipes_areas_and_aspects():
    draws = np.random.default_rng(0).random((2000, 4), np.float32)
    _, _, heights, widths = np.array([RANDOM.training_box(375, 500, u) for u in draws]).T
    areas, aspects = heights * widths / (375 * 500), widths / heights
    np.testing.assert_allclose([areas.min(), areas.max()], [0.08, 1], rtol=0.05)
    np.testing.assert_allclose([aspects.min(), aspects.max()], [3 / 4, 4 / 3], rtol=0.02)


def test_evaluation_takes_the_centre_in_the_networks_shape():
    image = noise(16, 30)
    np.testing.assert_array_equal(Preprocess((14, 14), 0.875).array(image), image[1:15, 8:22])
    np.testing.assert_array_equal(Preprocess((10, 30), 1.0).array(image), image[3:13])


@given(SIDES, SIDES, st.tuples(SIDES, SIDES), st.sampled_from([1, 2, 3, 4]))
def test_numpy_resizes_to_tensorflows_bits_and_pillow_to_a_level(height, width, size, channels):
    preprocess, image = Preprocess(size), noise(height, width, 0, channels)
    expected = np.floor(tf.image.resize(image, size, antialias=True) + 0.5)
    np.testing.assert_array_equal(preprocess.array(image), expected)
    np.testing.assert_array_equal(preprocess.tensors(image[None])[0], expected)
    np.testing.assert_allclose(preprocess.training_array(image), expected, atol=1)


@pytest.mark.parametrize("shape", [(9, 130), (128, 160), (129, 100), (256, 320), (257, 170)])
def test_each_fast_route_of_training_gives_evaluations_pixels(shape):
    preprocess, crop = Preprocess((128, 160), min_crop_area=0.08), noise(*shape)
    found = preprocess.resize_training_tensor(crop).numpy().astype(int)
    np.testing.assert_allclose(found, preprocess.array(crop), atol=1)
    assert np.mean(found != preprocess.array(crop)) < 0.01


def test_masks_take_the_pixel_under_each_centre():
    mask = np.arange(6 * 15, dtype=np.int32).reshape(6, 15)
    expected = Image.fromarray(mask).resize((10, 4), Image.Resampling.NEAREST)
    for xp in (np, tf):
        np.testing.assert_array_equal(Preprocess((4, 10)).mask(mask, xp), expected)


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
        in_graph.get(key, lambda key=key: make(key), tf.identity, lambda key=key: make(key))
    assert made == list("abcc")

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nlnet.config import from_values
from nlnet.data.source import IGNORED, NOISE
from nlnet.tasks import augmentation, create_task, streams


def noise(count, seed=0):
    return np.random.default_rng(seed).random((count, NOISE), np.float32)


def test_a_padded_crop_is_a_slice_of_the_padded_image():
    images = np.random.default_rng(0).integers(1, 256, (200, 6, 8, 3), np.uint8)
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)))
    crops = np.asarray(augmentation.padded_crop(images, noise(200), 2))
    corners = [
        [(y, x) for y, x in np.ndindex(5, 5) if (whole[y : y + 6, x : x + 8] == crop).all()]
        for whole, crop in zip(padded, crops, strict=True)
    ]
    assert all(len(found) == 1 for found in corners)
    assert len({found[0] for found in corners}) == 25


@given(st.integers(0, 1000))
def test_image_and_mask_move_together(seed):
    blocks = np.random.default_rng(seed).integers(0, 2, (8, 4, 6), np.int32)
    masks = blocks.repeat(8, axis=1).repeat(8, axis=2)
    batch = {"image": (50 + 200 * masks[..., None]).astype(np.uint8), "label": masks}
    task = create_task(from_values("segmentation", {"data.scale": 2.0, "data.flip": True}), 2)
    images, moved = map(np.asarray, task.augment(batch | {"noise": noise(8, seed)}))
    shown = np.select([images[..., 0] == 0, images[..., 0] > 150], [IGNORED, 1], 0)
    assert (moved != masks).any()
    assert (shown == moved).mean() > 0.99  # all but the corners of blocks
    assert ((shown == IGNORED) == (moved == IGNORED)).all()


def test_half_of_the_images_are_mirrored():
    images = np.tile(np.arange(3, dtype=np.uint8)[:, None], (400, 2, 1, 1))
    rows = np.asarray(augmentation.flip(images, noise(400)))[:, 0, :, 0].tolist()
    assert rows.count([0, 1, 2]) + rows.count([2, 1, 0]) == 400
    assert 160 < rows.count([2, 1, 0]) < 240


def test_color_jitter_scales_a_grey_image_within_its_strength():
    grey = np.full((100, 2, 2, 3), 100, np.uint8)
    jittered = np.asarray(augmentation.color_jitter(grey, noise(100), 0.2))
    expected = 80 + 40 * noise(100)[:, 0, None, None, None]
    np.testing.assert_allclose(jittered, np.broadcast_to(expected, grey.shape), rtol=1e-5)


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.4, 0), (0, 1.0), (0.4, 1.0)])
def test_mixed_labels_are_the_images_shares(mixup, cutmix):
    classes = np.arange(2000) % 2
    images = np.broadcast_to(200 * classes[:, None, None, None], (2000, 8, 6, 1)).astype(np.uint8)
    labels = np.eye(2, dtype=np.float32)[classes]
    images, labels = map(np.asarray, augmentation.mix(images, labels, noise(2000), mixup, cutmix))
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3)) / 200, labels[:, 1], atol=1e-5)
    np.testing.assert_allclose(labels.sum(axis=1), 1, atol=1e-6)
    if not cutmix:  # the variance of Beta(a, a)
        assert labels[:, 1].var() == pytest.approx(1 / (8 * mixup + 4), rel=0.1)
    if not mixup:
        assert set(np.unique(images)) == {0, 200}


def test_zooming_out_antialiases_like_pillow():
    image = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 1), np.uint8)
    half_size_in_the_corner = np.array([[1, 0, 0]], np.float32)
    zoomed, _ = augmentation.zoom(image, np.zeros((1, 32, 32), int), half_size_in_the_corner, 2.0)
    expected = Image.fromarray(image[0, ..., 0]).resize((16, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(zoomed[0, :16, :16, 0], expected, atol=1.1)


def test_a_named_stream_is_uniform_independent_and_keeps_its_numbers():
    rows = noise(5000)
    first, second = (np.asarray(streams.uniform(rows, name, 3)) for name in ("rotate", "blur"))
    np.testing.assert_equal(np.asarray(streams.uniform(rows[:9], "rotate", 2)), first[:9, :2])
    columns = np.hstack([first, second, rows])
    evenly = np.broadcast_to(np.linspace(0, 1, 5000)[:, None], columns.shape)
    np.testing.assert_allclose(np.sort(columns, axis=0), evenly, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(columns.T), np.eye(6 + NOISE), atol=0.06)

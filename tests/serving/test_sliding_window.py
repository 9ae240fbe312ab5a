import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nlnet.tasks.answers.sliding_window import sliding_window


class StandIn:
    """A network whose logits are a function of the window, at the window's size."""

    def __init__(self, logits):
        self.logits, self.sizes = logits, set()

    def run(self, load, items):
        for tag, window in map(load, items):
            self.sizes.add(window.shape[:2])
            yield tag, [self.logits(window.astype(np.float32))]


def blended(network, image, tile):
    logits = np.full(image.shape, np.nan)
    for rows, band in sliding_window(network, image, tile, num_classes=3):
        logits[rows] = np.moveaxis(band, 0, -1)
    return logits


def noise(height, width):
    rng = np.random.default_rng(0)
    return rng.permuted(np.tile(np.uint8([10, 100, 200]), (height, width, 1)), axis=-1)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 17))
def test_every_pixel_lands_in_its_place_from_windows_of_one_size(height, width, tile):
    network, image = StandIn(lambda view: view), noise(height, width)
    np.testing.assert_allclose(blended(network, image, tile), image, rtol=1e-5)
    assert network.sizes == {(tile, tile)}


def test_windows_that_disagree_are_blended_by_a_gaussian():
    def logits(view):
        return np.roll(view, (3, 5), axis=(0, 1)) * np.sin(view.sum(axis=(0, 1)))

    image = noise(30, 40)
    rows, columns = np.indices((16, 16)) - 7.5
    weight = np.exp(-(rows**2 + columns**2) / (2 * 2**2))[..., None]
    sums, weights = np.zeros((2, *image.shape))
    for top, left in itertools.product([0, 7, 14], [0, 8, 16, 24]):
        window = np.s_[top : top + 16, left : left + 16]
        sums[window] += weight * logits(image[window].astype(np.float32))
        weights[window] += weight
    np.testing.assert_allclose(blended(StandIn(logits), image, 16), sums / weights, atol=1e-3)

import keras
from keras import layers

from nlnet import models
from tests.models import own


def test_shared_layers_count_once_as_parameters_and_at_each_call_as_work():
    stem, nested, shared, head = 3 * 4, 9 * 4 * 4, 9 * 4, 4 * 3
    model = own.functional()
    assert models.count_macs(model, 10) == 100 * (stem + 2 * nested + 2 * shared) + head
    biases, gain = 4 * 4 + 3, 4
    assert models.count_parameters(model) == stem + 2 * nested + shared + head + biases + gain


def test_a_subclassed_model_is_followed_through_its_call():
    model = own.subclassed()
    for _ in range(2):
        assert models.count_macs(model, 16) == 256 * 9 * 3 * 4 + (64 + 16) * 9 * 4 * 4 + 4 * 3


def test_separable_grouped_and_transposed_convolutions_at_a_fixed_size():
    model = keras.Sequential(
        [
            keras.Input((10, 10, 3)),
            layers.Normalization(),
            layers.SeparableConv2D(4, 3, depth_multiplier=2, use_bias=False),
            layers.Conv2D(4, 2, 2, groups=2, use_bias=False, trainable=False),
            layers.Conv2DTranspose(2, 2, 2, use_bias=False),
            layers.Flatten(),
            layers.Dense(3, use_bias=False),
        ]
    )
    separable, grouped, transposed, dense = 9 * 6 + 6 * 4, 4 * 2 * 4, 4 * 4 * 2, 128 * 3
    assert models.count_parameters(model) == separable + grouped + transposed + dense
    assert models.count_macs(model, 224) == 64 * separable + 16 * (grouped + transposed) + dense

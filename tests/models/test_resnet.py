import math

import keras
import numpy as np
import pytest

from nlnet import layers, models
from nlnet.errors import UserError
from tests.models.weights import arrays

# Plain, NLPool, NLConv, both. Table 2 counts kernels and the dense bias.
TABLE_2 = {
    18: (11_684_008, 12_196_008, 12_384_424, 12_896_424),
    34: (21_784_744, 22_296_744, 23_046_312, 23_558_312),
    50: (25_503_912, 27_551_912, 32_602_280, 34_650_280),
    101: (44_443_816, 46_491_816, 55_998_632, 58_046_632),
}
PLAIN_GIGA_MACS = {18: 1.83, 34: 3.68, 50: 4.09, 101: 7.80}


def shapes_only(*args, **settings):
    with keras.StatelessScope(initialize_variables=False):
        return models.resnet(*args, **settings)


def beside_nlconv(model):
    paths = (variable.path for variable in model.weights)
    return {path.removesuffix("_nlconv/kernel") for path in paths if "_nlconv" in path}


@pytest.mark.parametrize("depth", TABLE_2)
@pytest.mark.parametrize("row", range(4), ids=["plain", "nlpool", "nlconv", "both"])
def test_table_2(depth, row):
    model = shapes_only(depth, nlconv=row >= 2, nlpool=row % 2 == 1)
    counted = (weight for weight in model.weights if weight.name in ("kernel", "bias"))
    assert sum(math.prod(weight.shape) for weight in counted) == TABLE_2[depth][row]
    if row == 0:
        assert models.count_macs(model, 224) / 1e9 == pytest.approx(
            PLAIN_GIGA_MACS[depth], abs=0.01
        )


def test_parameters_equal_torchvisions_count():
    assert models.count_parameters(shapes_only(18, first_projection=False)) == 11_689_512


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"block1_conv1", "block1_shortcut_conv", "block2_conv1"}),
        ({"nlconv_sites": ["projection"]}, {"block1_conv1"}),
        ({"nlconv_sites": ["shortcut"]}, {"block1_shortcut_conv"}),
        ({"nlconv_sites": ["identity"]}, {"block2_conv1"}),
        ({"nlconv_sites": ["identity"], "nlconv_convs": "all"}, {"block2_conv1", "block2_conv2"}),
    ],
)
def test_nlconv_goes_where_it_is_asked_for(settings, expected):
    model = shapes_only(18, nlconv=True, nlconv_stages=(2, 4), **settings)
    assert beside_nlconv(model) == {f"stage{n}_{name}" for n in (2, 4) for name in expected}


def test_the_stem_can_have_the_only_nlconv():
    assert beside_nlconv(shapes_only(18, nlconv_stem=True)) == {"stem_conv"}


def test_one_statistic_serves_a_whole_block():
    model = shapes_only(18, nlconv=True, statistic="l1", window=3, mean="sliding")
    statistics = [layer for layer in model.layers if isinstance(layer, layers.LocalStatistic)]
    assert [(s.statistic, s.window, s.mean) for s in statistics] == [("l1", 3, "sliding")] * 8


def test_the_linear_control_has_as_many_parameters_as_nlpool():
    control, nlpool = shapes_only(18, linear_pools=True), shapes_only(18, nlpool=True)
    assert models.count_parameters(control) == models.count_parameters(nlpool)


def test_the_small_stem_keeps_the_images_size():
    convolutions = 9 * (3 * 4 + 4 * 4 * 4) + 4 * 4  # the stem and stage 1, with its projection
    later = 9 * (4 * 8 + 3 * 8 * 8) + 4 * 8  # stage 2; each next has 4× this on 1/4 of the pixels
    expected = 32**2 * convolutions + 3 * 16**2 * later + 32 * 10
    assert models.count_macs(shapes_only(18, 10, width=4, stem="small"), 32) == expected


def test_first_weights_follow_the_recipe():
    weights = arrays(models.resnet(18, 100, nlconv=True, width=16))
    assert weights["stage4_block2_conv1/kernel"].std() == pytest.approx((2 / 1152) ** 0.5, rel=0.02)
    assert weights["stage4_block2_conv1_nlconv/kernel"].std() == pytest.approx(0.125, rel=0.02)
    assert weights["head/kernel"].std() == pytest.approx(0.01, rel=0.02)
    np.testing.assert_array_equal(weights["stage4_block2_norm1/gamma"], 1)
    np.testing.assert_array_equal(weights["stage4_block2_norm2/gamma"], 0)


def test_another_depth_is_refused():
    with pytest.raises(UserError, match="resnet18, resnet34, resnet50, resnet101"):
        models.resnet(20)


@pytest.mark.parametrize(("depth", "stem", "finest"), [(50, "imagenet", 2), (18, "small", 0)])
def test_the_pyramids_names_give_its_strides(depth, stem, finest):
    backbone = shapes_only(depth, width=2, stem=stem, include_top=False)
    pyramid = keras.Model(backbone.input, backbone.pyramid_outputs)
    shapes = pyramid.compute_output_spec(keras.KerasTensor((1, 64, 96, 3)))
    width = 8 if depth == 50 else 2
    assert {name: x.shape for name, x in shapes.items()} == {
        f"P{k}": (1, 64 >> k, 96 >> k, width << (k - finest)) for k in range(finest, finest + 4)
    }
    assert backbone.output is backbone.pyramid_outputs[f"P{finest + 3}"]

import json
from unittest import mock

import huggingface_hub
import keras
import numpy as np
import pytest
import safetensors.numpy

from nlnet import models
from nlnet.config import from_values
from nlnet.errors import UserError
from nlnet.ops import portable
from nlnet.runs import Checkpoint, Run, RunMetadata
from tests.models import reference
from tests.models.weights import arrays, pixels, randomize

IMAGES = pixels(2, 65, 72, 3)


@pytest.fixture(autouse=True)
def without_compiling():
    with portable():
        yield


def torch_file(folder, depth=18, dtype=np.float32):
    state = {name: a.astype(dtype) for name, a in reference.torch_state(depth, 4, 5).items()}
    safetensors.numpy.save_file(state, folder / "model.safetensors")
    return state, folder / "model.safetensors"


@pytest.mark.parametrize(
    ("depth", "dtype"), [(18, np.float32), (34, np.float16), (101, np.float32)]
)
def test_torchvisions_layout_gives_torchvisions_logits(tmp_path, depth, dtype):
    state, path = torch_file(tmp_path, depth, dtype)
    model = models.resnet(depth, 5, weights=path, width=4)
    state = {name: array.astype(np.float64) for name, array in state.items()}
    expected = reference.torch_resnet(state, IMAGES, depth)
    np.testing.assert_allclose(model(IMAGES), expected, atol=1e-3)


@pytest.mark.parametrize("depth", [18, 50])
def test_added_context_starts_at_zero_and_then_acts_as_the_paper_says(tmp_path, depth):
    state, path = torch_file(tmp_path, depth)
    model = models.resnet(depth, 5, True, True, path, width=4, nlconv_stem=True, linear_pools=True)
    plain = reference.torch_resnet(state, IMAGES, depth)
    np.testing.assert_allclose(model(IMAGES), plain, atol=1e-4)

    def fill(layer_name):
        kernel = model.get_layer(layer_name).kernel
        kernel.assign(np.random.default_rng(0).normal(0, 0.2, kernel.shape))
        return kernel.numpy()

    mixers = {
        "conv1": fill("stem_conv_nlconv"),
        "layer2.0.conv1": fill("stage2_block1_conv1_nlconv"),
        "layer3.0.downsample.0": fill("stage3_block1_shortcut_conv_nlconv"),
        "layer4.1.conv1": fill("stage4_block2_conv1_nlconv"),
    }
    expected = reference.torch_resnet(state, IMAGES, depth, mixers, fill("head_nlpool"))
    assert not np.allclose(expected, plain, atol=0.1)
    np.testing.assert_allclose(model(IMAGES), expected, atol=1e-3)


def test_other_classes_get_a_new_head_and_grey_images_a_summed_stem(tmp_path):
    state, path = torch_file(tmp_path)
    weights = arrays(models.resnet(18, 7, nlpool=True, weights=path, width=4, channels=1))
    assert weights["head/kernel"].std() == pytest.approx(0.01, rel=0.2)
    assert not weights["head/bias"].any() and not weights["head_nlpool/kernel"].any()
    grey = state["conv1.weight"].sum(axis=1).transpose(1, 2, 0)
    np.testing.assert_allclose(weights["stem_conv/kernel"][:, :, 0], grey, atol=1e-6)


def test_a_frozen_backbone_leaves_the_head_and_the_context_to_learn(tmp_path):
    _, path = torch_file(tmp_path)
    settings = {"width": 4, "nlconv_stages": (4,), "freeze_backbone": True}
    model = models.resnet(18, 3, True, True, path, **settings)
    before = arrays(model)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.train_on_batch(IMAGES, np.array([0, 1]))
    changed = {path for path, now in arrays(model).items() if not np.array_equal(now, before[path])}
    mixers = "block1_conv1", "block1_shortcut_conv", "block2_conv1"
    head = {"head/kernel", "head/bias", "head_nlpool/kernel"}
    assert changed == head | {f"stage4_{name}_nlconv/kernel" for name in mixers}


def test_a_run_directory_is_a_start_too(tmp_path):
    earlier = randomize(models.resnet(18, 3, nlpool=True, width=4))
    run = Run.create(tmp_path, from_values("classification", {}), RunMetadata(("a", "b", "c")))
    run.checkpoints.write(Checkpoint(1, {f"model/{p}": a for p, a in arrays(earlier).items()}))
    model = models.resnet(18, 3, nlconv=True, nlpool=True, weights=tmp_path, width=4)
    np.testing.assert_allclose(model(IMAGES), earlier(IMAGES), atol=1e-5)
    with pytest.raises(UserError, match=r"Left over \(1\): head_nlpool/kernel \(32, 3\)"):
        models.resnet(18, 3, weights=tmp_path, width=4)


def test_a_hub_id_is_downloaded_and_a_resolved_config_needs_it_no_more(tmp_path, monkeypatch):
    files = {("someone/resnet18.a1", "model.safetensors"): torch_file(tmp_path)[1]}

    def download(*which):
        if which not in files:
            raise huggingface_hub.errors.LocalEntryNotFoundError("No connection.\nMore words.")
        return str(files[which])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    values = {"model.weights": "someone/resnet18.a1", "model.width": 4}
    settings = from_values("classification", values).model
    assert models.resolve(settings) == {"first_projection": False}
    settings.update(models.resolve(settings))
    loaded = models.build_model(settings, 5)
    files.clear()
    assert arrays(models.build_model(settings, 5, pretrained=False)).keys() == arrays(loaded).keys()
    with pytest.raises(UserError, match=r"someone/resnet18\.a1 is no local .* No connection\.$"):
        models.build_model(settings, 5)


def test_weights_that_do_not_fit_are_refused_with_names_and_shapes(tmp_path):
    _, path = torch_file(tmp_path)
    with pytest.raises(UserError) as refusal:
        models.resnet(34, 5, weights=path, width=8)
    assert "Missing (80): stage1_block3_conv1/kernel (3, 3, 8, 8)" in str(refusal.value)
    assert "stem_conv/kernel is (7, 7, 3, 4), not (7, 7, 3, 8)" in str(refusal.value)


def test_other_mistakes_are_refused(tmp_path):
    (tmp_path / "model.pth").write_bytes(b"PK\3\4 a pickle")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/model.keras").touch()
    for weights, message in [
        (tmp_path / "own", "a model of your own.*model.file"),
        (tmp_path / "model.pth", "not a safetensors file"),
        (tmp_path, "not a run directory"),
        (tmp_path / "absent", "There are no weights at"),
        ("folder/absent.safetensors", "There are no weights at"),
    ]:
        with pytest.raises(UserError, match=message):
            models.resnet(18, weights=weights)
    with pytest.raises(UserError, match="would keep random weights"):
        models.resnet(18, freeze_backbone=True)


def test_a_backbone_gives_the_features_under_the_pretrained_head(tmp_path):
    state, path = torch_file(tmp_path)
    backbone = models.resnet(18, weights=path, width=4, include_top=False)
    logits = np.mean(backbone(IMAGES), (1, 2)) @ state["fc.weight"].T + state["fc.bias"]
    np.testing.assert_allclose(logits, reference.torch_resnet(state, IMAGES, 18), atol=1e-4)


IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
STANDARD = {"architecture": "resnet18", "pretrained_cfg": IMAGENET}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "resnetblur18"}, "architecture is resnetblur18"),
        ({"pretrained_cfg": IMAGENET | {"mean": [0.5] * 3}}, r"mean is \[0.5, 0.5, 0.5\]"),
        ({"pretrained_cfg": None, "std": [0.5] * 3}, "std is"),
        ({"global_pool": "max"}, "global_pool is max"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer is silu"),
        ({"pretrained_cfg": 3}, "damaged"),
    ],
)
def test_weights_of_the_usual_shapes_but_another_network_are_refused(
    tmp_path, monkeypatch, change, message
):
    _, path = torch_file(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(STANDARD | change))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    for weights in path, "someone/resnet18":
        with pytest.raises(UserError, match=message):
            models.resnet(18, 5, weights=weights, width=4)


def test_a_first_start_reads_the_weights_once_and_later_builds_never(tmp_path):
    state, path = torch_file(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(STANDARD | {"model_args": {"drop_rate": 0.1}}))
    values = {"model.weights": str(path), "model.width": 4}
    settings = from_values("classification", values).model
    with mock.patch.object(safetensors.numpy, "load", wraps=safetensors.numpy.load) as load:
        assert models.resolve(settings) == {"first_projection": False}
        loaded = models.build_model(settings, 5)
    assert load.call_count == 1
    np.testing.assert_array_equal(arrays(loaded)["head/bias"], state["fc.bias"])
    path.unlink()
    assert arrays(models.build_model(settings, 5, pretrained=False)).keys() == arrays(loaded).keys()
    torch_file(tmp_path, 50)
    assert models.resolve(settings) == {"first_projection": True}

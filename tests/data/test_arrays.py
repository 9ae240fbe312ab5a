import numpy as np
import pytest

from nlnet.data import IGNORED, Shard, explained_errors, open_evaluation, open_source, read_catalog
from nlnet.data.readers.arrays import ArrayExamples
from nlnet.errors import UserError
from tests.data.helpers import configure, noise, scored, take

IMAGES = np.array([noise(8, 8, seed) for seed in range(30)])
LABELS = np.arange(30) % 3
MASKS = np.where(IMAGES[..., 0] < 200, IMAGES[..., 0] % 3, 255)


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    return save


def test_named_splits_and_classes(saved):
    arrays = {"class_names": ["x", "y", "z"]}
    for split, rows in {"train": slice(20), "val": slice(20, 26), "test": slice(26, 30)}.items():
        arrays |= {f"{split}_images": IMAGES[rows], f"{split}_labels": LABELS[rows]}
    source = open_source(configure(path=saved(**arrays)))
    assert (source.class_names, source.channels) == (("x", "y", "z"), 3)
    pairs = [pair for name in ("train", "val", "test") for pair in scored(source.splits[name])]
    np.testing.assert_array_equal([image for image, _ in pairs], IMAGES)
    assert [label for _, label in pairs] == LABELS.tolist()


def test_keras_keys_with_grey_floats_and_a_column_of_labels(saved):
    x, y = IMAGES[..., 0] / 255, LABELS[:, None]
    catalog = read_catalog(configure(path=saved(x_train=x, y_train=y, x_test=x[:5], y_test=y[:5])))
    assert (catalog.class_names, catalog.channels) == (("0", "1", "2"), 1)
    train, val, test = (catalog.splits[name] for name in ("train", "val", "test"))
    names = [each.name(n) for each in (train, val) for n in range(len(each))]
    assert len(names) == len(set(names)) == 30
    np.testing.assert_array_equal(test.image(4), IMAGES[4, ..., :1])


def test_masks_are_resized_for_training_only(saved):
    path = saved(images=IMAGES[:1], masks=MASKS[:1])
    config = configure("segmentation", path=path, image_size=4, num_classes=3, val_fraction=0.0)
    split = open_source(config).splits["train"]
    expected = np.where(MASKS[0] == 255, IGNORED, MASKS[0].astype(int))
    np.testing.assert_array_equal(take(split, 1)[0]["label"][0], expected[1::2, 1::2])
    np.testing.assert_array_equal(scored(split)[0][1], expected)


def test_other_data_is_matched_by_name(saved):
    def truth(task, run_names, **arrays):
        split = open_evaluation(configure(task), saved(images=IMAGES[:3], **arrays), run_names, 3)
        return [target for _, target in scored(split)]

    assert truth("classification", ("c", "a", "b"), labels=[0, 1, 2]) == [0, 1, 2]
    assert truth("classification", ("0", "2", "1"), labels=[0, 1, 2]) == [0, 2, 1]
    assert truth("classification", ("c", "a"), labels=[0, 1, 0], class_names=["a", "c"]) == [
        1,
        0,
        1,
    ]
    masks = truth("segmentation", ("c", "b", "a"), masks=MASKS[:3], class_names=["a", "b", "c"])
    np.testing.assert_array_equal(masks, np.where(MASKS[:3] == 255, -1, 2 - MASKS[:3].astype(int)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES}, "It has: x"),
        ({"train_images": IMAGES}, "no train_labels"),
        ({"images": IMAGES, "labels": LABELS[1:]}, r"needs class ids of shape \(30,\)"),
        ({"images": IMAGES, "labels": np.eye(3)[LABELS]}, r"needs class ids of shape \(30,\)"),
        ({"images": IMAGES, "labels": LABELS - 1}, "holds -1"),
        ({"images": IMAGES, "labels": LABELS / 2}, "holds 0.5"),
        ({"images": IMAGES, "labels": LABELS * 10**6}, "2 to 32,768 classes"),
        ({"images": IMAGES, "labels": LABELS, "class_names": ["a", "b"]}, "holds the label 2"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "could run code"),
        ({"images": IMAGES.transpose(0, 3, 1, 2), "labels": LABELS}, "transpose"),
        ({"images": IMAGES.astype(str), "labels": LABELS}, "integers or floats"),
        (
            {"x_train": IMAGES, "y_train": LABELS, "x_val": IMAGES * 1.0, "y_val": LABELS},
            "Scale them",
        ),
        ({"images": IMAGES, "masks": MASKS + 1}, r"masks\[0\] in .* holds the ids 3"),
        ({"images": IMAGES, "masks": MASKS // 255 * 255}, "hold only 0 and 255"),
    ],
)
def test_arrays_that_are_refused(arrays, message, saved):
    fields = {"task": "segmentation", "num_classes": 3} if "masks" in arrays else {}
    with pytest.raises(UserError, match=message):
        open_source(configure(path=saved(**arrays), **fields)).check()


def test_a_file_that_is_cut_off_is_refused(saved):
    path = saved(images=IMAGES, labels=LABELS)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"Cannot read .*a.npz as an .npz file"):
        open_source(configure(path=path))


def test_a_readers_refusal_gets_through_threads_and_tf_data(saved, monkeypatch):
    def refuse(*_):
        raise UserError('"bäd" <file>\nis bad.')

    monkeypatch.setattr(ArrayExamples, "image", refuse)
    config = configure(path=saved(images=IMAGES, labels=LABELS), crop="resized")
    split = open_source(config).splits["train"]
    with pytest.raises(UserError, match=r'^"bäd" <file>\nis bad.$'):
        take(split, 1)
    with pytest.raises(UserError, match=r'^"bäd" <file>\nis bad.$'), explained_errors():
        next(iter(split.training_dataset(0, Shard())))

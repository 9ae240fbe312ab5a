"""The contract of `Split`, for each kind of source."""

import io
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from nlnet.data import NOISE, Shard, open_source
from nlnet.support.threads import CORES
from tests.data.helpers import (
    assert_same,
    configure,
    encoded,
    flat,
    greys,
    prepare_tfds,
    scored,
    take,
    write,
)

GREYS = list(range(0, 260, 10))  # 26 examples, each labelled by the parity of its place
BATCH, STEPS = 6, 4


def label_of(grey):
    return grey // 10 % 2


@pytest.fixture(scope="module", params=["arrays", "files", "records"])
def data(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "arrays":
        np.savez(folder / "a.npz", images=[*map(flat, GREYS)], labels=[*map(label_of, GREYS)])
        return {"path": folder / "a.npz"}
    files = {grey: encoded(flat(grey), "JPEG", quality=100) for grey in GREYS}
    if request.param == "files":
        for grey, content in files.items():
            write(folder / str(label_of(grey)) / f"{grey}.jpg", content)
        return {"path": folder}
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}
    examples = [{"image": io.BytesIO(files[grey]), "label": label_of(grey)} for grey in GREYS]
    prepare_tfds(folder, "greys", features, {"train": examples}, shards=3)
    return {"path": folder, "tfds_name": "greys"}


def train_split(data, **fields):
    config = configure(**{"batch_size": BATCH, "val_fraction": 0.0} | data | fields)
    return open_source(config).splits["train"]


@pytest.fixture(scope="module")
def run(data):
    return take(train_split(data), 3 * STEPS)


def test_no_tuner_can_hold_up_an_iterator_that_is_closed(data):
    assert train_split(data).training_dataset(0, Shard()).options().autotune.enabled is False


def test_an_epoch_has_no_example_twice_and_a_new_order(run):
    epochs = [greys(run[start : start + STEPS]) for start in range(0, len(run), STEPS)]
    for epoch in epochs:
        assert len(set(epoch) & set(GREYS)) == BATCH * STEPS
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert len({frozenset(epoch) for epoch in epochs}) > 1  # Others are left over each time.
    for batch in run:
        assert batch["label"].tolist() == [label_of(grey) for grey in greys([batch])]
    assert len(np.unique([batch["noise"][:, 0] for batch in run])) == 3 * STEPS * BATCH


def test_the_data_set_is_static_and_resumes_whatever_the_global_seed(data, run):
    tf.random.set_seed(7)
    dataset = train_split(data).training_dataset(STEPS + 1, Shard())
    assert dataset.element_spec == {
        "image": tf.TensorSpec([BATCH, 8, 8, 3], tf.uint8),
        "label": tf.TensorSpec([BATCH], tf.int32),
        "noise": tf.TensorSpec([BATCH, NOISE], tf.float32),
    }
    policy = dataset.options().experimental_distribute.auto_shard_policy
    assert policy == tf.data.experimental.AutoShardPolicy.OFF
    assert_same(dataset.take(2 * STEPS - 1).as_numpy_iterator(), run[STEPS + 1 :])
    tf.random.set_seed(None)


def test_the_hosts_parts_make_up_the_global_batch(data, run):
    split = train_split(data)
    hosts = [take(split, STEPS, 2, (index, 2)) for index in range(2)]
    joined = [
        {name: np.concatenate([first[name], second[name]]) for name in first}
        for first, second in zip(*hosts, strict=True)
    ]
    assert_same(joined, run[2 : 2 + STEPS])


def test_a_late_start_and_a_split_smaller_than_the_batch(data):
    (batch,) = take(train_split(data, batch_size=60), 1, first_step=10**9)
    assert sorted(set(greys([batch]))) == GREYS
    assert len(np.unique(batch["noise"][:, 0])) == 60


def test_evaluation_counts_each_example_once_over_uneven_hosts(data):
    split = train_split(data)
    pairs = [pair for index in range(3) for pair in scored(split, 4, (index, 3))]
    found = sorted((int(image[0, 0, 0]), label) for image, label in pairs)
    assert found == [(grey, label_of(grey)) for grey in GREYS]
    assert scored(split, 4, (0, 64)) == []


def test_a_pods_evaluation_data_set_is_padded_for_ever(data):
    split = train_split(data)
    dataset = split.evaluation_dataset(4, Shard(1, 3))
    if split.needs_python:
        assert dataset is None
        return
    assert dataset.element_spec["image"].shape == (4, 8, 8, 3)
    batches = list(dataset.take(4).as_numpy_iterator())
    real = [(int(image[0, 0, 0]), label) for image, label in scored(split, 4, (1, 3))]
    labels = np.concatenate([batch["label"] for batch in batches])
    assert list(zip(greys(batches), labels, strict=True)) == real + [(0, -1)] * 7
    assert next(iter(split.evaluation_dataset(4, Shard(0, 64))))["label"].numpy().max() == -1


def test_needs_python_says_whether_the_graph_calls_back(data):
    split = train_split(data, crop="resized")
    graph = split.training_dataset(0, Shard())._as_serialized_graph().numpy()
    assert (b"PyFunc" in graph) == split.needs_python == (data["path"].suffix == ".npz")


def test_loading_again_and_again_leaves_no_threads():
    data = {"source": "textures", "examples": 8}
    splits, counts = [], []
    for _ in range(3):
        splits.append(train_split(data))
        take(splits[-1], 1)
        counts.append(threading.active_count())
    assert counts[-1] - counts[0] < min(CORES, 16)  # The shared pool may still have been growing.


def test_sources_without_tensorflow(tmp_path):
    np.savez(tmp_path / "a.npz", images=[*map(flat, GREYS)], labels=[*map(label_of, GREYS)])
    for grey in GREYS:
        write(tmp_path / "files" / str(label_of(grey)) / f"{grey}.png", flat(grey))
    program = f"""
import sys
sys.modules["tensorflow"] = None
import pytest
from nlnet.data import open_source
from tests.data.helpers import configure, scored, take

for config in [
    configure(path={str(tmp_path / "a.npz")!r}, image_size=5),
    configure(path={str(tmp_path / "files")!r}, image_size=5, crop="resized"),
    configure(source="textures", examples=8, image_size=5),
    configure("segmentation", source="rectangles", examples=8, image_size=5),
]:
    splits = open_source(config).splits
    assert take(splits["train"], 1)[0]["image"].shape == (4, 5, 5, 3)
    assert len(scored(splits["val"])) == len(splits["val"])
with pytest.raises(ValueError, match="needs TensorFlow"):
    open_source(configure(tfds_name="cifar10"))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=__file__.rpartition("tests")[0])

"""A run keeps its split, whatever happens to the files."""

import collections
import io
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nlnet.data import Manifest, describe, factory, open_source
from nlnet.data.fingerprints import hash_file
from nlnet.data.tables import files
from nlnet.errors import UserError
from tests import buckets
from tests.data.helpers import configure, encoded, photo, prepare_tfds, write
from tests.data.segmentation import downloads
from tests.data.segmentation.downloads import config_for


@pytest.fixture(autouse=True)
def _examples_in_place_of_loaders(monkeypatch):
    monkeypatch.setattr(factory, "create_loaders", lambda examples, *_: examples)


class Run:
    """Starts on some data, and opens it again as training does."""

    def __init__(self, config):
        self.config, self.source = config, open_source(config)
        self.stored, self.class_names = self.source.manifest.to_bytes(), self.source.class_names
        self.first = contents(self.source)
        self.train, self.val = (self.files(split) for split in ("train", "val"))

    def files(self, split):
        examples = self.source.splits.get(split, [])
        return list(dict.fromkeys(examples.file(n) for n in range(len(examples))))

    def resume(self):
        manifest = Manifest.from_bytes(self.stored)
        self.source = open_source(self.config, manifest, self.class_names)
        scored = open_source(self.config, manifest, self.class_names, training=False)
        assert contents(scored).get("val") == contents(self.source).get("val")
        self.stored = self.source.manifest.to_bytes()
        again = open_source(self.config, Manifest.from_bytes(self.stored), self.class_names)
        assert contents(again) == contents(self.source)
        assert all("left out" in phrase for phrase in again.changes.split(";") if phrase)
        return contents(self.source)


def contents(source):
    """Each split's pixels and targets, in order."""
    return {
        split: [
            (each.image(n).tobytes(), np.asarray(each.target(n)).tolist()) for n in range(len(each))
        ]
        for split, each in source.splits.items()
    }


def fill(root, count=15, seed=0, classes="ab"):
    for label, name in enumerate(classes):
        for n in range(count):
            write(root / name / f"{n}.png", photo(16, 16, (seed, label, n)))
    return root


def move(old, new):
    os.makedirs(os.path.dirname(new), exist_ok=True)
    os.rename(old, new)


def save_again(path, new=None):
    """The same pixels in other bytes."""
    pixels = np.asarray(Image.open(path))
    os.remove(path)
    new = new or os.path.splitext(path)[0] + ".bmp"
    Image.fromarray(pixels).save(new)
    return str(new)


@pytest.fixture
def run(tmp_path):
    return Run(configure(path=fill(tmp_path), val_fraction=0.3))


@pytest.fixture
def split_run(tmp_path):
    """Has split folders, whose files are all numbered from 0."""
    for seed, (split, count) in enumerate({"train": 8, "val": 3, "test": 2}.items()):
        fill(tmp_path / split, count, seed)
    return Run(configure(path=tmp_path))


def test_unchanged_data_is_split_as_before_and_without_a_word(run):
    assert run.resume() == run.first
    assert run.source.changes == ""
    assert run.source.manifest.records.nbytes == 22 * 30


@pytest.mark.parametrize(
    "rename",
    [
        lambda path, _: path.replace(".png", ".jpeg"),
        lambda path, n: f"{os.path.dirname(path)}/deeper/{n}.png",
        lambda path, _: "{}/{}_renamed/{}".format(*path.rsplit("/", 2)),
    ],
    ids=["suffix", "subfolder", "class folder"],
)
def test_renaming_changes_neither_split_nor_order_nor_labels(run, rename):
    digest = run.source.manifest.digest("val")
    for n, path in enumerate(run.train + run.val):
        move(path, rename(path, n))
    assert run.resume() == run.first
    assert f"30 renamed or moved ({len(run.train)} train, {len(run.val)} val)" in run.source.changes
    assert run.source.manifest.digest("val") == digest


def test_swapped_names_go_by_content(run, tmp_path):
    for old, new in [(run.train[0], tmp_path / "x"), (run.val[0], run.train[0])]:
        move(old, new)
    move(tmp_path / "x", run.val[0])
    assert run.resume() == run.first


@pytest.mark.parametrize("name", ["run", "split_run"])
def test_files_that_were_saved_again_go_by_name(name, request, tmp_path):
    run = request.getfixturevalue(name)
    for path in list(tmp_path.rglob("*.png")):
        save_again(path)
    assert run.resume() == run.first
    assert "saved again" in run.source.changes


def test_names_are_not_trusted_if_they_show_other_pictures(run):
    paths = sorted(run.train + run.val)
    pictures = [np.asarray(Image.open(path)) for path in paths]
    for path, picture in zip(paths, pictures[1:] + pictures[:1], strict=True):
        Image.fromarray(picture).save(path, "BMP")
    with pytest.raises(UserError, match="is another data set"):
        run.resume()


def test_a_training_file_that_is_renumbered_and_saved_again_does_not_validate(run):
    paths = [*run.val, *run.train]
    files = [Path(path).read_bytes() for path in paths]
    for path, content in zip(paths, files[-1:] + files[:-1], strict=True):
        Path(path).write_bytes(content)
    os.remove(paths[1])  # which frees the record of the first validation file
    save_again(paths[0])
    assert [x for x, _ in run.resume()["val"]] == [x for x, _ in run.first["val"][1:]]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["run", "split_run"])
def test_no_series_of_changes_puts_a_picture_on_both_sides(name, seed, request, tmp_path):
    run, chance = request.getfixturevalue(name), random.Random(seed)
    folders = sorted({path.parent for path in tmp_path.rglob("*.png")})
    seen = collections.defaultdict(set)
    for _ in range(6):
        for split, examples in run.resume().items():
            seen[split].update(pixels for pixels, _ in examples)
        assert not seen["train"] & (seen["val"] | seen["test"])
        paths = chance.sample(sorted(tmp_path.rglob("*.???")), 5)
        others = (chance.choice(folders) / f"{chance.randrange(20)}.png" for _ in range(3))
        if chance.random() < 0.4:
            for path in paths:
                Image.open(path).copy().save(path, chance.choice(["BMP", "TIFF"]))
        else:
            paths[0].unlink()
            write(next(others), paths[1].read_bytes())
            paths[2].rename(next(others))
            write(next(others), photo(16, 16, chance.randrange(10**9)))


def test_added_files_train_and_leave_validation_as_it_was(run, tmp_path):
    fill(tmp_path / "more", 10, seed=1)
    for name in "ab":
        move(tmp_path / "more" / name, tmp_path / name / "more")
    fill(tmp_path, 2, seed=2, classes=["0 new"])
    now = run.resume()
    assert now["val"] == run.first["val"]
    assert now["train"][:-20] == run.first["train"]
    assert run.source.class_names == ("a", "b")
    assert run.source.changes == (
        "The data has changed: 20 added (20 train); 2 left out as the run lacks their class."
    )


def test_added_files_join_the_users_own_splits_despite_their_names(split_run, tmp_path):
    fill(tmp_path / "val", 5, seed=1)  # 3.png and 4.png are new here, and names in train too.
    now = split_run.resume()
    assert (now["train"], now["val"][:-4]) == (split_run.first["train"], split_run.first["val"])
    assert split_run.source.changes == "The data has changed: 4 added (4 val)."


def test_removed_files_return_to_their_split(run, tmp_path):
    move(tmp_path / "a", tmp_path / ".away")
    now = run.resume()
    assert now == {split: [e for e in each if e[1] == 1] for split, each in run.first.items()}
    assert "15 removed" in run.source.changes
    for n, path in enumerate(list((tmp_path / ".away").iterdir())):
        move(path, tmp_path / f"a/back {n}.png")
    assert run.resume() == run.first


def test_a_file_moved_to_another_class_takes_its_label_and_keeps_its_split(run, tmp_path):
    move(run.val[0], tmp_path / "b/moved.png")
    move(run.train[0], tmp_path / "in no class.png")
    (pixels, label), *others = run.first["val"]
    assert label == 0
    assert run.resume() == {"train": run.first["train"], "val": [(pixels, 1), *others]}
    assert "1 relabelled (1 val)" in run.source.changes


def test_files_moved_between_split_folders_stay_in_their_split(split_run, tmp_path):
    move(tmp_path / "train/a/5.png", tmp_path / "val/a/5.png")
    move(tmp_path / "val/b/0.png", tmp_path / "train/b/other.png")
    save_again(tmp_path / "train/a/6.png", tmp_path / "test/a/6.bmp")
    assert split_run.resume() == split_run.first
    assert "3 kept in their split" in split_run.source.changes


def test_a_training_file_that_overwrote_a_validation_file_never_becomes_one(split_run, tmp_path):
    move(tmp_path / "train/a/0.png", tmp_path / "val/a/0.png")
    expected = split_run.first | {"val": split_run.first["val"][1:]}
    assert split_run.resume() == expected
    save_again(tmp_path / "val/a/0.png")
    assert split_run.resume() == expected


def test_copies_never_cross_sides(split_run, tmp_path):
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "val/a/copy.png")
    shutil.copy(tmp_path / "val/a/0.png", tmp_path / "train/a/copy.png")
    Image.open(tmp_path / "train/b/7.png").save(tmp_path / "val/b/7.jpg")
    for split in ("train", "val"):
        write(tmp_path / split / "b/new.png", photo(seed=99))
    now = split_run.resume()
    assert now["val"] == split_run.first["val"]
    assert not set(now["train"]) & set(now["val"])
    assert "4 added (4 train); 1 left out" in split_run.source.changes


def test_a_converted_copy_of_a_validation_file_does_not_train(run):
    Image.open(run.val[0]).save(run.val[0].replace(".png", ".jpg"))
    assert run.resume() == run.first


def test_a_copy_of_a_validation_file_stays_out_when_either_is_saved_again(run, tmp_path):
    for n in (0, 1):
        shutil.copy(run.val[n], tmp_path / f"a/copy{n}.png")
    save_again(run.val[0])
    assert run.resume() == run.first
    save_again(tmp_path / "a/copy1.png")
    assert run.resume() == run.first


def test_duplicates_on_both_sides_stay_as_they_were(run):
    shutil.copy(run.train[0], run.val[0])
    run = Run(run.config)
    assert run.resume() == run.first
    for path in run.train + run.val:
        move(path, path.replace(".png", " new.png"))
    assert run.resume() == run.first


def test_the_layout_may_change(run, tmp_path):
    for name in "ab":
        move(tmp_path / name, tmp_path / "train" / name)
    fill(tmp_path / "val", 1, seed=1)
    now = run.resume()
    assert (now["train"], now["val"][:-2]) == (run.first["train"], run.first["val"])


def test_names_need_not_be_utf8(tmp_path):
    run = Run(configure(path=fill(tmp_path, classes=["a", os.fsdecode(b"caf\xe9")])))
    assert run.class_names == ("a", "caf\udce9")
    assert run.resume() == run.first


def test_a_class_named_train_stays_a_class(tmp_path):
    run = Run(configure(path=fill(tmp_path, classes=["bus", "train"])))
    move(tmp_path / "train/0.png", tmp_path / "train/steam/0.png")
    assert run.resume() == run.first


def test_other_data_is_refused_and_the_validation_part_is_named(split_run, tmp_path_factory):
    root = split_run.config.data.path
    other = fill(tmp_path_factory.mktemp("other"), seed=9)
    shutil.rmtree(f"{root}/train")
    for path, cause in [(other, "another data set"), (f"{root}/val", "6 val"), (root, "4 test")]:
        split_run.config = configure(path=path)
        with pytest.raises(UserError, match=cause):
            split_run.resume()


def test_a_run_without_a_manifest_keeps_the_hashed_split_and_its_ids(run, tmp_path):
    fill(tmp_path, 2, seed=1, classes=["0 new"])
    source = open_source(run.config, None, ("b", "gone", "a"), channels=3)
    expected = {split: [(x, 2 - 2 * y) for x, y in each] for split, each in run.first.items()}
    assert contents(source) == expected
    assert "2 left out" in source.changes
    with pytest.raises(UserError, match="no training examples of the run's classes"):
        open_source(run.config, None, ("x", "y"))


def test_the_channel_count_holds(run):
    manifest = open_source(run.config, None, run.class_names, channels=1).manifest
    assert open_source(run.config, manifest, run.class_names).splits["val"].image(0).shape[-1] == 1


def test_each_file_is_opened_once_and_scoring_skips_training_files(run, monkeypatch):
    opened, open_file = collections.Counter(), files.open_file
    monkeypatch.setattr(files, "open_file", lambda path: opened.update([path]) or open_file(path))
    for training, expected in [(True, run.train + run.val), (False, run.val)]:
        opened.clear()
        source = open_source(run.config, run.source.manifest, run.class_names, training=training)
        for split in ("train", "val") if training else ("val",):
            source.splits[split].check()
        assert opened == collections.Counter(expected)


def test_uncompressed_files_that_differ_in_one_pixel_have_different_fingerprints():
    hashes = set()
    for place in range(0, 600, 60):
        image = np.zeros((600, 600), np.uint8)
        image[place, 300] = 1
        for format, options in {"BMP": {}, "TIFF": {}, "PNG": {"compress_level": 0}}.items():
            hashes.add(hash_file(io.BytesIO(encoded(image, format, **options))))
    assert len(hashes) == 30


def test_a_damaged_manifest_is_named(run):
    with pytest.raises(UserError, match="record of its data is damaged"):
        Manifest.from_bytes(run.stored[:-40])


@pytest.mark.parametrize("tile_size", [0, 8])
def test_pairs_keep_their_split_and_may_lose_a_partner(tmp_path, tile_size):
    root = downloads.write_own(tmp_path, 20)
    run = Run(config_for("segment", root, num_classes=3, tile_size=tile_size))
    for path in list(root.glob("*/*.png")):
        move(path, path.with_name(f"x{path.name}"))
    assert run.resume() == run.first
    os.remove(run.files("train")[0])
    os.remove(run.files("val")[0].replace("images", "masks"))
    tiles = 4 if tile_size else 1
    assert run.resume() == {split: each[tiles:] for split, each in run.first.items()}
    assert "2 removed (1 train, 1 val); 2 left out as they lack" in run.source.changes


def test_new_frames_of_a_held_out_drive_do_not_train(tmp_path):
    run = Run(config_for("carla", downloads.write_carla(tmp_path), val_fraction=0.5))
    drive = os.path.basename(run.val[0])[:2]
    for path in list(tmp_path.rglob(f"{drive}_*.png")):
        path.unlink()
    for n, name in enumerate([f"{drive}_77.png", "newdrive_77.png"]):
        paths = (tmp_path / "dataA/dataA" / folder / name for folder in ("CameraRGB", "CameraSeg"))
        downloads.save_pair(*paths, downloads.random_ids(13, seed=n + 70))
    run.resume()
    assert [os.path.basename(path) for path in run.files("train")[len(run.train) :]] == [name]
    assert "1 left out" in run.source.changes


def test_renamed_scans_and_listed_files_keep_their_split(tmp_path):
    scans = Run(config_for("covid_ct", downloads.write_covid_ct(tmp_path / "ct")))
    for path in list(tmp_path.rglob("*.nii.gz")):
        move(path, path.with_name(f"x{path.name}"))
    assert scans.resume() == scans.first

    voc = Run(config_for("voc", downloads.write_voc(tmp_path / "voc")))
    os.remove(voc.train[0])
    next(tmp_path.rglob("val.txt")).write_text("\n".join(f"2007_{n:06}" for n in range(3, 7)))
    now = voc.resume()
    assert (now["train"][:3], now["val"]) == (voc.first["train"][1:], voc.first["val"])


def test_listed_tiles_of_one_sheet_keep_their_splits(tmp_path):
    config = config_for("landcoverai", downloads.write_landcoverai(tmp_path))
    first = open_source(config)
    for old, new in [("train", "x"), ("val", "train"), ("x", "val")]:
        move(tmp_path / f"{old}.txt", tmp_path / f"{new}.txt")
    val = open_source(config, first.manifest, first.class_names).splits["val"]
    assert [val.name(n)[-8:] for n in range(len(val))] == ["(tile 3)"]


def test_rows_of_arrays_may_be_reordered_added_removed_and_moved(tmp_path):
    images, labels = np.array([photo(8, 8, n) for n in range(40)]), np.arange(40) % 3
    path = tmp_path / "a.npz"
    np.savez(path, images=images[:30], labels=labels[:30])
    run = Run(configure(path=path))
    np.savez(path, images=images[::-1] / 255, labels=labels[::-1])
    now = run.resume()
    assert (now["train"][:-10], now["val"]) == (run.first["train"], run.first["val"])

    kept = labels < 2
    x, y = images[kept], labels[kept]
    np.savez(path, x_train=x[:9], y_train=y[:9], x_val=x[9:], y_val=y[9:])
    assert run.resume() == {split: [e for e in each if e[1] < 2] for split, each in now.items()}
    train = run.source.splits["train"]
    taken = zip(*train.take(np.arange(len(train))), strict=True)
    assert [(image.tobytes(), label) for image, label in taken] == contents(run.source)["train"]
    assert run.source.class_names == ("0", "1", "2")


def test_the_held_out_slice_of_a_tfds_set_cannot_shift(tmp_path):
    import tensorflow_datasets as tfds

    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["a", "b"])}
    examples = [{"image": photo(8, 8, n), "label": n % 2} for n in range(24)]

    def prepare(folder, train, test, shards=1):
        prepare_tfds(tmp_path / folder, "photos", features, {"train": train, "test": test}, shards)
        return configure(path=tmp_path / folder, tfds_name="photos")

    first = open_source(prepare("first", examples[:20], examples[20:]))
    run = Manifest.from_bytes(first.manifest.to_bytes()), first.class_names
    again = prepare("other test", examples[:20], examples[21:], shards=2)
    assert open_source(again, *run).changes == (
        "The data has changed: the test split was prepared again with other records."
    )
    assert describe(again) == (2, 3)
    with pytest.raises(UserError, match="may now include training examples"):
        open_source(prepare("reordered", examples[19::-1], examples[20:]), *run)


@pytest.mark.parametrize("name", ["classify", "arrays", "segment", "voc", "carla", "covid_ct"])
def test_data_may_move_to_a_bucket(name, tmp_path, monkeypatch):
    path, data = tmp_path, {"num_classes": 3} if name == "segment" else {}
    if name == "arrays":
        name, path = "classify", tmp_path / "a.npz"
        np.savez(path, images=[photo(8, 8, n) for n in range(9)], labels=np.arange(9) % 2)
    else:
        writers = {"classify": fill, "segment": downloads.write_own}
        (writers.get(name) or getattr(downloads, f"write_{name}"))(path)
    run = Run(config_for(name, path, **data))
    buckets.mount(monkeypatch, "fsspec")
    config = config_for(name, f"{buckets.PREFIX}{path}", **data)
    source = open_source(config, run.source.manifest, run.class_names)
    assert (contents(source), source.changes) == (run.first, "")


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("inria", {}, (2, 3)),
        ("covid_ct", {"path": "/nowhere"}, (4, 1)),
        ("voc", {}, (21, 3)),
        ("segment", {"class_names": ("a", "b", "c")}, (3, 3)),
        ("segment", {"colors": ("#000000", "#ffffff")}, (2, 3)),
        ("segment", {}, (None, 3)),
        ("rectangles", {}, (3, 3)),
        ("cifar10", {}, (10, 3)),
        ("imagenet", {}, (1000, 3)),
    ],
)
def test_classes_are_known_without_the_data(name, data, expected):
    assert describe(config_for(name, **{"path": ""} | data)) == expected


def test_classes_come_from_the_data_if_it_is_there(tmp_path):
    assert describe(config_for("cifar10", fill(tmp_path, 3, classes="abc"))) == (3, 3)
    with pytest.raises(UserError, match="no folder or file"):
        describe(config_for("classify", tmp_path / "typo"))

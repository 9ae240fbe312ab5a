import os
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import nlnet.config
from nlnet.checking import check_data
from nlnet.checking.check import REPORT, SHEET
from nlnet.errors import UserError
from nlnet.pictures import PALETTE
from tests.data.segmentation.downloads import config_for, random_ids, save, save_pair, write_own


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def photos(tmp_path):
    counts = {"train/cat": 3, "train/dog": 1, "val/cat": 2}
    for seed, (folder, count) in enumerate(counts.items()):
        for n in range(count):
            save(tmp_path / f"photos/{folder}/{n}.png", random_ids(255, (40, 40, 3), (seed, n)))
    return tmp_path / "photos"


def faults_of(config, out):
    with pytest.raises(UserError) as refusal:
        check_data(config, out)
    assert str(refusal.value) in (out / REPORT).read_text()
    return str(refusal.value).splitlines()[1:]


def assert_faults(faults, *patterns):
    assert len(faults) == len(patterns), faults
    for pattern in patterns:
        assert any(re.search(pattern, fault) for fault in faults), (pattern, faults)


def rows(text):
    return [line.split()[:3] for line in text.splitlines() if re.match(r"  .*%", line)]


def test_counts_each_class_in_each_split(photos, out, capsys):
    check_data(config_for("classify", photos, image_size=16), out)
    printed = capsys.readouterr().out
    assert rows(printed) == [
        ["cat", "3", "75.00%"],
        ["dog", "1", "25.00%"],
        ["cat", "2", "100.00%"],
        ["dog", "0", "0.00%"],
    ]
    assert printed.endswith("No faults.\n")
    assert rows((out / REPORT).read_text()) == rows(printed)


def test_warns_of_rare_classes_and_damage_and_lists_unused_images(photos, out, capsys):
    save(photos / "train/cat/zeroed.jpg", random_ids(255, (64, 64, 3)), quality=95)
    content = bytearray((photos / "train/cat/zeroed.jpg").read_bytes())
    content[1500:3000] = bytes(1500)
    (photos / "train/cat/zeroed.jpg").write_bytes(content)
    save(photos / "test/0.png", random_ids(255, (8, 8, 3)))
    check_data(config_for("classify", photos, image_size=16), out)
    printed = capsys.readouterr().out
    assert "Examples: 5 train, 2 val. Images left unused: 1 (1 test images without" in printed
    assert "too few training examples to be learnt well: cat (4), dog (1)." in printed
    assert "No validation example shows the classes dog" in printed
    assert "zeroed.jpg decodes, but may be damaged: Corrupt JPEG data" in printed
    assert f"labels): {photos}/test/0.png" in (out / REPORT).read_text()


def test_a_class_name_that_is_not_utf8_is_escaped(photos, out, capsys):
    (photos / "train/dog").rename(photos / "train" / os.fsdecode(b"caf\xe9"))
    check_data(config_for("classify", photos, image_size=16), out)
    assert ["caf\\udce9", "1", "25.00%"] in rows(capsys.readouterr().out)
    assert (out / SHEET).exists()


def test_lists_every_fault_of_class_folders(photos, out):
    whole = (photos / "train/cat/0.png").read_bytes()
    (photos / "train/cat/empty.jpg").touch()
    (photos / "train/dog/cut.png").write_bytes(whole[:300])
    (photos / "val/cat/words.jpg").write_text("no image")
    Image.open(photos / "train/cat/0.png").save(photos / "val/cat/leak.bmp")
    shutil.copy(photos / "train/cat/1.png", photos / "train/dog/twin.png")
    shutil.copy(photos / "train/cat/2.png", photos / "train/cat/harmless.png")
    assert_faults(
        faults_of(config_for("classify", photos, image_size=16), out),
        r"empty\.jpg is empty",
        r"cut\.png.*truncated",
        r"words\.jpg is not",
        r"is in train and val: .*cat/0\.png, .*leak\.bmp$",
        r"has different labels: .*cat/1\.png, .*twin\.png$",
    )
    assert (out / SHEET).exists()


def test_lists_every_fault_of_masks(tmp_path, out):
    train = write_own(tmp_path / "data/train", 50)
    val = write_own(tmp_path / "data/val", 2, first_seed=49)
    (train / "masks/0.png").unlink()
    (train / "images/1.png").unlink()
    (train / "masks/2.png").write_bytes(b"")
    save(train / "masks/3.png", random_ids(3, (5, 5)))
    for n in range(10, 45):  # more than training samples
        save(train / f"masks/{n}.png", random_ids(4))
    shutil.copy(val / "images/1.png", val / "images/other.png")
    save(val / "masks/other.png", random_ids(2))
    assert_faults(
        faults_of(config_for("segment", train.parent, num_classes=3, image_size=16), out),
        r"images/0\.png has no mask",
        r"masks/1\.png has no image",
        r"2\.png is empty",
        r"3\.png is 5×5",
        *(rf"masks/{n}\.png holds the ids? 3" for n in range(10, 45)),
        r"is in train and val: .*49\.png, .*val/images/0\.png$",
        r"has different labels: .*1\.png, .*other\.png$",
    )


def test_a_sheet_is_one_fault_and_blank_tiles_are_none(tmp_path, out):
    for n, name in enumerate(("train/a", "train/b", "val/c", "val/copy_of_a")):
        ids = random_ids(3, (16, 24), n % 3)
        ids[:8, :8] = 0
        split, stem = name.split("/")
        root = tmp_path / "data" / split
        save_pair(root / f"images/{stem}.png", root / f"masks/{stem}.png", ids)
    config = config_for("segment", tmp_path / "data", num_classes=3, tile_size=8, image_size=8)
    assert_faults(faults_of(config, out), r"train and val: \S*/a\.png, \S*copy_of_a\.png$")


def test_counts_pixels_and_shows_masks_over_augmented_images(tmp_path, out, capsys):
    mask = np.repeat(np.array([[1, 2, 2, 255]], np.uint8), 4, axis=1).repeat(16, axis=0)
    save_pair(tmp_path / "data/images/a.png", tmp_path / "data/masks/a.png", 0 * mask, mask)
    names = ("sky", "road", "car")
    options = {"class_names": names, "val_fraction": 0.0, "image_size": 16}
    check_data(config_for("segment", tmp_path / "data", **options), out)
    printed = capsys.readouterr().out
    assert rows(printed)[:3] == [
        ["sky", "0", "0.00%"],
        ["road", "1", "25.00%"],
        ["car", "1", "50.00%"],
    ]
    assert re.search(r"\(ignored\) +25\.00%", printed)
    assert "No training example shows the classes sky." in printed
    assert "cannot evaluate" in printed
    sheet = np.asarray(Image.open(out / SHEET))
    left_edges = sheet[10:1176:196, 206::392].reshape(-1, 3)  # of the masks over a black image
    assert {tuple(color) for color in left_edges} == {tuple(PALETTE[id_] // 2) for id_ in (1, 255)}


def test_arrays_get_the_checks_that_training_makes(tmp_path, out):
    path = tmp_path / "data.npz"
    np.savez(path, images=random_ids(255, (6, 8, 8, 3)), masks=random_ids(3, (6, 8, 8)))
    config = config_for("segment", path, num_classes=2, val_fraction=0.0, image_size=8)
    assert_faults(faults_of(config, out), *(rf"masks\[{n}\] .* holds the id" for n in range(6)))


def test_generated_sets_are_checked(out, capsys):
    check_data(nlnet.config.load("rectangles", {"data.examples": 6}), out)
    assert "train: 6 examples" in capsys.readouterr().out


def test_writes_nothing_into_the_data(photos):
    with pytest.raises(UserError, match="another --out"):
        check_data(config_for("classify", photos), photos / "train/checked")
    assert not (photos / "train/checked").exists()

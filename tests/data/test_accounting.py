"""Every file is used or counted, and each refusal's settings work when they are pasted."""

import functools
import os
import shlex

import numpy as np
import pytest

import nlnet.config
from nlnet.data import open_evaluation, open_source, read_catalog
from nlnet.data.readers.patterns import Pattern
from nlnet.data.splitting import is_held_out
from nlnet.errors import UserError
from tests import buckets
from tests.data.helpers import encoded, noise, write

MASK_WORDS = ("mask", "label", "gt", "manual", "trimap", "Segmentation", "_seg", "_L.")
DICOM = bytes(128) + b"DICM" + bytes(64)


@functools.cache
def picture(seed):
    return encoded(noise(8, 8, seed), "PNG")


@functools.cache
def mask(number):
    """Shows its file's number, as the count of foreground rows."""
    return encoded(np.uint8(np.arange(8) < number)[:, None].repeat(8, 1), "PNG")


def make(root, *templates):
    """Three files for each template, with 1, 2 and 3 for the `#`."""
    for seed, template in enumerate(templates):
        for n in (1, 2, 3):
            is_mask = any(word in template for word in MASK_WORDS)
            content = mask(n) if is_mask else picture(3 * seed + n)
            write(root / template.replace("#", str(n)), DICOM if ".dcm" in template else content)
    return root


def config(name, root, **data):
    values = {"path": str(root), "val_fraction": 0.0, "image_size": 8} | data
    values |= {"num_classes": 2} if name == "segment" else {}
    return nlnet.config.load(name, {f"data.{key}": value for key, value in values.items()})


def outline(catalog):
    """The sizes of train, val and test, and the number of unused images."""
    return [
        *(len(catalog.splits.get(s, ())) for s in ("train", "val", "test")),
        len(catalog.unused),
    ]


def pasted(name, root):
    """The catalog that each line of settings in the refusal gives."""
    with pytest.raises(UserError) as refusal:
        read_catalog(config(name, root))
    lines = [line for line in str(refusal.value).splitlines() if line.startswith("  --config")]
    options = [[word.removeprefix("--config.data.") for word in shlex.split(x)] for x in lines]
    settings = [dict(option.split("=", 1) for option in each) for each in options]
    return [read_catalog(config(name, root, **each)) for each in settings]


def assert_paired(catalog):
    for examples in catalog.splits.values():
        for i in range(len(examples)):
            rows = examples.target(i)[:, 0].sum()
            assert f"n{rows}" in "/".join(examples.name(i).split("/")[-2:])


def classes_in(*folders):
    return [f"{folder}/{name}/#.png" for folder in folders for name in ("cat", "dog")]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (classes_in("x/x"), [6, 0, 0, 0]),
        (classes_in("pets/train", "pets/valid"), [6, 6, 0, 0]),
        (
            [*classes_in("seg_train/seg_train", "seg_test/seg_test"), "seg_pred/p/#.png"],
            [6, 0, 6, 3],
        ),
        ([f"{name}/day{n}/#.png" for name in ("cat", "dog") for n in (1, 2)], [12, 0, 0, 0]),
        (classes_in("train", "eval"), [6, 6, 0, 0]),
        ([*classes_in("TrainingSet", "test_set"), "single/#.png"], [6, 0, 6, 3]),
        ([*classes_in("train", "val"), "test/images/#.png", "logo#.png"], [6, 6, 0, 6]),
        (["train/cat/test/#.png", "train/dog/a/#.png", "val/cat/train/#.png"], [6, 3, 0, 0]),
        ([*classes_in("train", "val"), "runs/a/#.png", "runs/b/#.png"], [6, 6, 0, 6]),
        (["cat/#.png", "dog/#.png", "dog/#_mask.png"], [6, 0, 0, 3]),
    ],
)
def test_class_layouts_that_need_no_setting(files, expected, tmp_path):
    first = config("classify", make(tmp_path, *files))
    catalog = read_catalog(first)
    assert (catalog.class_names, outline(catalog)) == (("cat", "dog"), expected)
    stored = nlnet.config.override(first, catalog.settings)
    again = open_source(stored, open_source(first).manifest, catalog.class_names)
    assert (outline(again), again.changes) == (expected, "")


@pytest.mark.parametrize(
    ("files", "readings"),
    [
        (
            ["bus/#.png", "car/#.png", "train/steam/#.png", "train/diesel/#.png"],
            [("diesel steam", [6, 0, 0, 6]), ("bus car train", [12, 0, 0, 0])],
        ),
        (
            classes_in("train", "eval", "Bob's extra, [1]"),
            [("cat dog", [6, 6, 0, 6]), ("cat dog", [12, 6, 0, 0])],
        ),
        ([*classes_in("train"), "val/images/#.png"], [("cat dog", [6, 0, 0, 3])]),
        (["cat/#.png", "dog/#.png", "tumour/#.dcm"], [("cat dog", [6, 0, 0, 3])]),
        (
            ["cat/#.png", "dog/#.png", *classes_in("pets")],
            [("cat dog", [6, 0, 0, 6]), ("cat dog pets", [12, 0, 0, 0])],
        ),
        (
            [f"{name}/{split}/#.png" for name in ("cat", "dog") for split in ("train", "test")],
            [("cat dog", [6, 0, 6, 0]), ("cat dog", [12, 0, 0, 0])],
        ),
        (
            classes_in("colour", "grey"),
            [("colour grey", [12, 0, 0, 0]), ("cat dog", [12, 0, 0, 0]), ("cat dog", [6, 0, 0, 6])],
        ),
        ([*classes_in("ann", "bob"), "cy/cat/#.png"], [("cat dog", [15, 0, 0, 0])]),
        ([*classes_in("data/train", "data/val"), "docs/#.png"], [("cat dog", [6, 6, 0, 3])]),
        (classes_in("trainval", "test"), [("cat dog", [6, 0, 6, 0])]),
        (["train/#.png", "test1/#.png"], [("test1 train", [6, 0, 0, 0])]),
    ],
)
def test_class_layouts_with_several_readings(files, readings, tmp_path):
    found = pasted("classify", make(tmp_path, *files))
    found = [(" ".join(catalog.class_names), outline(catalog)) for catalog in found]
    assert all(reading in found for reading in readings), found


def pairs(images, masks, *splits):
    return [each.replace("@", split) for split in splits or [""] for each in (images, masks)]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (pairs("x/x/images/n#.png", "x/x/masks/n#.png"), [3, 0, 0, 0]),
        (pairs("@/n#.jpg", "@/n#_mask.png", "train", "valid"), [3, 3, 0, 0]),
        (pairs("@/n#.tif", "@/n#_mask.tif", "a/b", "test_tube"), [6, 0, 0, 0]),
        (pairs("@_images/n#.png", "@_masks/n#.png", "train", "val"), [3, 3, 0, 0]),
        ([*pairs("imagesTr/n#_0000.png", "labelsTr/n#.png"), "imagesTs/#.png"], [3, 0, 0, 3]),
        (pairs("@/images/n#.png", "@/masks/n#.png", "train", "eval"), [3, 3, 0, 0]),
        (
            pairs("images/@/n#.png", "masks/@/n#.png", "train", "val")
            + pairs("test/images/n#.png", "test/masks/n#.png"),
            [3, 3, 3, 0],
        ),
        ([*pairs("images/n#.png", "masks/n#.png"), "overlays/n#.png"], [3, 0, 0, 3]),
        (
            [*pairs("JPEGImages/n#.jpg", "SegmentationClass/n#.png"), "SegmentationObject/n#.png"],
            [3, 0, 0, 3],
        ),
    ],
)
def test_mask_layouts_that_need_no_setting(files, expected, tmp_path):
    first = config("segment", make(tmp_path, *files))
    catalog = read_catalog(first)
    assert outline(catalog) == expected
    assert_paired(catalog)
    stored = nlnet.config.override(first, catalog.settings)
    again = open_source(stored, open_source(first).manifest, catalog.class_names)
    assert (outline(again), again.changes) == (expected, "")


@pytest.mark.parametrize(
    ("files", "readings"),
    [
        (
            [
                *pairs(
                    "left/@/town/n#_left.png", "fine/@/town/n#_fine_labelIds.png", "train", "val"
                ),
                "fine/train/town/n#_fine_labelColors.png",
            ],
            [[3, 3, 0, 3]],
        ),
        (
            ["t/images/n#_t.tif", "t/mask/n#_t_mask.gif", "t/1st_manual/n#_manual1.gif"],
            [[3, 0, 0, 3], [3, 0, 0, 3]],
        ),
        (["images/n#.png", "masks/n#.png", "gt/n#.png"], [[3, 0, 0, 3], [3, 0, 0, 3]]),
        (pairs("@/n#.png", "@gt/n#.png", "train", "val"), [[3, 3, 0, 0]]),
        (["part1/x-n#.png", "part2/x-n#0.png", "gt/y-n#.png", "gt/y-n#0.png"], [[6, 0, 0, 0]]),
        (pairs("images/n#.jpg", "notes/trimaps/n#.png"), [[3, 0, 0, 0]]),
        (pairs("case_n#/scan.png", "case_n#/label.png"), [[3, 0, 0, 0]]),
        (pairs("it's [1]/n#_sat.png", "it's [1]/n#_mask.png"), [[3, 0, 0, 0]]),
        (pairs("@/images/n#.png", "@/masks/n#.png", "north", "south"), [[6, 0, 0, 0]]),
        (
            ["imagesTr/n#_0000.png", "imagesTr/n#_0001.png", "labelsTr/n#.png"],
            [[3, 0, 0, 3], [3, 0, 0, 3]],
        ),
    ],
)
def test_mask_layouts_whose_refusal_names_the_patterns(files, readings, tmp_path):
    found = pasted("segment", make(tmp_path, *files))
    assert [outline(catalog) for catalog in found][: len(readings)] == readings
    for catalog in found:
        assert_paired(catalog)


def test_the_field_of_view_is_not_the_first_choice(tmp_path):
    make(tmp_path, "images/n#.png", "manual/n#.png")
    for n in (1, 2, 3):
        write(tmp_path / f"mask/n{n}.png", 255 * np.uint8(np.arange(8) < 7)[:, None].repeat(8, 1))
    assert_paired(pasted("segment", tmp_path)[0])


def test_masks_whose_names_say_nothing_get_no_patterns(tmp_path):
    assert pasted("segment", make(tmp_path, "images/n#.png", "masks/task-4#.png")) == []


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("a", ["a/1.JPG", "a/b/2.png"]),
        ("*/*.jpg", ["a/1.JPG"]),
        ("**/[2-4].png", ["a/b/2.png", "c [1]/3.png", "c 1/4.png"]),
        ("c [1]/*", ["c [1]/3.png"]),
        ("{a/b,c 1}/?.{png,gif}", ["a/b/2.png", "c 1/4.png"]),
    ],
)
def test_patterns(text, matches):
    assert [*Pattern(text, ["a/1.JPG", "a/b/2.png", "c [1]/3.png", "c 1/4.png"]).matches] == matches


def test_patterns_in_a_bucket_and_for_other_data(tmp_path, monkeypatch):
    make(tmp_path / "own", *pairs("x/@/n#_a.png", "y/n#_gt.png", "train"))
    run = config("segment", tmp_path / "own", images="x/**/*_a.png", masks="y/*_gt.png")
    plain = make(tmp_path / "plain", *pairs("images/@n#.png", "masks/@n#.png", "a", "b"))
    assert len(open_evaluation(run, tmp_path / "own", ("0", "1"), 3)) == 3
    assert len(open_evaluation(run, plain, ("0", "1"), 3)) == 6
    buckets.mount(monkeypatch, "fsspec")
    remote = f"{buckets.PREFIX}{tmp_path}"
    assert_paired(read_catalog(nlnet.config.override(run, {"data.path": f"{remote}/own"})))


def test_one_of_the_two_patterns_may_be_enough(tmp_path):
    make(tmp_path, "images/n#.png", "masks/n#.png", "gt/n#.png")
    assert sorted(read_catalog(config("segment", tmp_path, masks="gt")).unused) == [
        str(tmp_path / f"masks/n{n}.png") for n in (1, 2, 3)
    ]


def test_a_run_of_format_1_keeps_its_reading(tmp_path):
    photos = make(tmp_path / "photos", *classes_in("train", "eval"))
    assert outline(open_source(config("classify", photos), None, ("cat", "dog"), 3)) == [6, 0, 0, 6]
    masks = make(tmp_path / "masks", "images/n#.png", "masks/n#.png", "gt/n#.png")
    assert outline(open_source(config("segment", masks), None, ("0", "1"), 3)) == [3, 0, 0, 3]


@pytest.mark.parametrize("layout", [("images/n#.png", "gt/n#.png"), ("a/n#.png", "a/n#_mask.png")])
def test_a_run_keeps_its_masks_when_others_are_added(layout, tmp_path):
    first = open_source(run := config("segment", make(tmp_path, *layout)))
    make(tmp_path, "images/n#.png", "masks/n#.png")
    stored = nlnet.config.override(run, first.settings)
    again = open_source(stored, first.manifest, first.class_names)
    assert again.changes == "" and str(tmp_path / "masks/n1.png") in again.unused


def test_a_class_called_valid_is_no_split(tmp_path):
    make(tmp_path, "valid/#.png", "invalid/#.png")
    assert outline(read_catalog(config("classify", tmp_path, val_fraction=0.001))) == [4, 2, 0, 0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,label\n1,a\n2,a\n3,a\nx1,b\nx2,b\nx3,b", None),
        ("file,label\n1,up\n2,up\n3,down\nx1,up\nx2,down\nx3,up", [("a", "b"), ("down", "up")]),
    ],
)
def test_a_csv_file_that_contradicts_the_folders_is_a_second_reading(text, expected, tmp_path):
    write(
        make(tmp_path, "a/#.png", "b/x#.png") / "labels.csv",
        text.replace(",", ".png,").replace("file.png", "file").encode(),
    )
    if expected:
        assert [each.class_names for each in pasted("classify", tmp_path)] == expected
    else:
        assert read_catalog(config("classify", tmp_path)).settings["data.layout"] == "folders"


@pytest.mark.parametrize(
    ("text", "is_rival"),
    [
        ("file,label,class\n1,u,1\n2,v,2\nx1,v,2", True),
        ("file,label\n1,bénin\n2,malin\nx1,malin", True),
        ("file,label,patient\n1,é,p\n2,é,q\nx1,b,q", True),
        ("file,dx,sex\n1,u,f\n2,v,m\nx1,v,f", True),
        ("file,grade,site\n1,0,1\n2,1,2\nx1,1,1", True),
        ("file,label\n1,é\n2,é\nx1,b", False),
        ("file,kind,author\n1,a,Al\n2,a,Bo\nx1,b,Al", False),
        ("file,width,height\n1,640,480\n2,800,600\nx1,640,600", False),
    ],
)
def test_a_csv_file_that_cannot_be_read_unaided_may_be_a_second_reading(text, is_rival, tmp_path):
    write(make(tmp_path, "a/#.png", "b/x#.png") / "a.csv", text.encode("cp1252"))
    if is_rival:
        with pytest.raises(UserError, match="more than one way"):
            read_catalog(config("classify", tmp_path))
    else:
        assert read_catalog(config("classify", tmp_path)).class_names == ("a", "b")


def test_the_lists_of_an_export_give_its_splits_and_must_cover_its_masks(tmp_path):
    make(tmp_path, "JPEGImages/n#.jpg", "SegmentationClass/n#.png")
    write(tmp_path / "ImageSets/Segmentation/Train.txt", b"n1")
    write(tmp_path / "ImageSets/Segmentation/Validation.txt", b"n2")
    assert [outline(each) for each in pasted("segment", tmp_path)] == [[1, 1, 0, 2]]
    write(tmp_path / "ImageSets/Segmentation/default.txt", b"n3")
    assert outline(read_catalog(config("segment", tmp_path))) == [2, 1, 0, 0]


def write_lists(folder, **lists):
    for name, lines in lists.items():
        write(folder / f"{name}.txt", lines.encode())


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train": "n1\nn2", "val": "n3"}, [2, 1, 0, 0]),
        (
            {"train_list": "images/n1.png masks/n1.png", "valid": r"C:\x\images\n3.jpg"},
            [1, 1, 0, 2],
        ),
        ({"trainval": "n1 7\nn2 7", "test": "n3 7"}, [2, 0, 1, 0]),
        ({"val": "n3.png", "test": "n3.png\nn2.png\ngone.png"}, [1, 1, 1, 0]),
        ({"train": "n1", "test_notes": "Looks fine"}, [3, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize(("folder", "settings"), [("", {}), ("lists", {"masks": "masks"})])
def test_lists_give_the_splits(lists, expected, folder, settings, tmp_path):
    run = config("segment", make(tmp_path, "images/n#.png", "masks/n#.png"), **settings)
    earlier = open_source(run)
    write_lists(tmp_path / folder, **lists)
    catalog = read_catalog(run)
    assert outline(catalog) == expected
    assert "val" not in catalog.splits or catalog.splits["val"].name(0).endswith("n3.png")
    for source in (earlier, open_source(run)):
        stored = nlnet.config.override(run, source.settings)
        again = open_source(stored, source.manifest, source.class_names)
        assert (outline(again), again.changes) == (outline(source), "")


def test_lines_do_not_name_their_namesakes_in_other_folders(tmp_path):
    make(tmp_path, *classes_in("train"), "test/#.png", "train/cat/a (#).png")
    write_lists(tmp_path, val="train/cat/a (1).png 0\ndog/2\ndog/a (2)", test="1.png")
    assert outline(read_catalog(config("classify", tmp_path))) == [7, 2, 0, 3]


def test_a_list_about_a_folder_that_is_not_read_is_not_used(tmp_path):
    write_lists(make(tmp_path, *classes_in("train"), "val/images/#.png"), val="1.png cat")
    assert [outline(each) for each in pasted("classify", tmp_path)] == [[6, 0, 0, 3]]


def test_lists_split_class_folders_too(tmp_path):
    run = config("classify", make(tmp_path, *classes_in("images")))
    write_lists(tmp_path / "meta", train="cat/1\ncat/2\ndog/1", val="cat/3\ndog/3")
    first = open_source(run)
    assert first.unused == {str(tmp_path / "images/dog/2.png"): "in no split's list"}
    again = open_source(nlnet.config.override(run, first.settings), first.manifest, ("cat", "dog"))
    assert outline(first) == outline(again) == [3, 2, 0, 1]


@pytest.mark.parametrize(
    "lists", [{"train": "n1\nn2", "val": "n2"}, {"a/val": "n1", "b/val": "n2"}]
)
def test_lists_that_disagree_are_refused(lists, tmp_path):
    write_lists(make(tmp_path, "a/n#.png", "b/x#.png"), **lists)
    assert [outline(each) for each in pasted("classify", tmp_path)] == [[6, 0, 0, 0]]


@pytest.mark.parametrize(("images", "masks"), [("a", "a"), ("images", "masks")])
def test_the_masks_of_an_images_objects_are_united(images, masks, tmp_path):
    run = config("segment", make(tmp_path, f"{images}/n#.png", f"{masks}/n#_mask.png"))
    rows = np.arange(8)[:, None].repeat(8, 1)
    write(tmp_path / masks / "n3_mask_1.png", np.uint8(rows == 5))
    write(tmp_path / masks / "n3_mask_2.png", np.uint8(rows == 7))
    catalog = read_catalog(run)
    assert outline(catalog) == [3, 0, 0, 0]
    assert catalog.splits["train"].target(2)[:, 0].tolist() == [1, 1, 1, 0, 0, 1, 0, 1]
    for other, message in ((rows < 4, "the same object"), (rows * 20, "cannot be united")):
        write(tmp_path / masks / "n3_mask_2.png", np.uint8(other))
        with pytest.raises(UserError, match=message):
            read_catalog(run)


def test_a_choice_among_masks_says_what_it_leaves_out(tmp_path):
    make(tmp_path, "images/n#.png", "masks/n#.png", "gt/n#.png")
    with pytest.raises(UserError, match="leaving 3 other images or masks unused"):
        read_catalog(config("segment", tmp_path))


@pytest.mark.parametrize("folder", ["masks", "images", "labels"])
def test_a_run_that_cannot_follow_a_renamed_folder_says_so(folder, tmp_path):
    make(tmp_path, "images/n#.png")
    if folder == "masks":
        run = config("segment", make(tmp_path, "masks/n#.png"), images="images", masks="masks")
    else:
        write(tmp_path / "data.yaml", b"train: images\nnames: [leaf]")
        write_lists(tmp_path / "labels", n1="0 0 0 1 0 1 1")
        run = config("segment", tmp_path)
    first = open_source(run)
    (tmp_path / folder).rename(tmp_path / "other")
    with pytest.raises(UserError, match="give it its old name and place back"):
        open_source(nlnet.config.override(run, first.settings), first.manifest, first.class_names)


def test_the_summary_gives_the_reasons(tmp_path):
    make(tmp_path, *classes_in("train", "val"), "test/#.png", "logo.png")
    assert read_catalog(config("classify", tmp_path)).summary == (
        "Examples: 6 train, 6 val. Images left unused: 4 "
        "(1 outside the layout; 3 test images without labels)."
    )


@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.99])
def test_each_class_is_on_both_sides_with_the_fewest_changes(fraction, tmp_path):
    make(tmp_path, *(f"{name}/#.png" for name in "abcdef"))
    hashed = {
        f"{c}/{n}.png" for c in "abcdef" for n in "123" if is_held_out(f"{c}/{n}.png", fraction)
    }
    val = read_catalog(config("classify", tmp_path, val_fraction=fraction)).splits["val"]
    held_out = {os.path.relpath(val.name(i), tmp_path) for i in range(len(val))}
    for name in "abcdef":
        before, after = ({each for each in side if each[0] == name} for side in (hashed, held_out))
        assert len(after) in (1, 2)
        assert len(before ^ after) == (len(before) in (0, 3))
    if fraction == 0.3:
        plain = read_catalog(config("classify", tmp_path, val_fraction=fraction, stratify=False))
        assert len(plain.splits["val"]) == len(hashed) != len(held_out)


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_tiny_sets_of_masks_and_arrays_have_both_sides(fraction, tmp_path):
    make(tmp_path / "pairs", *pairs("images/n#.png", "masks/n#.png"))
    np.savez(tmp_path / "a.npz", images=noise(4, 8, channels=8), labels=[0, 0, 1, 1])
    assert min(
        outline(read_catalog(config("segment", tmp_path / "pairs", val_fraction=fraction)))[:2]
    )
    arrays = read_catalog(config("classify", tmp_path / "a.npz", val_fraction=fraction))
    assert [[each.target(0), each.target(1)] for each in arrays.splits.values()] == [[0, 1]] * 2


def test_other_labels_give_another_digest(tmp_path):
    before = open_source(config("classify", make(tmp_path, "a/#.png", "b/x#.png"))).manifest
    (tmp_path / "a/1.png").rename(tmp_path / "b/1.png")
    assert open_source(config("classify", tmp_path)).manifest.digest("train") != before.digest(
        "train"
    )


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_damaged_training_pair_does_not_block_scoring(has_manifest, tmp_path):
    run = config(
        "segment", make(tmp_path, *pairs("@/images/n#.png", "@/masks/n#.png", "train", "val"))
    )
    manifest = open_source(run).manifest if has_manifest else None
    write(tmp_path / "train/masks/n1.png")
    write(tmp_path / "train/masks/n2.gif", mask(2))
    assert len(open_source(run, manifest, ("0", "1"), 3, training=False).splits["val"]) == 3

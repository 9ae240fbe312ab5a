import os
import shlex
import unicodedata

import pytest

import nlnet.data
from nlnet.errors import UserError
from tests.data.helpers import configure, flat, scored, write

LINES = [("a", "cat", "train"), ("b", "dog", "train"), ("c", "cat", "val"), ("d", "dog", "test")]
RIGHT = {f"pics/{name}.png": (label, split) for name, label, split in LINES}


def make(root, text, files=tuple(RIGHT)):
    for number, name in enumerate(files):
        write(root / name, flat(number))
    write(root / "labels.csv", text if isinstance(text, bytes) else text.encode())
    return root


def read(root, **data):
    """Each image's label and split."""
    catalog = nlnet.data.read_catalog(configure(path=root, **{"labels": "labels.csv"} | data))
    return {
        os.path.relpath(each.name(i), root): (catalog.class_names[each.target(i)], split)
        for split, each in catalog.splits.items()
        for i in range(len(each))
    }


def labels(root, **data):
    return {name: label for name, (label, _) in read(root, **data).items()}


def table(header, pattern, end="\n"):
    return header + end + "".join(pattern.format(*line) + end for line in LINES)


@pytest.mark.parametrize(
    "text",
    [
        table("file,label,split", "pics/{}.png,{},{}"),
        table("\ufeffFile Name;Class;Set;;", "{};{};{};;\r\n;;;;", "\r\n"),
        table("Pets, by hand\n\nimage\tanimal\tpart", ' {}.PNG \t"{}"\t{}'),
        table("sep=;\npath;label;split;note", r"C:\Users\me\pics\{}.png;{};{};a, b, c"),
        table(",x,y,z", "7,/home/me/pics/{}.png,{},{}").replace("7", "", 4),
        table("", "./pics/{},{},{}"),
        table("split,label,file,age", "{2},{1},{0},3", "\r") + "split,label,file,age\rd,,d,\r",
    ],
)
def test_the_result_is_the_same_however_the_table_was_saved(tmp_path, text):
    assert read(make(tmp_path, text)) == RIGHT


def test_numbers_match_files_and_labels_whatever_a_spreadsheet_did_to_them(tmp_path):
    make(
        tmp_path, "id,y\n7,10.0\n0.0,2.0\n002,2\n1,1E+01\n", ["007.png", "0.png", "2.png", "1.png"]
    )
    assert labels(tmp_path) == {"007.png": "10", "0.png": "2", "2.png": "2", "1.png": "10"}
    config = configure(path=tmp_path, labels="labels.csv")
    assert nlnet.data.read_catalog(config).class_names == ("2", "10")


def test_a_counter_is_not_taken_for_the_files(tmp_path):
    make(tmp_path, ",id,label\n0,1,a\n1,0,b\n", ["0.png", "1.png"])
    assert labels(tmp_path) == {"1.png": "a", "0.png": "b"}


def test_other_data_is_scored_with_the_runs_classes(tmp_path):
    make(tmp_path, ",Image,Name,Notes\n0,b,dog,\n1,a,cat,blurred\n2,c,cat,blurred\n")
    config = configure(path="gone", labels="old.csv", label_column="kind")
    for path in (tmp_path, tmp_path / "labels.csv"):
        split = nlnet.data.open_evaluation(config, path, ("dog", "emu", "cat"), 3)
        assert [label for _, label in scored(split)] == [2, 0, 2]


def test_accents_match_in_either_form(tmp_path):
    apart = unicodedata.normalize("NFD", "é")
    make(tmp_path, f"f,l\né,é\nb,{apart}\nc,x\n", [f"{apart}.png", "b.png", "c.png"])
    assert labels(tmp_path) == {f"{apart}.png": "é", "b.png": "é", "c.png": "x"}


def test_images_without_a_label_are_left_out_and_repeated_lines_count_once(tmp_path):
    make(tmp_path, "file,label\na,cat\nb,dog\na.png,cat\nc,\n")
    assert labels(tmp_path) == {"pics/a.png": "cat", "pics/b.png": "dog"}


def test_split_folders_hold_and_the_split_tells_namesakes_apart(tmp_path):
    files = ["train/1.png", "train/2.png", "val/1.png"]
    right = dict(zip(files, [("a", "train"), ("b", "train"), ("b", "val")], strict=True))
    assert read(make(tmp_path, "f,l\ntrain/1,a\ntrain/2,b\nval/1,b\n", files)) == right
    assert read(make(tmp_path, "f,l,is_valid\n1,a,False\n2,b,False\n1,b,True\n", files)) == right
    with pytest.raises(UserError, match="'1' fits 2 images"):
        read(make(tmp_path, "f,l\n1,a\n2,b\n", files))
    with pytest.raises(UserError, match="line 3: There is no image 'val/2"):
        read(make(tmp_path, "f,l\ntrain/1.png,a\nval/2.png,b\n", files))


def test_a_pattern_takes_a_file_for_each_split(tmp_path):
    make(tmp_path, "")
    for split in ("train", "val", "test"):
        lines = "".join(f"{name},{label}\n" for name, label, own in LINES if own == split)
        write(tmp_path / f"lists/{split}.csv", f"file,label\n{lines}".encode())
    assert read(tmp_path, labels="lists/*.csv") == RIGHT
    write(tmp_path / "lists/all.csv")
    with pytest.raises(UserError, match="named after a split") as error:
        read(tmp_path, labels="lists/*.csv")
    [flag] = shlex.split(str(error.value).splitlines()[2])
    assert read(tmp_path, labels=flag.partition("=")[2]) == RIGHT


def test_a_competitions_download_needs_no_setting(tmp_path):
    files = [f"{split}/{n}.png" for split in ("train", "test") for n in (1, 2)]
    make(tmp_path, "id,age,label\n1,3,a\n2,4,b\n", files)
    (tmp_path / "labels.csv").rename(tmp_path / "train.csv")
    write(tmp_path / "test.csv", b"id,age\n1,5\n2,6\n")
    write(tmp_path / "sample_submission.csv", b"id,label\n1,a\n2,a\n")
    assert labels(tmp_path, labels="") == {"train/1.png": "a", "train/2.png": "b"}


def test_a_file_in_each_split_folder_may_have_a_column_for_each_class(tmp_path):
    for split in ("train", "valid"):
        make(tmp_path / split, "filename, cat, dog\n1.png, 0, 1\n2.png, 1, 0", ["1.png", "2.png"])
    assert read(tmp_path, labels="") == {
        f"{folder}/{n}.png": (label, split)
        for folder, split in (("train", "train"), ("valid", "val"))
        for n, label in ((1, "dog"), (2, "cat"))
    }


def test_measurements_are_no_classes(tmp_path):
    lines = "".join(f"{n},{n / 7}\n" for n in range(12))
    with pytest.raises(UserError, match="measurements"):
        read(make(tmp_path, f"file,target\n{lines}", [f"{n}.png" for n in range(12)]))


def test_the_automatic_split_keeps_groups_whole(tmp_path):
    lines = "".join(f"{n},{'ab'[n % 2]},p{n // 4}\n" for n in range(40))
    make(tmp_path, "file,label,Patient ID\n" + lines, [f"{n}.png" for n in range(40)])
    sides = {(int(name[:-4]) // 4, split) for name, (_, split) in read(tmp_path).items()}
    assert len(sides) == 10 and {split for _, split in sides} == {"train", "val"}


def test_ambiguous_columns_are_listed_with_settings_that_work(tmp_path):
    make(tmp_path, table("file,the animal,coat", "{0},{1},{1}s"))
    with pytest.raises(UserError, match=r"(?s)the animal \(cat, dog\).*coat") as error:
        read(tmp_path)
    [flag] = shlex.split(str(error.value).splitlines()[2])
    assert flag == "--config.data.label_column=the animal"
    assert labels(tmp_path, label_column="the animal")["pics/b.png"] == "dog"


@pytest.mark.parametrize(
    "names", [("tumor", "no tumor"), ("sea lion", "sea otter"), ("train", "bus"), ("a, b", "None")]
)
def test_ordinary_names_are_no_lists_or_splits(tmp_path, names):
    make(tmp_path, 'file,kind\na,"{0}"\nb,"{1}"\nc,"{0}"\n'.format(*names))
    assert list(map(labels(tmp_path).get, RIGHT)) == [*names, names[0], None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\nzz,cat\na,cat\nb,dog\n", "line 2: There is no image 'zz'"),
        ("file,label\na,cat\nb,dog\na,dog\n", "line 4: .* label 'dog' here, and 'cat' in"),
        ("file,label\na,cat\nb,dog\nc,cat,dog\n", "line 4: It has more cells"),
        ('file,label\na,cat\nb,"dog\nc,cat\n', "quote"),
        ("file,label\na,cat\nb,dog\nc,Cat\n", "Spell it one way"),
        ("file,label\na,cat\nb,dog\nc,cat dog\n", "lists of labels, such as 'cat dog'"),
        ("file,label\na,cat|x\nb,dog|y\n", "lists of labels"),
        ("file,cat,dog\na,1,0\nb,0,1\nc,1,1\n", "exactly one 1"),
        ("file,label,split\na,cat,train\nb,dog,train\nc,cat,tran\n", "line 4: Its split is 'tran'"),
        (table("file,label,split,patient", "{},{},{},7"), "group '7' is in train .* and in val"),
        (table("file,label,patient,scene", "{},{},{},7"), "group_column=scene"),
        ("file,label\na,cat\nb,dog\nc,#REF!\n", "spreadsheet's error"),
        ("file,label\nx,cat\n", "no cell names an image"),
        ("file,label\na,caf\xe9\n".encode("latin-1"), r"not UTF-8 text \(line 2\)"),
    ],
)
def test_what_cannot_be_read_as_one_label_an_image_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(make(tmp_path, text))

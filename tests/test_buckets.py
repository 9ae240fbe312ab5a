"""Runs, data and outputs in buckets, through both of etils's back ends."""

import shutil
import zipfile

import numpy as np
import pytest
from etils.epath import backend

from nlnet.errors import UserError
from nlnet.runs import storage
from tests import buckets


@pytest.fixture(params=["tensorflow", "fsspec"])
def bucket(request, tmp_path, monkeypatch):
    """The address of tmp_path as a bucket."""
    buckets.mount(monkeypatch, request.param)
    return f"{buckets.PREFIX}{tmp_path}"


def test_appending_keeps_what_is_there(bucket, tmp_path):
    for line in ("één\n", "two\n"):
        with (storage.as_path(bucket) / "log").open("a") as file:
            file.write(line)
    assert (tmp_path / "log").read_bytes() == "één\ntwo\n".encode()
    assert (storage.as_path(bucket) / "log").read_text() == "één\ntwo\n"


def test_a_failed_write_leaves_the_old_file(bucket, tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyError), storage.replacing(storage.as_path(bucket) / "file") as file:
        file.write(b"new")
        raise KeyError
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_files_can_seek(bucket):
    path = storage.as_path(bucket) / "arrays.npz"
    with storage.replacing(path) as file:
        np.savez(file, first=np.arange(5000), second=np.arange(3))
    with path.open("rb") as file:
        assert np.load(file)["second"].tolist() == [0, 1, 2]
    path.write_bytes(b"PK")
    with path.open("rb") as file, pytest.raises(zipfile.BadZipFile):
        zipfile.ZipFile(file)


def test_listings_are_complete_and_current(bucket, tmp_path):
    top = storage.as_path(bucket)
    (top / "empty").mkdir(parents=True, exist_ok=True)
    assert list((top / "empty").iterdir()) == []
    shutil.rmtree(tmp_path / "empty", ignore_errors=True)
    (tmp_path / "st. bernard").mkdir()
    for name in ("a.jpg", "b"):  # The second comes from another process, after a listing.
        (tmp_path / "st. bernard" / name).touch()
        assert (top / "st. bernard" / name).exists()
        listing = [(str(folder), inner, sorted(files)) for folder, inner, files in top.walk()]
    assert listing == [(bucket, ["st. bernard"], []), (f"{bucket}/st. bernard", [], ["a.jpg", "b"])]
    assert list(top.iterdir()) == [top / "st. bernard"]


def test_failures_are_os_errors(bucket, monkeypatch):
    path = storage.as_path(bucket) / "file"
    with pytest.raises(FileNotFoundError):
        path.read_bytes()

    def deny(*arguments):
        raise RuntimeError("no access")

    for each in (backend.tf_backend, backend.fsspec_backend):
        monkeypatch.setattr(each, "exists", deny)
    for operation in (path.exists, path.is_dir, path.iterdir):
        with pytest.raises(OSError, match="file: no access"):
            operation()


def test_the_missing_package_is_named(tmp_path, monkeypatch):
    def missing(path):
        raise ImportError("Please install gcsfs")

    buckets.mount(monkeypatch, "fsspec")
    monkeypatch.setattr(backend.fsspec_backend, "fs", missing)
    with pytest.raises(UserError, match=r"pip install '\.\[gcs\]'"):
        storage.as_path(f"{buckets.PREFIX}{tmp_path}").exists()


def test_other_addresses_are_refused():
    with pytest.raises(UserError, match="gs://"):
        storage.as_path("ftp://example/run")

"""A bucket in a local folder, behind either of etils's back ends.

Its scheme is `file://`, which TensorFlow's C++ code reads too. So no path can reach a real bucket,
while `open`, `os` and `pathlib` fail on these paths just as they do on `gs://`.
"""

import os
import shutil
from pathlib import Path

import fsspec
from etils.epath import backend, gpath, register

PREFIX = "file://bucket"


class ObjectStore(fsspec.AbstractFileSystem):
    """Has gcsfs's habits: cached listings, no appending, and no folders without objects."""

    cachable = False
    protocol = "objects"

    @classmethod
    def _strip_protocol(cls, path):
        return os.fspath(path).removeprefix("file://").rstrip("/")

    def _local(self, path):
        return Path(self._strip_protocol(path).removeprefix("bucket"))

    def _describe(self, path):
        name, local = self._strip_protocol(path), self._local(path)
        if local.is_file():
            return {"name": name, "type": "file", "size": local.stat().st_size}
        if any(files for _, _, files in os.walk(local)):
            return {"name": name, "type": "directory", "size": 0}
        return None

    def info(self, path, **options):
        cached = self.dircache.get(self._parent(path))
        entries = [self._describe(path)] if cached is None else cached
        for entry in entries:
            if entry and entry["name"] == self._strip_protocol(path):
                return entry
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **options):
        path = self._strip_protocol(path)
        if path not in self.dircache:
            own = self.info(path)  # listed too, as for a folder made in Google's console
            names = sorted(os.listdir(self._local(path))) if own["type"] == "directory" else []
            inside = [self._describe(f"{path}/{name}") for name in names]
            self.dircache[path] = [own, *filter(None, inside)]
        return [entry if detail else entry["name"] for entry in self.dircache[path]]

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _open(self, path, mode="rb", **options):
        if "r" not in mode:
            self._local(path).parent.mkdir(parents=True, exist_ok=True)
        return self._local(path).open(mode.replace("a", "w"))

    def cp_file(self, path1, path2, **options):
        shutil.copyfile(self._local(path1), self._local(path2))

    def _rm(self, path):
        if not self._local(path).is_dir():
            self._local(path).unlink()


def mount(patch, through):
    """Makes PREFIX + a local path a bucket's path. `through` is "tensorflow" or "fsspec"."""
    patch.setattr(gpath, "_URI_PREFIXES", ("file://",))
    patch.setattr(gpath, "_URI_SCHEMES", {"file"})
    patch.setitem(gpath._URI_MAP_ROOT, "file://", "/file/")
    patch.setitem(gpath._PREFIX_TO_BACKEND, "file", backend.fsspec_backend)
    patch.setitem(register._URI_PREFIXES_TO_CLS, "file://", gpath.PosixGPath)
    patch.setattr(gpath, "_is_tf_installed", lambda: through == "tensorflow")
    if through == "fsspec":
        store, local = ObjectStore(), fsspec.filesystem("file")
        patch.setattr(backend.fsspec_backend, "fs", lambda p: store if "://" in str(p) else local)
        return

    def list_with_slashes(path, plain=backend.tf_backend.listdir):
        folder = Path(path.removeprefix(PREFIX))
        return [name + "/" * (folder / name).is_dir() for name in plain(path)]

    patch.setattr(backend.tf_backend, "listdir", list_with_slashes)  # as Cloud Storage's does

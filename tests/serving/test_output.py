import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nlnet.errors import UserError
from nlnet.serving.output import Output
from tests.serving.runs import contents


def write(folder, files, command="predict"):
    with Output(folder, command).staging() as stage:
        for name, content in files.items():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_bytes(content)


def test_a_second_run_replaces_its_own_files_and_leaves_all_others(tmp_path):
    out = tmp_path / "new" / "out"
    write(out, {"a": b"1", "inner/b": b"1"})
    (out / "notes").write_bytes(b"mine")
    write(out, {"inner/b": b"2"})
    found = contents(out)
    del found[".nlnet-predict"]
    assert found == {"a": b"1", "inner/b": b"2", "notes": b"mine"}


def test_a_failure_changes_nothing(tmp_path):
    write(tmp_path, {"a": b"1"})
    before = sorted(tmp_path.iterdir()), contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), Output(tmp_path, "predict").staging() as stage:
        (stage / "a").write_bytes(b"2")
        raise KeyboardInterrupt
    assert (sorted(tmp_path.iterdir()), contents(tmp_path)) == before


def test_ctrl_c_leaves_no_new_folder_and_no_handler(tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt), Output(tmp_path / "new" / "out", "predict").staging():
        signal.raise_signal(signal.SIGINT)
    assert list(tmp_path.iterdir()) == []
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_ctrl_c_never_mixes_old_and_new_files(tmp_path, monkeypatch):
    write(tmp_path, {"graph": b"1", "weights": b"1"})
    replace = Path.replace

    def interrupted(file, target):
        replace(file, target)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, {"graph": b"2", "weights": b"2"})
    assert (tmp_path / "graph").read_bytes() == (tmp_path / "weights").read_bytes() == b"2"


def test_sigterm_still_ends_the_process_but_leaves_nothing(tmp_path):
    program = """
import signal, sys
from nlnet.serving.output import Output
assert not {"keras", "tensorflow", "jax"} & set(sys.modules)
with Output(sys.argv[1], "predict").staging() as stage:
    (stage / "a").write_text("1")
    signal.raise_signal(signal.SIGTERM)
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / "out"])
    assert ended.returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


def test_a_killed_runs_files_are_cleared_and_a_running_ones_are_not(tmp_path):
    (tmp_path / ".partial-killed" / "files").mkdir(parents=True)
    with Output(tmp_path, "predict").staging() as stage:
        (stage / "a").write_bytes(b"1")
        write(tmp_path, {"b": b"2"})
    assert sorted(path.name for path in tmp_path.iterdir()) == [".nlnet-predict", "a", "b"]


def test_files_that_stay_from_before_are_named(tmp_path, caplog):
    write(tmp_path, {"a": b"1", "inner/b": b"1"})
    output = Output(tmp_path, "predict")
    with output.staging() as stage:
        (stage / "a").write_bytes(b"2")
        output.log_kept_files(stage)
    assert caplog.messages == ["Kept from before this predict: inner/b"]


def test_what_is_not_ours_is_refused(tmp_path):
    write(tmp_path / "export", {"a": b"1"}, command="export")
    for folder in tmp_path, tmp_path / "export":
        with pytest.raises(UserError, match="holds files that nlnet predict did not write"):
            Output(folder, "predict")
    with pytest.raises(UserError, match="is a file"):
        Output(tmp_path / "export" / "a", "export")


def test_clutter_does_not_make_a_folder_the_users(tmp_path):
    (tmp_path / ".DS_Store").write_bytes(b"x")
    write(tmp_path, {"a": b"1"})
    assert (tmp_path / "a").read_bytes() == b"1"

import pytest

from nlnet.errors import UserError
from nlnet.runtime import memory

GIB = 2**30


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A machine with 20 GiB free, where this process uses 1 GiB and has mapped 3."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(memory, "_first_usage", {})
    write(
        {
            "meminfo": f"MemAvailable: {20 * 2**20} kB\nSwapFree: 0 kB",
            "self/status": f"VmSize:\t{3 * 2**20} kB\nRssAnon:\t{2**20} kB",
            "self/limits": "Max address space    unlimited    unlimited    bytes",
            "self/cgroup": "4:memory:/job\n1:cpu:/other\n0::/user/job",
        }
    )
    return write


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"groups/user/job/memory.max": "max"}, 20),
        ({"meminfo": f"MemAvailable: {2**20} kB\nSwapFree: {2**21} kB"}, 3),
        ({"groups/user/memory.max": 5 * GIB}, 4),
        ({"groups/memory.max": 6 * GIB}, 5),
        ({"groups/memory/job/memory.limit_in_bytes": 7 * GIB}, 6),
        ({"self/limits": f"Max address space    {10 * GIB}    unlimited    bytes"}, 7),
    ],
)
def test_the_tightest_limit_counts(write, files, expected):
    write(files)
    memory.require(expected * GIB)
    with pytest.raises(UserError, match="out of memory"):
        memory.require(expected * GIB + 1)


def test_memory_kept_from_an_earlier_run_counts_as_free(write):
    before = memory.available()
    write(
        {
            "meminfo": f"MemAvailable: {12 * 2**20} kB\nSwapFree: 0 kB",
            "self/status": f"VmSize:\t{11 * 2**20} kB\nRssAnon:\t{9 * 2**20} kB",
        }
    )
    assert memory.available() == before


def test_nothing_is_refused_without_linuxs_figures(write, tmp_path):
    (tmp_path / "meminfo").unlink()
    assert memory.available() is None
    memory.require(2**60)

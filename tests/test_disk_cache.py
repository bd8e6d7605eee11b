"""The size limit of a cache folder."""

import os
import threading

import pytest

from vllm_cann.disk_cache import DiskCache

SIZE = 10_000


def bounded(folder, entries):
    return DiskCache(folder, entries * SIZE, r"entry-\d+", r"data|part")


def write(path, size=SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    return path


def fill(folder, count):
    """Entries whose last use is in the order of their numbers."""
    for number in range(count):
        entry = write(folder / f"entry-{number}" / "data").parent
        os.utime(entry, (number, number))


def numbers_in(folder):
    return {int(entry.name.removeprefix("entry-")) for entry in folder.iterdir()}


def save(cache, folder, number):
    write(folder / f"entry-{number}" / "data")
    cache.note_saved(SIZE)
    for thread in threading.enumerate():
        if thread.name == "disk-cache":
            thread.join(60)


def test_the_least_recently_used_entries_go(tmp_path):
    fill(tmp_path, 12)
    cache = bounded(tmp_path, 10)
    cache.mark_used(tmp_path / "entry-0")
    cache.mark_used(tmp_path / "entry-99")  # it has gone
    save(cache, tmp_path, 12)
    assert numbers_in(tmp_path) == {0, *range(5, 13)}


def test_an_entry_that_cannot_fit_takes_no_other_with_it(tmp_path):
    fill(tmp_path, 3)
    write(tmp_path / "entry-3" / "part" / "data", 11 * SIZE)
    bounded(tmp_path, 10).evict()
    assert numbers_in(tmp_path) == {0, 1, 2}


def test_only_what_is_ours_is_deleted_and_no_link_is_followed(tmp_path):
    folder = tmp_path / "cache"
    fill(folder, 2)
    outside = write(tmp_path / "outside" / "data")
    names = "data", "entry-7", "photos/data", "entry-1/notes", "entry-1/album/data"
    kept = [outside, *(write(folder / name) for name in names)]
    links = {"entry-8": outside.parent, "entry-1/part": outside.parent, "entry-0/part": outside}
    for name, target in links.items():
        (folder / name).symlink_to(target)
        kept.append(folder / name)
    (folder / "entry-9").mkdir()
    os.mkfifo(folder / "entry-10")
    kept += [folder / "entry-9", folder / "entry-10"]
    (tmp_path / "link").symlink_to(folder)

    bounded(tmp_path / "link", 0).evict()
    assert all(path.exists() for path in kept)
    assert not (folder / "entry-0" / "data").exists()
    assert not (folder / "entry-1" / "data").exists()


@pytest.mark.parametrize(("writers", "most"), [(1, 200), (50, 330)])
def test_writers_share_a_limit_and_seldom_scan(tmp_path, monkeypatch, writers, most):
    scans, evict = [], DiskCache.evict
    monkeypatch.setattr(DiskCache, "evict", lambda cache: scans.append(evict(cache)))
    caches = [bounded(tmp_path, 200) for _ in range(writers)]
    for number in range(600):
        save(caches[number % writers], tmp_path, number)
        assert len(numbers_in(tmp_path)) <= most
    assert len(numbers_in(tmp_path)) >= 180
    assert len(scans) < writers + 600 / 4  # one for every seven saves is expected

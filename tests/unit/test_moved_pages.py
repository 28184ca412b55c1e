"""A disk that has its parent's pages at other offsets stores and downloads only what is new."""

import random

import pytest

from fireyard.packs.changes import PAGE_BYTES, compare
from fireyard.packs.loading import Load
from fireyard.packs.manifest import Manifest
from fireyard.packs.moves import copy_shared, reuse_moved_pages
from fireyard.packs.saving import ChangedFile, Save


def reader(data):
    return lambda offset, length: data[offset : offset + length]


def save(store, name, content, parent=None, parent_content=b""):
    changes = compare(reader(content), reader(parent_content), [(0, len(content))])
    if parent:
        extents = parent.files["disk"].extents
        changes = reuse_moved_pages(changes, reader(content), extents, reader(parent_content))
    files = {"disk": ChangedFile(len(content), reader(content), changes)}
    saving = Save(name, files, parent, prefix=f"{name}/", is_shared=True)
    store.update(new := dict(map(saving.build, saving.new_packs)))
    return Manifest.decode(*saving.finish()), sum(map(len, new.values()))


@pytest.mark.parametrize("seed", range(8))
def test_shuffled_files_are_stored_once_and_read_back_whole(seed, tmp_path):
    generator, store = random.Random(seed), {}
    files = [generator.randbytes(PAGE_BYTES * generator.randrange(1, 90)) for _ in range(12)]
    files.append(bytes(5 * PAGE_BYTES))
    first, added = b"".join(files), generator.randbytes(3 * PAGE_BYTES)
    second = b"".join(generator.sample([*files, added], len(files) + 1))
    parent, _ = save(store, "first", first)

    child, stored_bytes = save(store, "second", second, parent, first)

    assert stored_bytes < 2 * len(added)
    with (tmp_path / "loaded").open("w+b") as file:
        load = Load(child, {"disk": file.fileno()}, None)
        for needed in load.needed:
            load.write(needed, store[needed.key][needed.start : needed.end])
    assert (tmp_path / "loaded").read_bytes() == second

    (tmp_path / "cached").write_bytes(first)
    with (tmp_path / "cached").open("rb") as cached, (tmp_path / "copied").open("wb") as file:
        file.truncate(len(second))
        extents = child.files["disk"].extents
        missing = copy_shared(extents, "disk", child, file.fileno(), parent, cached.fileno())
    assert sum(extent.end - extent.start for extent in missing) == len(added)
    assert (tmp_path / "copied").read_bytes() == second.replace(added, bytes(len(added)))

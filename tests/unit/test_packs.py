"""The pack format, with a dict as the object store, and the reader of format 1."""

import hashlib
import io
import json
import random
import struct
from contextlib import suppress

import pytest
import zstandard

from fireyard.model.limits import KIB, MIB
from fireyard.packs.changes import compare
from fireyard.packs.errors import DamagedError
from fireyard.packs.format1 import unpack_archive
from fireyard.packs.loading import Load
from fireyard.packs.manifest import Manifest
from fireyard.packs.saving import ChangedFile, Save


class Store(dict):
    def __init__(self, folder):
        self.file, self.downloaded = folder / "file", 0

    def save(self, content, parent=None, parent_content=b"", **options):
        """Returns the manifest, and the size of the new packs."""

        def reader(data):
            return lambda offset, length: bytes(data[offset : offset + length])

        changes = compare(reader(content), reader(parent_content), [(0, len(content))])
        files = {"file": ChangedFile(len(content), reader(content), changes)}
        options = {"prefix": f"{len(self)}/", "is_shared": False} | options
        save = Save(str(len(self)), files, parent, **options)
        self.update(new := dict(map(save.build, save.new_packs)))
        return Manifest.decode(*save.finish()), sum(map(len, new.values()))

    def load(self, manifest, start_from=None, its_content=b""):
        self.file.write_bytes(its_content)
        self.downloaded = 0
        with self.file.open("r+b") as file:
            load = Load(manifest, {"file": file.fileno()}, start_from)
            for needed in load.needed:
                load.write(needed, self[needed.key][needed.start : needed.end])
                self.downloaded += needed.end - needed.start
        return self.file.read_bytes()


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def edit(generator, content, most=64 * KIB):
    start = generator.randrange(len(content) + 1)
    length = generator.randrange(most)
    data = generator.choice([generator.randbytes(length), bytes(length)])
    return content[:start] + data + content[start + length :]


@pytest.mark.parametrize("seed", range(5))
def test_every_version_loads_from_nothing_and_from_any_other_version(store, seed):
    generator = random.Random(seed)
    versions = [(None, b"")]
    for _ in range(25):
        parent, before = generator.choice(versions[-3:])
        after = edit(generator, before or generator.randbytes(700 * KIB), most=600 * KIB)
        if generator.random() < 0.2:
            after = after[: generator.randrange(len(after) + 1)]
        versions.append((store.save(after, parent, before)[0], after))

    for manifest, content in versions[1:]:
        assert store.load(manifest) == content
        assert store.load(manifest, *generator.choice(versions)) == content


def test_a_save_and_a_load_move_only_what_changed(store):
    before = random.Random(1).randbytes(20 * MIB)
    after = before[: 9 * MIB] + bytes(MIB) + before[10 * MIB : -1] + b"?"
    first, _ = store.save(before)

    second, uploaded = store.save(after, first, before)

    assert store.load(second, first, before) == after
    assert 4 * KIB <= uploaded == store.downloaded < 5 * KIB


def test_after_many_saves_a_manifest_needs_few_packs_and_mostly_uses_them(store):
    generator = random.Random(2)
    content = generator.randbytes(4 * MIB)
    manifest, total = store.save(content)
    for _ in range(200):
        before, start = content, generator.randrange(1000) * 4 * KIB
        content = before[:start] + generator.randbytes(32 * KIB) + before[start + 32 * KIB :]
        manifest, uploaded = store.save(content, manifest, before)
        total += uploaded

        assert len(manifest.packs) <= 40
        assert sum(len(store[pack.key]) for pack in manifest.packs) < 2.01 * len(content)

    assert store.load(manifest) == content
    assert total < 4 * MIB + 3 * 200 * 32 * KIB


@pytest.mark.parametrize(("is_shared", "is_kept"), [(True, True), (False, False)])
def test_pages_are_copied_out_of_a_mostly_unused_pack_unless_it_is_shared(
    store, is_shared, is_kept
):
    before = random.Random(3).randbytes(MIB)
    first, _ = store.save(before, is_shared=is_shared)

    second, _ = store.save(before[: 100 * KIB], first, before)

    assert (second.packs == first.packs) == is_kept
    assert store.load(second) == before[: 100 * KIB]


def test_a_save_does_not_refer_to_a_damaged_pack(store):
    content = random.Random(4).randbytes(MIB)
    first, _ = store.save(content, is_shared=True)

    second, _ = store.save(content, first, content, damaged=[first.packs[0].key])

    del store[first.packs[0].key]
    assert store.load(second) == content


def test_no_damage_to_a_pack_goes_unnoticed(store):
    manifest, _ = store.save(b"start" + bytes(20_000) + b"end")
    ((key, good),) = store.items()
    other = Store(store.file.parent)
    other.save(b"START" + bytes(20_000) + b"END")

    flipped = (good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in range(len(good)))
    for store[key] in (*flipped, *(good[:at] for at in range(len(good))), *other.values()):
        with pytest.raises(DamagedError, match=key):
            store.load(manifest)


def test_a_manifest_is_verified_by_its_key():
    content = Manifest("id", [], [], [], {}).encode()
    key = f"packs/{hashlib.sha256(content).hexdigest()}"
    assert Manifest.decode(key, content).id == "id"

    with pytest.raises(DamagedError, match=key):
        Manifest.decode(key, Manifest("other", [], [], [], {}).encode())


def test_an_archive_of_format_1_gives_its_file_and_no_damage_goes_unnoticed(tmp_path):
    header = json.dumps({"format_version": 1, "id": "id", "sizes": {"a": 20_008}}).encode()
    body = struct.pack(">I", len(header)) + header
    body += struct.pack(">BQI", 0, 0, 5) + b"start" + struct.pack(">BQI", 0, 20_005, 3) + b"end"
    body += struct.pack(">BQI", 255, 0, 0)
    packed = zstandard.compress(body + hashlib.sha256(body).digest())
    expected = hashlib.sha256(body).hexdigest(), b"start" + bytes(20_000) + b"end"

    def unpacked(data, archive_id="id"):
        (tmp_path / "a").unlink(missing_ok=True)
        digest = unpack_archive("key", io.BytesIO(data), archive_id, tmp_path, {"a": None})
        return digest, (tmp_path / "a").read_bytes()

    assert unpacked(packed) == expected
    with pytest.raises(DamagedError, match="files of 'id'"):
        unpacked(packed, "another")
    for at in range(len(packed)):
        for damaged in (packed[:at], packed[:at] + bytes([packed[at] ^ 4]) + packed[at + 1 :]):
            with suppress(DamagedError):  # A few bits of zstd's own framing mean nothing.
                assert unpacked(damaged) == expected

"""A backup's index, and the moves that replace the platform in a data folder."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from fireyard.local.backup import index as index_module
from fireyard.local.backup.dumps import split_password
from fireyard.local.backup.folder import require_separate
from fireyard.local.backup.index import Content, Index, read_index, write_index
from fireyard.local.backup.swap import DATA_DISK, STAGING_FOLDER, list_replaced, swap
from fireyard.system.programs import HostError

CONTENT = Content(bytes=1, sha256="a" * 64)
INDEX = Index(
    id="abc",
    created_at=datetime(2031, 5, 1, tzinfo=UTC),
    platform_id="p",
    fireyard_version="0.1.0",
    schema_version=18,
    postgres_version=15,
    dump=CONTENT,
    platform_files={"master-key": CONTENT},
    objects={"packs/v2/a/b": CONTENT},
)
OLD = ("master-key", "objects/a", "postgres/data", "volume.btrfs", "hosts/1.json", "logs/a.log")
NEW = ("master-key", "objects/b", "postgres/data", "logs/a.log")


def fill(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def texts_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@pytest.fixture
def data_dir(tmp_path):
    fill(tmp_path, OLD, "old")
    fill(tmp_path / STAGING_FOLDER, NEW, "new")
    return tmp_path


def test_a_change_to_any_byte_of_the_index_is_noticed(tmp_path):
    write_index(tmp_path, INDEX)
    path = tmp_path / "backup.json"
    intact = path.read_bytes()
    assert read_index(tmp_path).objects == INDEX.objects

    for place, byte in enumerate(intact):
        path.write_bytes(intact[:place] + bytes([byte ^ 1]) + intact[place + 1 :])
        with pytest.raises(HostError, match="truncated or altered"):
            read_index(tmp_path)


@pytest.mark.parametrize("key", ["../master-key", "/etc/passwd", "packs/../../x", ""])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, key):
    write_index(tmp_path, INDEX.model_copy(update={"objects": {key: CONTENT}}))

    with pytest.raises(HostError, match="truncated or altered"):
        read_index(tmp_path)


def test_a_newer_format_is_named(tmp_path):
    (tmp_path / "backup.json").write_text('{"format_version": 2}')

    with pytest.raises(HostError, match="has format version 2"):
        read_index(tmp_path)


def test_an_index_that_could_not_be_read_back_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "INDEX_BYTES", 100)

    with pytest.raises(HostError, match="too many objects"):
        write_index(tmp_path, INDEX)
    assert list(tmp_path.iterdir()) == []


def test_a_swap_keeps_every_file_of_the_old_platform(data_dir):
    aside = swap(data_dir, list_replaced(data_dir))

    assert texts_in(aside) == dict.fromkeys(OLD[:-1], "old")
    live = {name: text for name, text in texts_in(data_dir).items() if not name.startswith("re")}
    assert live == dict.fromkeys(NEW[:-1], "new") | {"logs/a.log": "old"}
    assert aside not in list_replaced(data_dir)


def test_a_swap_can_leave_the_data_disk_in_place(data_dir):
    aside = swap(data_dir, list_replaced(data_dir, DATA_DISK))

    assert sorted(texts_in(aside)) == ["master-key", "objects/a", "postgres/data"]
    assert (data_dir / "volume.btrfs").read_text() == "old"


@pytest.mark.parametrize("failing_move", range(8))
def test_a_swap_that_fails_at_any_move_changes_nothing(data_dir, monkeypatch, failing_move):
    before, moves, rename = texts_in(data_dir), iter(range(100)), Path.rename

    def rename_or_fail(source, destination):
        if next(moves) == failing_move:
            raise OSError("Input/output error")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(OSError, match="Input/output"):
        swap(data_dir, list_replaced(data_dir))

    assert texts_in(data_dir) == before
    assert not list(data_dir.glob("replaced-*"))


def test_a_folder_of_other_files_is_not_taken_for_a_platform(tmp_path):
    fill(tmp_path, ["thesis.tex", "objects/a"], "mine")

    with pytest.raises(HostError, match="is not empty, and holds no platform"):
        list_replaced(tmp_path)


@pytest.mark.parametrize("folder", ["/srv/data", "/srv/data/backup", "/srv"])
def test_a_backup_and_its_platform_may_not_contain_each_other(folder):
    require_separate(Path("/srv/data-backup"), Path("/srv/data"))

    with pytest.raises(HostError, match="overlap"):
        require_separate(Path(folder), Path("/srv/data"))


@pytest.mark.parametrize(
    ("url", "public", "password"),
    [
        ("postgresql://me:p%40ss@db:5433/x?a=b", "postgresql://me@db:5433/x?a=b", "p@ss"),
        ("postgres://db/x?password=pw&user=me", "postgres://db/x?user=me", "pw"),
        ("postgresql://postgres@/x?host=/run/a", "postgresql://postgres@/x?host=/run/a", None),
    ],
)
def test_a_databases_password_is_kept_off_the_command_line(url, public, password):
    assert split_password(url) == (public, password)

"""How the agent reads and writes a file's content, and how E2B's forms name files."""

import io
import os
from contextlib import closing

import httpx
import pytest

from fireyard.control.guest.files import all_at_once
from fireyard.control.http.e2b.envd.upload_bodies import Form
from fireyard.guest.contents import UNSIZED_FILE_BYTES, StagedWrite, read_unsized

NAMES = ["a\nb", "a\r\n\tb", 'é "q"; name=x', r"C:\dir\a", r"\\host", "end\\", 'a\\"b', "50%10%20"]


def write(path, content, mode=None):
    with closing(StagedWrite(str(path), mode)) as staged:
        staged.file.write(content)
        return staged.commit()


@pytest.mark.parametrize("content", [b"", b"new", bytes(range(256)) * 5000])
def test_a_write_reaches_hard_links_and_open_descriptors(tmp_path, content):
    (tmp_path / "file").write_bytes(b"old content")
    os.link(tmp_path / "file", tmp_path / "twin")

    with (tmp_path / "file").open("rb") as opened:
        status = write(tmp_path / "file", content, mode=0o640)

        assert opened.read() == (tmp_path / "twin").read_bytes() == content
    assert (status.st_size, status.st_mode) == (len(content), 0o100640)
    assert sorted(os.listdir(tmp_path)) == ["file", "twin"]


def test_a_write_that_is_not_committed_changes_nothing(tmp_path):
    (tmp_path / "file").write_text("old")

    for name in ("file", "new"):
        with closing(StagedWrite(str(tmp_path / name), 0o777)) as staged:
            staged.file.write(b"partial")

    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_a_file_with_no_end_is_refused_at_the_limit():
    with io.FileIO("/dev/zero") as endless, pytest.raises(OSError, match=str(UNSIZED_FILE_BYTES)):
        read_unsized(endless)


@pytest.mark.parametrize("name", NAMES)
async def test_a_form_from_httpx_gives_the_exact_name(name):
    request = httpx.Request("POST", "http://test", files=[("file", (name, b"x"))])

    form = Form(all_at_once(request.read()), request.headers["content-type"])

    assert await form.next_file() == name


@pytest.mark.parametrize("name", NAMES)
async def test_a_form_that_follows_html_gives_the_exact_name(name):
    escaped = name.replace("\n", "%0A").replace("\r", "%0D").replace('"', "%22")
    head = f'Content-Disposition: form-data; name="file"; filename="{escaped}"'
    body = f"------b\r\n{head}\r\n\r\nx\r\n------b--\r\n".encode()

    form = Form(all_at_once(body), "multipart/form-data; boundary=----b")

    assert await form.next_file() == name

import gzip
import hashlib
import io
import secrets

import httpx
import pytest

from harness.web import noise


@pytest.fixture
def anyone():
    with httpx.Client(trust_env=False, timeout=120) as client:
        yield client


def test_files_are_written_anywhere_and_belong_to_the_user(e2b, create):
    sandbox, large = create(), noise(700_000)
    files, odd = sandbox.files, '/etc/new/é "quoted"; a=b.txt'

    written = files.write_files(
        [{"path": odd, "data": "text"}, {"path": "a/b", "data": large}, {"path": "a.c", "data": ""}]
    )
    files.write("zipped", io.BytesIO(large), gzip=True)
    sandbox.commands.run(
        "ln -s b a/link; ln -s nowhere a/z; echo hidden | sudo install -m600 /dev/stdin /s"
    )
    sums = sandbox.commands.run("sha256sum a/b zipped").stdout.split()[::2]

    assert [it.path for it in written] == [odd, "/home/user/a/b", "/home/user/a.c"]
    assert sums == [hashlib.sha256(large).hexdigest()] * 2
    assert (files.read(odd), files.read("/s")) == ("text", "hidden\n")
    assert files.read("a/link", format="bytes") == large
    assert [files.get_info(it).owner for it in (odd, "/etc/new", "/s")] == ["user", "user", "root"]
    assert files.get_info("a/link").symlink_target == "/home/user/a/b"
    listed = [it.name for it in files.list("~", depth=2) if it.name[0] not in ".z"]
    assert listed == ["a", "b", "link", "a.c"]
    assert (files.make_dir("a"), files.make_dir("x/y")) == (False, True)
    assert files.rename("a", "moved/a").path == "/home/user/moved/a"
    for _ in range(2):
        files.remove("moved")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("moved/a/b")


def test_a_signed_url_is_good_for_one_path_and_one_deed(e2b, create, anyone):
    sandbox = create()
    create()  # So that the newest token is not the one.
    upload, download = sandbox.upload_url("a b+c"), sandbox.download_url("a b+c", "user", 600)

    sent = anyone.post(upload, files={"file": ("elsewhere", b"signed")})

    assert sent.json() == [{"name": "a b+c", "type": "file", "path": "/home/user/a b+c"}]
    assert anyone.get(download).content == b"signed"
    forged = [
        anyone.get(upload),
        anyone.post(download, content=b""),
        anyone.get(download.replace("path=a", "path=b")),
        anyone.get(download.replace("username=user", "username=root")),
        anyone.get(sandbox.download_url("a b+c", "user", -5)),
    ]
    assert [reply.status_code for reply in forged] == [401] * 5


def test_an_upload_that_is_cut_short_leaves_the_old_file(create, anyone):
    sandbox = create()
    sandbox.files.write("kept", "old")
    url = sandbox.upload_url("kept")
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="kept"\r\n\r\nnew'

    replies = [
        anyone.post(url, content=form, headers={"Content-Type": "multipart/form-data; boundary=b"}),
        anyone.post(url, content=gzip.compress(b"new")[:-4], headers={"Content-Encoding": "gzip"}),
    ]

    assert [(it.status_code, "truncated" in it.text) for it in replies] == [(400, True)] * 2
    assert sandbox.files.read("kept") == "old"


@pytest.mark.slow
def test_a_watcher_is_polled_for_each_change_once(e2b, create):
    sandbox = create()
    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir("watched", recursive=True)

    def changes():
        return [(event.type.value, event.name) for event in watch.get_new_events()]

    sandbox.files.write("watched/a", "one")
    assert changes() == [("create", "a"), ("chmod", "a"), ("write", "a")]
    sandbox.files.write("watched/a", "two")
    sandbox.commands.run("cd watched; mv a b; rm b")
    assert changes() == [("write", "a"), ("rename", "a"), ("create", "b"), ("remove", "b")]
    sandbox.commands.run("cd watched; mkdir $(seq 700)")
    assert sorted(int(name) for _, name in changes()) == list(range(1, 701))
    assert changes() == []
    watch.stop()


@pytest.mark.slow
def test_a_file_has_metadata_and_an_event_its_entry(create):
    files = create().files
    watch = files.watch_dir("/tmp", include_entry=True)

    files.write("/tmp/labelled", "four", metadata={"author": "me"})

    assert files.get_info("/tmp/labelled").metadata == {"author": "me"}
    assert {event.entry.size for event in watch.get_new_events()} == {4}


@pytest.mark.slow
def test_a_volume_is_reached_with_a_sandbox_and_without(e2b, create):
    volume = e2b.Volume.create(f"v-{secrets.token_hex(4)}")
    volume.write_file("/in/before", "from outside", mode=0o600)

    sandbox = create(volume_mounts={"/data": volume})
    sandbox.commands.run("cd /data; cat in/before >copy; ln -s /etc out")
    assert volume.read_file("/copy") == "from outside"
    assert volume.get_info("/in/before").mode == 0o600
    with pytest.raises(e2b.VolumeException, match="already exists"):
        volume.write_file("/copy", "other", force=False)
    with pytest.raises(e2b.VolumeException, match="out of the volume"):
        volume.read_file("/out/passwd")
    assert not volume.exists("/../etc/passwd")
    volume.remove("/in")
    sandbox.kill()

    assert [(it.path, it.type.value) for it in volume.list("/")] == [
        ("/copy", "file"),
        ("/out", "symlink"),
    ]
    assert [e2b.Volume.destroy(volume.volume_id) for _ in range(2)] == [True, False]

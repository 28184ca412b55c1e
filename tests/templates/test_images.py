import struct
import subprocess
from pathlib import Path

import e2b
import pytest

from fireyard import BuildFailedError
from fireyard.images import debian
from harness.e2b_clients import aimed_at
from harness.layers import (
    BUSYBOX,
    busybox_layer,
    entry,
    folder,
    hard_link,
    symlink,
    tar_of,
    write_image,
)

NET_RAW = 1 << 13
CAPABILITY = struct.pack("<5I", 0x02000001, NET_RAW, 0, 0, 0).decode()
MUSL = Path("/lib/ld-musl-x86_64.so.1")


def test_an_image_keeps_all_that_its_layers_say(platform, templates, publish, tmp_path):
    lower = busybox_layer(
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n"),
        entry("etc/group", b"staff:x:50:\n"),
        entry(f"lib/{MUSL.name}", MUSL.read_bytes(), mode=0o755),
        entry("gone"),
        entry("replaced/old"),
        folder("run/service", uid=1234),
    )
    upper = tar_of(
        entry(".wh.gone"),
        entry("replaced/.wh..wh..opq"),
        entry("replaced/new"),
        entry("srv/owned", b"x", uid=1234, gid=50, mode=0o2751),
        hard_link("srv/twin", "srv/owned"),
        entry(
            "opt/grep",
            BUSYBOX,
            mode=0o755,
            pax_headers={"SCHILY.xattr.security.capability": CAPABILITY},
        ),
    )
    settings = {"Env": ["PATH=/bin", "GREETING=a=b c"], "User": "app:staff", "WorkingDir": "/srv"}
    source = publish(write_image(tmp_path, lower, upper, **settings), "team/layered")

    templates.build("layered", **source)

    with platform.create(template="layered") as box:
        assert box.run("id -u; id -g; pwd; echo $GREETING").stdout == "1234\n50\n/srv\na=b c\n"
        assert box.run("ls /replaced /run").stdout.split() == [
            "/replaced:",
            "new",
            "/run:",
            "service",
        ]
        assert not box.files.exists("/gone")
        assert box.run("stat -c '%u:%g %a %h' owned twin").stdout == "1234:50 2751 2\n" * 2
        assert f"{NET_RAW:016x}" in box.run("/opt/grep CapEff /proc/self/status").stdout
        assert "musl libc" in box.run([f"/lib/{MUSL.name}"]).stderr
        assert box.files.read("owned") == b"x"
    assert "battery" not in platform.sql("SELECT builds::text FROM builds")


def test_a_private_image_needs_its_password(templates, publish, tmp_path):
    source = publish(write_image(tmp_path, busybox_layer()), "private")
    (login,) = source["logins"].values()

    with pytest.raises(BuildFailedError, match=r"(?s)FROM 127.0.0.1.*authentication required"):
        templates.build("private", image=source["image"])
    login["password"] = "wrong"
    with pytest.raises(BuildFailedError, match="authentication required"):
        templates.build("private", **source)


def test_an_image_for_another_processor_is_refused(templates, publish, tmp_path):
    source = publish(write_image(tmp_path, busybox_layer(), architecture="arm64"), "arm")

    with pytest.raises(BuildFailedError, match="linux/arm64, not linux/amd64"):
        templates.build("arm", **source)


@pytest.mark.slow
def test_an_archive_with_no_shell_works_and_writes_nothing_on_the_host(
    platform, templates, tmp_path
):
    outside = tmp_path / "outside"
    outside.mkdir()
    escapes = tar_of(
        entry("echo", BUSYBOX, mode=0o755),
        entry("../" * 20 + f"{outside}/climbed"),
        symlink("link", str(outside)),
        entry("link/followed"),
    )
    image = write_image(tmp_path / "image", escapes, User="65532")
    subprocess.run(["tar", "-C", image, "-cf", tmp_path / "image.tar", "."], check=True)

    platform.cli("template", "build", "bare", "--archive", tmp_path / "image.tar")

    assert list(outside.iterdir()) == []
    with platform.create(template="bare") as box:
        assert box.run(["/echo", "no shell"]).stdout == "no shell\n"
        assert {file.name for file in box.files.list(str(outside))} == {"climbed", "followed"}
        assert box.files.write("/dev/shm/mine", "x").owner == "65532"


@pytest.mark.slow
@pytest.mark.parametrize(
    "saving",
    [
        "skopeo copy oci:image docker-archive:plain && gzip <plain >saved",
        pytest.param(
            "skopeo copy --dest-compress-format=zstd oci:image oci-archive:saved"
            " && grep -q tar+zstd saved",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["docker-save-gzipped", "zstd-layers"],
)
def test_an_archive_is_read_however_it_was_compressed(platform, templates, tmp_path, saving):
    write_image(tmp_path / "image", busybox_layer(entry("mark", b"here")))
    subprocess.run(saving, shell=True, cwd=tmp_path, check=True)

    templates.build("saved", archive=tmp_path / "saved")

    with platform.create(template="saved") as box:
        assert box.files.read("/mark") == b"here"


def test_what_is_no_archive_is_named(templates, tmp_path):
    (tmp_path / "notes.txt").write_text("not an image")

    with pytest.raises(BuildFailedError, match="not an archive of one image"):
        templates.build("notes", archive=tmp_path / "notes.txt")


@pytest.mark.slow
def test_an_image_that_unpacks_to_more_than_its_disk_is_stopped(
    platform, templates, publish, tmp_path
):
    bomb = tar_of(*(entry(f"zeros{n}", bytes(100 << 20)) for n in range(14)))
    source = publish(write_image(tmp_path, bomb), "bomb")

    with pytest.raises(BuildFailedError, match="does not fit in 1024 MiB"):
        templates.build("bomb", disk_mib=1024, **source)

    assert list(platform.data_dir.glob("volume/*/jobs/*")) == []


@pytest.mark.slow
def test_debian_as_docker_saves_it(platform, templates, tmp_path):
    debian.bootstrap(tmp_path / "root.tar", "minbase", ["iproute2"])
    image = write_image(tmp_path / "image", (tmp_path / "root.tar").read_bytes())
    saved = tmp_path / "saved.tar"
    subprocess.run(["skopeo", "copy", f"oci:{image}:latest", f"docker-archive:{saved}"], check=True)

    templates.build("debian", archive=saved, steps=[{"run": "useradd -m app"}, {"user": "app"}])

    with platform.create(template="debian") as box:
        said = box.run("whoami; pwd; command -v python3; dpkg -s base-files | grep Status").stdout
        assert said == "app\n/home/app\nStatus: install ok installed\n"


@pytest.mark.slow
def test_e2b_builds_on_a_private_image_as_its_own_user(platform, publish, tmp_path):
    debian.bootstrap(
        tmp_path / "root.tar", "minbase", ["sudo", "curl", "git", "iproute2", "procps"]
    )
    options = publish(write_image(tmp_path / "image", (tmp_path / "root.tar").read_bytes()), "e2b")
    (login,) = options["logins"].values()
    template = e2b.Template().from_image(options["image"], **login).run_cmd("whoami >built-by")

    with aimed_at(platform):
        e2b.Template.build(template, "from-image")
        with e2b.Sandbox.create("from-image", request_timeout=300) as sandbox:
            said = sandbox.commands.run("cat built-by; pwd; sudo whoami").stdout

    assert said == "user\n/home/user\nroot\n"

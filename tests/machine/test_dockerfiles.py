"""The parts of a Dockerfile that need mounts, a network or the organisation's quota."""

import hashlib
import os
import shutil
import time

import pytest

from fireyard import BuildFailedError, Sandbox
from harness.e2b_clients import aimed_at
from harness.layers import busybox_layer, write_image
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MOUNTS = """
FROM base AS tools
RUN echo tool >/tool
FROM base
WORKDIR /work
RUN --mount=type=cache,target=/deep/cache echo cached >/deep/cache/x
RUN --mount=type=cache,target=/deep/cache \\
    --mount=target=source --mount=source=note,target=/etc/note \\
    --mount=from=tools,source=/tool,target=/tool \\
    --mount=type=tmpfs,target=/scratch,size=1m \\
    --mount=type=secret,id=TOKEN --mount=type=secret,id=token,env=T --mount=type=secret,id=absent \\
    cat /deep/cache/x source/note /etc/note /tool /run/secrets/TOKEN >seen && echo " $T" >>seen \\
    && ! touch source/new && ! test -e /run/secrets/absent && ! fallocate -l 2M /scratch/big
RUN --mount=target=/rw,rw echo changed >/rw/note
COPY --chmod=+x note script
COPY --chmod=go= note private
"""


def test_mounts_are_seen_by_their_step_and_leave_nothing_in_the_template(platform, tmp_path):
    (tmp_path / "Dockerfile").write_text(MOUNTS)
    (tmp_path / "note").write_text("note\n")
    token = platform.client.credentials.create("token", hosts=["a.test"], value="sk-0123456789")
    try:
        first = platform.client.templates.build("mounts", context=tmp_path)
        again = platform.client.templates.build("mounts", context=tmp_path)
    finally:
        platform.client.credentials.revoke(token.id)

    with platform.create(template="mounts") as box:
        placeholder = "fireyard-placeholder-token"
        expected = f"cached\nnote\nnote\ntool\n{placeholder} {placeholder}\n"
        assert box.files.read_text("seen") == expected
        targets = "/deep source /etc/note /tool /scratch /run/secrets /rw /.fireyard-build"
        assert box.run(f"ls -d {targets}").stdout == ""
        assert box.run("stat -c %a script private").stdout == "755\n600\n"
    assert (again.release_id, again.steps_run) == (first.release_id, 0)


def test_add_downloads_under_the_builds_policy_and_is_never_stale(platform, internet):
    templates, page = platform.client.templates, internet.web.folder / "tool.tar"
    allowed = {"network": {"allow": ["files.test"]}}
    text = "FROM base\nADD https://files.test/tool.tar /opt/\n"

    def checked(content):
        digest = hashlib.sha256(content).hexdigest()
        return (
            f"FROM base\nADD --chmod=755 --checksum=sha256:{digest} https://files.test/tool.tar /t"
        )

    page.write_bytes(b"old")
    with pytest.raises(BuildFailedError, match=r"(?s)line 2.*The gateway denied files\.test"):
        templates.build("added", dockerfile_text=text)
    templates.build("added", dockerfile_text=text, **allowed)
    page.write_bytes(b"new")
    os.utime(page, (10**9, 10**9))
    templates.build("added", dockerfile_text=text, **allowed)

    with platform.create(template="added") as box:
        seen = box.run("cat /opt/tool.tar; stat -c ' %a %Y' /opt/*", user="root").stdout
        assert seen == f"new 600 {10**9}\n"
    with pytest.raises(BuildFailedError, match=hashlib.sha256(b"new").hexdigest()):
        templates.build("added", dockerfile_text=checked(b"old"), **allowed)
    templates.build("added", dockerfile_text=checked(b"new"), **allowed)
    assert templates.build("added", dockerfile_text=checked(b"new")).steps_run == 0


def test_an_images_command_is_started_only_on_request_and_a_failure_names_the_cure(
    platform, tmp_path
):
    image = write_image(tmp_path / "image", busybox_layer(), Cmd=["httpd", "-f", "-p", "81"])
    shutil.make_archive(tmp_path / "image", "tar", image)
    build = ("template", "build", "served", "--archive", tmp_path / "image.tar")

    assert "--start-image-command" in platform.cli(*build).stderr
    platform.cli(*build, "--start-image-command", "--ready-port", 81)

    with platform.create(template="served") as box:
        assert "404" in box.run("wget -O - http://127.0.0.1:81/x").stderr
    with pytest.raises(BuildFailedError, match="build with --start ''") as failure:
        platform.client.templates.build("needy", dockerfile_text="FROM base\nCMD ${URL:?}")
    assert "URL: parameter" in str(failure.value)
    assert "PCI" not in str(failure.value)


def test_builds_wait_for_quota_unless_they_could_never_fit(platform):
    client = platform.new_tenant("narrow", max_sandboxes=1)
    templates = client.templates

    with Sandbox.create(client=client):
        build = templates.start_build("waits", parent="base", steps=[{"run": "true"}])
        assert any("Waiting for quota" in entry.text for entry in templates.log(build.id))

    assert templates.wait(build.id).steps_run == 1
    with pytest.raises(BuildFailedError, match=r"needs 2 sandboxes at once"):
        templates.build("wide", dockerfile_text="FROM base AS a\nFROM base\nCOPY --from=a /srv /")


def test_a_checkpoint_becomes_a_template_that_outlives_it(platform):
    with platform.create(disk_mib=5000, env={"SECRET": "x"}) as box:
        box.run("echo kept >note")
        saved = box.checkpoint()

    platform.cli("template", "build", "saved", "--checkpoint", saved.id)
    platform.client.delete_checkpoint(saved.id)

    with platform.create(template="saved", memory_mib=384) as box:
        assert box.run('cat note; echo "$SECRET"; hostname').stdout == f"kept\n\n{box.id}\n"
        assert box.info.disk_mib == 5000


def test_an_e2b_build_finds_a_template_by_an_images_name(platform):
    with aimed_at(platform):
        import e2b

        e2b.Template.build(
            e2b.Template().from_dockerfile("FROM base\nRUN touch /made"), "from-base"
        )

    with platform.create(template="from-base") as box:
        assert box.run("ls /made; jq -n 1").stdout == "/made\n1\n"


def test_a_drifting_clock_is_corrected(platform):
    with platform.create(checkpoint_every=None) as box:

        def lead():
            guest_time = float(box.run("date +%s.%N").stdout)
            return guest_time - time.time()

        drifted = box.run("date +%s -s '+40 seconds'", user="root")

        assert float(drifted.stdout) > time.time() + 20
        eventually(lambda: abs(lead()) < 2)

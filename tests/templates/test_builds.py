import json
import signal
import subprocess

import pytest

from fireyard import BuildFailedError, ForbiddenError, InvalidRequestError, NotFoundError, Sandbox
from harness.layers import entry, tar_of
from harness.waiting import eventually

DOCKERFILE = """\
ARG PARENT=base
from $PARENT as tools
run mkdir /out && echo built >/out/tool && ln /out/tool /out/twin && chown 7:8 /out/tool

from base
arg COLOUR=red
env APP=/srv/app \\
    # a comment in the middle
    MOTTO="plain $COLOUR"
workdir $APP
copy a b /d/
copy --chown=user . .
copy --from=tools /out /tools
add vendor.tar.gz /vendor
copy <<EOF /etc/motto
$MOTTO
EOF
run <<EOF
sleep 600 &
head -c 12 /dev/urandom | od -An -tx1 >/stamp
EOF
user user
"""


def write_context(folder):
    files = {"a": "A", "b": "B", "src/main.py": "", "notes.log": "", "keep.log": ""}
    for name, text in (files | {".dockerignore": "*.log\r\n!keep.log\r\nDockerfile\r\n"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "vendor.tar.gz").write_bytes(tar_of(entry("lib/x", b"X"), mode="w:gz"))


def save_as_windows_would(path, text):
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))


@pytest.mark.slow
def test_a_dockerfile_builds_as_with_docker_and_each_step_is_cached(platform, templates, tmp_path):
    write_context(tmp_path)
    save_as_windows_would(tmp_path / "Dockerfile", DOCKERFILE + "run echo one >src/last\n")
    command = ("template", "build", "app", "--arg", "COLOUR=blue", "--json")

    first = json.loads(platform.cli(*command, cwd=tmp_path).stdout)

    with platform.create(template="app") as old:
        assert (
            old.run("cat /d/a /d/b /vendor/lib/x /etc/motto src/last").stdout
            == "ABXplain blue\none\n"
        )
        assert old.run("whoami; pwd; echo $MOTTO/$COLOUR").stdout == "user\n/srv/app\nplain blue/\n"
        assert old.run("ls *.log Dockerfile src").stdout.split() == [
            "keep.log",
            "src:",
            "last",
            "main.py",
        ]
        owners = old.run("stat -c '%u:%g %h' /d/a a /tools/tool").stdout
        assert owners == "0:0 1\n1000:1000 1\n7:8 2\n"
        stamp = old.files.read("/stamp")

        again = json.loads(platform.cli(*command, tmp_path).stdout)
        assert (again["release_id"], again["steps_run"]) == (first["release_id"], 0)

        save_as_windows_would(tmp_path / "Dockerfile", DOCKERFILE + "run echo two >src/last\n")
        changed = templates.build("app", context=tmp_path, args={"COLOUR": "blue"})

        assert (changed.steps_run, changed.steps_cached) == (1, first["steps_run"] - 1)
        assert old.refresh().release_id == first["release_id"] != changed.release_id
    with platform.create(template="app") as new:
        assert (new.files.read("src/last"), new.files.read("/stamp")) == (b"two\n", stamp)
    templates.tag(f"app@{first['release_id']}", "app")
    with platform.create(template="app") as rolled_back:
        assert rolled_back.files.read("src/last") == b"one\n"


def test_a_failure_names_its_line_and_its_output_after_streaming_it(platform, templates):
    text = "FROM base\n\nRUN echo early; until [ -e /go ]; do sleep .1; done; echo no >&2; exit 3\n"
    build = templates.start_build("broken", dockerfile_text=text)

    next(entry for entry in templates.log(build.id) if entry.text == "early\n")
    (machine,) = platform.client.list_sandboxes(metadata={"fireyard-build": build.id})
    Sandbox.connect(machine.id, client=platform.client).files.write("/go", "", user="root")

    expected = r"line 3: RUN echo.*\nThe command exited with 3.\nearly\nno"
    with pytest.raises(BuildFailedError, match=expected):
        templates.wait(build.id)
    assert templates.get_build(build.id).failed_line == 3
    assert list(templates.list("broken")) == []
    assert list(platform.client.list_sandboxes(metadata={"fireyard-build": build.id})) == []


@pytest.mark.slow
def test_a_new_sandbox_has_its_server_up_at_any_size(platform, templates):
    server = "sleep 1; echo $RANDOM$RANDOM >index.html; exec python -m http.server 8000"
    templates.build("web", parent="base", start=server, ready_port=8000, memory_mib=320)

    with platform.create(template="web") as one, platform.create(template="web") as other:
        pages = {box.run("curl -sf localhost:8000").stdout for box in (one, other)}
        assert "" not in pages
        assert len(pages) == len({one.info.host, other.info.host})
        assert one.info.memory_mib == 320
    with platform.create(template="web", memory_mib=384, disk_mib=2048) as resized:
        assert resized.run("curl -sf localhost:8000").exit_code == 0
        assert 1900 < int(resized.run("df -m --output=size / | tail -1").stdout) <= 2048


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": "echo no such flag; exit 2", "ready_port": 80}, "exited with 2.*no such flag"),
        ({"ready": "echo not yet; false", "ready_seconds": 2}, "within 2 seconds.*not yet"),
        ({"steps": [{"user": "nobody-here"}]}, "no user named 'nobody-here'"),
    ],
)
def test_a_template_that_does_not_start_gets_no_name(platform, templates, options, cause):
    options = {"start": "sleep 600"} | options
    with pytest.raises(BuildFailedError, match=f"(?s)does not start.*{cause}") as failure:
        templates.build("stillborn", parent="base", **options)

    assert "sandbox resume" not in str(failure.value)
    assert list(templates.list("stillborn")) == []
    assert list(platform.client.list_sandboxes(states=["failed"])) == []


def test_what_cannot_be_built_is_refused_before_anything_runs(templates, tmp_path):
    with pytest.raises(InvalidRequestError, match=r"line 2: .*ONBUILD is not a supported"):
        templates.build("x", dockerfile_text="FROM base\nonbuild RUN true\n")
    with pytest.raises(NotFoundError, match="no template named 'nowhere'"):
        templates.build("x", parent="nowhere")
    with pytest.raises(NotFoundError, match="There are: browser"):
        templates.build("x", recipe="nothing")
    with pytest.raises(BuildFailedError, match=r"line 2: COPY a /\na is not in the context"):
        templates.build("x", dockerfile_text="FROM base\nCOPY a /\n", context=tmp_path)


def test_an_upload_must_be_what_its_name_says(platform):
    with platform.http() as api:
        reply = api.put(f"/v1/uploads/{'0' * 64}", content=b"something else")

        assert reply.status_code == 400
        assert api.get(f"/v1/uploads/{'0' * 64}").status_code == 404


def test_a_template_is_its_projects_unless_an_operator_shares_it(platform, templates):
    tenant = platform.new_tenant("neighbour").templates
    own = templates.build("mine:v1", parent="base", steps=[{"env": {"PATH": "/x:$PATH"}}])

    for hidden in ("mine:v1", f"mine@{own.release_id}", f"base@{own.release_id}"):
        with pytest.raises(NotFoundError):
            tenant.get(hidden)
    with pytest.raises(NotFoundError):
        tenant.get_build(own.id)
    with pytest.raises(ForbiddenError):
        tenant.tag("base", "everyones", shared=True)
    templates.tag("mine:v1", "everyones", shared=True)

    assert tenant.get("everyones").env["PATH"].startswith("/x:/usr/local/sbin:")
    assert {(t.name, t.shared) for t in tenant.list()} == {("base", True), ("everyones", True)}
    templates.delete("everyones", shared=True)
    with pytest.raises(NotFoundError):
        tenant.get("everyones")


@pytest.mark.slow
def test_a_build_outlives_control_and_an_interrupt_cancels_one(platform, templates):
    steps = [{"run": "echo once >>/count"}, {"run": "echo second; sleep 3"}]
    build = templates.start_build("steady", parent="base", steps=steps)
    next(entry for entry in templates.log(build.id) if entry.text == "second\n")

    platform.kill("control")

    templates.wait(build.id)
    with platform.create(template="steady") as box:
        assert box.files.read("/count") == b"once\n"

    # A test run started in the background hands down SIGINT as ignored.
    command = ["env", "--default-signal=INT", *platform.program, "template", "build", "x"]
    command += ["--parent=base", "--run=seq 7 7; sleep 600"]
    with subprocess.Popen(command, env=platform.env, stderr=subprocess.PIPE, text=True) as cli:
        next(line for line in cli.stderr if line == "7\n")
        cli.send_signal(signal.SIGINT)
        assert "cancelled" in cli.stderr.read()
    assert cli.returncode == 1
    assert list(platform.client.list_sandboxes()) == []


@pytest.mark.slow
def test_a_deleted_template_leaves_the_object_store_once_nothing_needs_it(platform):
    client = platform.new_tenant("tidy")
    client.templates.build("brief", parent="base", steps=[{"run": "echo here >/mark"}])
    manifest, size = platform.sql(
        """SELECT manifest, bytes FROM stored_objects JOIN organisations AS it
        ON it.id = organisation_id WHERE kind = 'disk' AND name = 'tidy'"""
    ).split("|")
    disk = platform.data_dir / "objects" / manifest
    assert int(size) < 2 << 20, "it shares the rest with its parent"
    with pytest.raises(InvalidRequestError, match="has 4096 MiB, and cannot shrink"):
        Sandbox.create("brief", client=client, disk_mib=2048)

    with Sandbox.create("brief", client=client) as box:
        box.suspend()
        client.templates.delete("brief")
        client.templates.prune()
        assert client.get_organisation("tidy").used_stored_bytes > int(size)
        with platform.full(box.info.host or "none"):
            assert box.files.read("/mark") == b"here\n"

    eventually(lambda: not disk.exists())
    assert client.get_organisation("tidy").used_stored_bytes == 0


@pytest.mark.slow
def test_hosts_fetch_shared_templates_ahead_and_evict_only_what_is_unused(spare_platform):
    platform = spare_platform(template_cache_mib=1000, heartbeat_seconds=0.5, pools="{}")
    platform.up_with_workers(2)
    templates = platform.client.templates

    def build(name, **options):
        templates.build(name, parent="base", steps=[{"run": f"touch /{name}"}], **options)
        query = "SELECT release ->> 'disk_sha256' FROM template_releases WHERE id = '{}'"
        return platform.sql(query.format(templates.get(name).release_id))

    def holders(disk):
        return {path.parts[-3] for path in platform.data_dir.glob(f"volume/*/templates/{disk}")}

    used = build("used", shared=True)
    eventually(lambda: holders(used) == {"worker-1", "worker-2"})
    with platform.full("worker-2"), platform.create(template="used") as box:
        platform.client.fleet.cordon("worker-2")
        unused, _, _ = build("unused"), build("newer"), build("newest")

        eventually(lambda: not holders(unused))
        assert box.info.host in holders(used)
        with platform.create(template="unused") as fetched_again:
            assert fetched_again.files.exists("/unused")

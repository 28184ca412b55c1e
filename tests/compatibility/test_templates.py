import secrets
import time

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def name():
    return f"built-{secrets.token_hex(4)}"


def test_a_template_is_built_tagged_and_started(platform, e2b, create, name, tmp_path):
    (tmp_path / "site/deep").mkdir(parents=True)
    for path in ("site/a.txt", "site/deep/b.txt", "site/left.out"):
        (tmp_path / path).write_text(path)
    template = (
        e2b.Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("site/**/*.txt", "pages")
        .set_envs({"PATH": "/opt/tools:$PATH"})
        .run_cmd("echo building as $USER in $PWD")
        .set_start_cmd("python3 -m http.server -d pages 8000", e2b.wait_for_port(8000))
    )
    logs = []

    built = e2b.Template.build(template, f"{name}:v1", memory_mb=512, on_build_logs=logs.append)
    tagged = e2b.Template.assign_tags(f"{name}:v1", ["default", "stable"])
    e2b.Template.remove_tags(name, "v1")
    sandbox = create(name, request_timeout=300)
    commands, files = sandbox.commands, sandbox.files

    assert "building as user in /home/user" in [log.message for log in logs]
    assert tagged.build_id == built.build_id
    assert sorted(it.tag for it in e2b.Template.get_tags(name)) == ["default", "stable"]
    assert commands.run("curl -s localhost:8000/deep/b.txt").stdout == "site/deep/b.txt"
    assert commands.run("find pages -user user -type f | sort").stdout.split() == [
        "pages/a.txt",
        "pages/deep/b.txt",
    ]
    assert files.write("own", "", user="root").path == "/root/own"
    assert "/opt/tools" in commands.run("echo $PATH").stdout
    assert platform.client.templates.get(f"{name}:stable").start.command
    assert [e2b.Template.exists(it) for it in (name, f"{name}x")] == [True, False]


def test_a_failed_step_is_blamed_by_the_clients_own_number(e2b, name):
    template = e2b.Template().from_template("base").set_envs({"A": "b"}).run_cmd("echo no; false")

    build = e2b.Template.build_in_background(template, name, memory_mb=512)
    while (status := e2b.Template.get_build_status(build)).status.value == "building":
        time.sleep(0.5)

    assert (status.status.value, status.reason.step) == ("error", "2")
    assert status.reason.message.endswith("The command exited with 1.\nno")
    assert not e2b.Template.exists(name)


def test_templates_and_their_builds_are_listed_and_deleted(newest, create, name):
    template = newest.Template().from_template("base")
    built = newest.Template.build(template, name, tags=["default", "v1"], memory_mb=512)
    create(f"{name}:{built.build_id}")

    info = newest.Template.get_info(name)
    (build,) = newest.Template.list_builds(name).next_items()

    assert (info.default_build.build_id, info.spawn_count) == (built.build_id, 1)
    assert (build.memory_mb, sorted(build.tags)) == (512, ["default", "v1"])
    assert {name, "base"} <= {it.template_id for it in newest.Template.list().next_items()}
    assert [newest.Template.delete(it) for it in (name, name, "base")] == [True, False, False]

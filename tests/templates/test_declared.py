"""The stack's own Job, with each of its containers run as kubelet would run it."""

import base64
import re

import pytest

from fireyard import Sandbox
from harness.layers import busybox_layer, write_image
from harness.stacks import declare
from infra.k8s.template_builds import FILES_DIR


@pytest.mark.slow
def test_the_stack_builds_its_templates_in_order_for_everyone(platform, publish, tmp_path):
    source = publish(write_image(tmp_path / "image", busybox_layer()), "declared")
    (login,) = source["logins"].values()
    (tmp_path / "app").mkdir()
    (tmp_path / "app/note").write_text("from the context\n")
    (tmp_path / "app/Dockerfile").write_text("FROM tools\nARG N\nCOPY note /note-$N\n")
    templates = {
        "app": {"dockerfile": str(tmp_path / "app/Dockerfile"), "args": {"N": 7}},
        "tools": {
            "image": source["image"],
            "login": login["username"],
            "password": login["password"],
            "run": ["echo $(FIREYARD_URL) $(echo ran) >/mark"],
            "memoryMib": 256,
        },
    }

    stack = declare("dev", {"templates": templates})

    files = {
        k: base64.b64decode(v) for k, v in stack.one("Secret", "templates").inputs["data"].items()
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    pod = stack.one("Job", "templates").inputs["spec"]["template"]["spec"]
    assert login["password"] not in str(pod)
    for container in pod["initContainers"] + pod["containers"]:
        passwords = [e for e in container["env"] if e["name"].endswith("PASSWORD")]
        keys = {e["name"]: e["valueFrom"]["secretKeyRef"]["key"] for e in passwords}
        words = [re.sub(r"\$(\$|\(FIREYARD_URL\))", r"\1", word) for word in container["command"]]
        platform.cli(
            *(word.replace(FILES_DIR, str(tmp_path)) for word in words[1:]),
            env={name: files[key].decode() for name, key in keys.items()},
        )

    tenant = platform.new_tenant("guest")
    assert tenant.templates.get("app").memory_mib == 256
    with Sandbox.create("app", client=tenant) as box:
        assert box.run("cat /mark /note-7").stdout == "ran\nfrom the context\n"


def test_templates_that_cannot_be_built_stop_the_stack_before_anything_is_made():
    stack = declare("dev", {"templates": {"a": {"parent": "b"}, "b": {"parent": "a:v1"}}})

    assert (stack.resources, "are built on each other" in stack.error) == ([], True)

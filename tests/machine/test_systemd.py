"""Templates that boot systemd."""

import pytest

from fireyard import BuildFailedError
from harness.e2b_clients import aimed_at
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SERVICE = """
FROM systemd
COPY <<EOF /etc/systemd/system/counter.service
[Service]
ExecStartPre=sleep 3
ExecStart=sh -c 'echo counting; exec sleep infinity'
[Install]
WantedBy=multi-user.target
EOF
USER root
RUN systemctl enable --now counter && touch /tmp/from-build
USER user
"""


def counter_of(box):
    show = "systemctl show counter --property=ActiveState,MainPID,InvocationID"
    return dict(line.split("=") for line in box.run(show, user="root").stdout.split())


@pytest.fixture(scope="module")
def template(platform, systemd):
    platform.client.templates.build("service", dockerfile_text=SERVICE, vcpus=1, memory_mib=512)
    return "service"


def test_enabled_services_run_at_create_and_survive_fork_and_suspend(platform, template):
    with platform.create(template=template) as box:
        first = counter_of(box)
        assert first["ActiveState"] == "active"
        state = "cat /proc/1/comm; systemctl is-system-running; ls /tmp/from-build"
        assert box.run(state).stdout == "systemd\nrunning\n/tmp/from-build\n"

        (child,) = box.fork()
        with child:
            assert counter_of(child) == first
            assert "counting" in child.run("journalctl -u counter", user="root").stdout
        box.suspend()
        assert counter_of(box) == first

        box.suspend()
        box.resume(from_disk=True)
        booted = counter_of(box)
        assert booted["ActiveState"] == "active"
        assert booted["InvocationID"] != first["InvocationID"]


def test_systemd_restarts_an_agent_that_is_killed(platform, template):
    def agent():
        return box.run("systemctl show --value -p MainPID fireyard-agent").stdout.strip()

    with platform.create(template=template) as box:
        before = agent()
        box.start(f"sleep 1; kill -9 {before}", user="root")

        eventually(lambda: box.files.exists(f"/proc/{before}") is False)
        assert agent() not in ("", "0", before)


def test_an_image_without_systemd_is_refused_unless_systemd_is_optional(platform):
    templates = platform.client.templates

    with pytest.raises(BuildFailedError, match="The image has no systemd"):
        templates.build("plain", parent="base", init="systemd")
    templates.build("plain", parent="base", init="auto")

    with platform.create(template="plain") as box:
        assert box.files.read_text("/proc/1/comm") == "busybox\n"


def test_an_e2b_build_of_an_image_with_systemd_has_it_in_steps_and_sandboxes(platform, template):
    platform.client.templates.build("installed", parent=template, init="none")
    with aimed_at(platform):
        import e2b

        steps = e2b.Template().from_template("installed").run_cmd("systemctl is-active counter")
        e2b.Template.build(steps, "e2b-service", cpu_count=1, memory_mb=512)
        with e2b.Sandbox.create("e2b-service") as box:
            assert box.commands.run("systemctl is-active counter").stdout == "active\n"

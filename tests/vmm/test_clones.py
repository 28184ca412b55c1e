"""What a clone must not inherit: its parent's kernel entropy, or the pool's warm-up command."""

import asyncio
import shlex

import pytest

from fireyard.model.guest_protocol.commands import CommandList
from fireyard.model.guest_protocol.machine import MachineFreeze
from fireyard.model.templates import Start
from fireyard.worker.agent import start_command

# It draws until it is told to stop, and then writes out each value with the time of its draw.
_SPINNER = """
import os, sys, time
draws = []
open(f"/dev/shm/{sys.argv[1]}.started", "w")
while not os.path.exists("/dev/shm/stop"):
    draws.append(f"{os.getrandom(8).hex()} {time.monotonic_ns()}")
    time.sleep(0.001)
with open(f"/dev/shm/{sys.argv[1]}.partial", "w") as file:
    file.write("\\n".join(draws))
os.rename(file.name, f"/dev/shm/{sys.argv[1]}")
"""


def spinner(name):
    return f"python3 -c {shlex.quote(_SPINNER)} {name} >/dev/null 2>&1"


async def draws_of(guest, name):
    text = await guest.sh(
        f"cd /dev/shm; touch stop; until [ -e {name} ]; do sleep 0.2; done; cat {name}"
    )
    return dict(line.split() for line in text.splitlines())


async def repeated_draws(first, second, name):
    """Return the values that both guests drew, each for itself, after the snapshot."""
    ours, theirs = await draws_of(first, name), await draws_of(second, name)
    assert ours.keys() - theirs.keys(), "it did not draw after the snapshot"
    return [value for value in ours.keys() & theirs.keys() if ours[value] != theirs[value]]


async def test_no_process_of_a_clone_draws_from_its_parents_generator(base, restore):
    parent = await restore(base)
    groups = {"command": None, "stray": "", "container": "docker"}
    for name, group in groups.items():
        folder = f"/sys/fs/cgroup/{group}"
        move = "" if group is None else f"mkdir -p {folder}; echo $$ >{folder}/cgroup.procs;"
        await parent.sh(
            f"{move} {spinner(name)} & until [ -e /dev/shm/{name}.started ]; do sleep 0.2; done"
        )
    snapshot = await parent.snapshot()
    assert await draws_of(parent, "command")  # The parent was thawed.

    first = await restore(snapshot)
    await first.sh("sleep 0.5; touch /dev/shm/stop")
    second = await restore(snapshot)

    for name in groups:
        # One value may have been drawn just before the snapshot, and timed just after it.
        assert len(await repeated_draws(first, second, name)) <= 1


@pytest.mark.slow
async def test_a_start_command_does_not_draw_from_its_templates_generator(boot, template, restore):
    start = Start(command=spinner("start"), ready="test -e /dev/shm/start.started")
    release = template.release.model_copy(update={"start": start})
    base = await boot(release)

    first, second = await restore(base), await restore(base)

    assert len(await repeated_draws(first, second, "start")) <= 1


async def test_a_guest_that_is_left_frozen_thaws_by_itself(base, restore):
    guest = await restore(base)
    before = float(await guest.sh("cut -d' ' -f1 /proc/uptime"))

    await guest.channel.call(MachineFreeze(lease_seconds=2))

    assert float(await guest.sh("cut -d' ' -f1 /proc/uptime")) - before >= 2


async def test_a_warm_up_that_is_still_running_is_not_among_the_commands(base, restore, template):
    guest = await restore(base)
    shell = '#!/bin/sh\n[ "$2" = echo ] && exec cat /dev/shm/gate\nexec real-bash "$@"'
    await guest.sh(
        "mkfifo -m 666 /dev/shm/gate; mv /bin/bash /bin/real-bash;"
        f"echo {shlex.quote(shell)} >/bin/bash; chmod +x /bin/bash"
    )
    gate = await guest.start("exec 3>/dev/shm/gate; sleep 9999 >/dev/null 2>&1 &")

    warming = asyncio.ensure_future(start_command.warm_up(guest.channel, template.release))
    async for _ in guest.output(gate):  # This ends once the warm-up is blocked on the gate.
        pass

    listed = (await guest.channel.call(CommandList())).items
    assert "echo" not in [command.command for command in listed]
    await guest.sh("kill $(pidof sleep)")
    await warming

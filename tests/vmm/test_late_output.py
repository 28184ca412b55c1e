"""Output that a command's children write just after its first process has ended."""


async def test_a_filter_that_outlives_its_shell_is_heard_and_an_endless_child_is_not(base, restore):
    guest = await restore(base)
    # The filter is already running, and writes only once the shell's end closes its input.
    filtered = "mkfifo /tmp/ready; exec > >(echo >/tmp/ready; exec sort); read </tmp/ready; seq 3"

    assert await guest.sh(filtered) == "1\n2\n3"
    assert "done" in await guest.sh("echo done; yes &")

"""Every call to the guest agent: its wire name, its arguments and its reply.

Each class is named after its call, so `command.start` is `commands.CommandStart`. Control sends
calls with `control.guest.client.Guest`, and the worker with `worker.agent.channel.GuestChannel`:

    entry = await guest.call(FileDescribe(path="/etc/hosts", user="root"))  # A `FileEntry`.

The agent uses only the standard library, so it cannot import these classes. Its handlers are
listed in `guest/dispatch.py`, and `tests/unit/test_guest_protocol.py` compares the two.

A snapshot keeps the agent that it was taken with. So never rename a call or an argument, and give
each new argument a default, which is not sent.
"""

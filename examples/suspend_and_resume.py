"""Suspend a sandbox, and show that a background process keeps its memory."""

from fireyard import Sandbox

with Sandbox.create() as box:
    # `sort` holds its input in memory until stdin closes.
    sorter = box.start(["sort"], stdin=True)
    sorter.write("written before the suspend\n")

    print("State:", box.suspend().state)  # The sandbox now uses no host.

    # Any process that knows the ids can continue the work.
    same_box = Sandbox.connect(box.id)
    print("State:", same_box.resume().state)
    same_sorter = same_box.command(sorter.id)
    same_sorter.write("written after the resume\n")
    same_sorter.close_stdin()
    print(same_sorter.wait().stdout, end="")

"""The simulator behind `fireyard fleet simulate`.

It replays demand through `fireyard.planning` on a virtual clock, to compare scaling settings. Start
at `replay.py`. In the output, `refusals` are creates that found no capacity.
"""

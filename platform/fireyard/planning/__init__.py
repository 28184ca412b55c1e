"""Pure functions that decide how many VMs to keep warm and how many hosts to run.

The control plane's loops and `fireyard fleet simulate` both call these functions, so a simulation
makes the same decisions as production.
"""

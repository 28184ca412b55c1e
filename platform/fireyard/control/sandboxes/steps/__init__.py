"""The functions that run and undo operations. `state_machine.py` says which does what.

Each step is safe to repeat, on any replica. A step returns the changed row, or None if another
request or replica changed the sandbox first.
"""

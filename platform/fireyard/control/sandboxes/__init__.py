"""The sandbox lifecycle. Start at `state_machine.py`.

A request passes through three layers:

1. One module for each request (`create.py`, `suspend.py`, `resume.py`, ...) checks it, and records
   an operation in the sandbox's row.
2. `executor.py` runs the recorded operation, and undoes the operation if the worker reports an
   error. `state_machine.py` tells the executor how.
3. `steps/` does the work: it calls the worker, and writes the result to the row.

Most requests are a loop: wait for any operation in progress, take one step towards the goal, and
read the row again. So concurrent and repeated requests are safe.
"""

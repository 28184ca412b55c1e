"""The command log, and reading and comparing the steps that `sandboxes/history.py` saves."""

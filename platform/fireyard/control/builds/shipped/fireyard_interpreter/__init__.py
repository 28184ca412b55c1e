"""The server of the `code-interpreter-v1` template, which E2B's code interpreter clients talk to.

It runs in the guest, where it is a top-level package, so its imports are relative.
"""

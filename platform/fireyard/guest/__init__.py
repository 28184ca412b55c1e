"""The agent inside each VM.

The package is copied to a read-only drive as a top-level package, and runs on that drive's own
Python. It therefore uses only relative imports and the standard library. Handlers are blocking
functions on threads, because a file call needs its own thread to act as the caller's user.

`model/guest_protocol` describes every call.
"""

"""Control's side of the object store: hosts' access to it, and the record of what it holds.

Hosts move the bytes. `fireyard.packs` describes the format, and `controllers/storage.py` is the
garbage collector.
"""

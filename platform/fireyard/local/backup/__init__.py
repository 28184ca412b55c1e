"""`fireyard backup`: a self-contained copy of a platform that runs on one server.

`create.py`, `verify.py` and `restore.py` are the commands. `index.py` defines the stored format.
"""

"""Snapshots, volumes and template disks, on this host's data disk and in the object store.

`snapshots`, `volumes` and `templates` keep the local copies. `upload` and `download` move any of
them in the format of `fireyard.packs`, through the links that `access` gets from control.

A snapshot's base is the boot snapshot that it descends from; stored names call it `base`.
"""

"""Snapshots, volumes and template disks, on this host's data disk and in the object store.

A snapshot's base is the boot snapshot that it descends from; stored names call it `base`. A stored
snapshot is one object: its device state, and how its memory and disk differ from its base. A base
is one object too: its memory and agent drive, and how its disk differs from the template's disk.
There are no longer chains.
"""

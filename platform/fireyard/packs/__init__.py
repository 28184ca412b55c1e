"""The format in which snapshots, boot snapshots, template disks and volumes are stored.

A **manifest** maps the ranges of some files to **parts**. A part is up to 512 KiB of a file's
pages, compressed and checksummed on its own. A **pack** is an object that holds several parts. A
save writes packs only for the pages that differ from its parent, and its manifest refers to the
parent's packs for the rest. A restore reads one manifest, never a chain.

This package reads and writes only local files and bytes. The worker moves the packs.
"""

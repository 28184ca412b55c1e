"""Turning OCI images into template disks, for creates and for builds."""

"""Typed wrappers around the Linux host, for the worker, the image builder and `fireyard up`."""

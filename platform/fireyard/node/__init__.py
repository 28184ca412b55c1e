"""Turns an ordinary Kubernetes node into a host, and restores the node when the platform goes.

This runs as a privileged DaemonSet. On AWS the host image does the same work at boot.
"""

"""Fetch credentials from the control plane, and mask their values in replies."""

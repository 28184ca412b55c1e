"""Generates the reference documents from the code. Run it with `scripts/generate-docs`."""

"""Runs the CLI as `python -m fireyard`."""

from fireyard.cli.main import main

main()

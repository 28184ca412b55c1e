"""The data processes, which serve files, command output and ports beside each API process."""

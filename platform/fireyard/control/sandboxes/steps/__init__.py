"""The work behind each operation."""

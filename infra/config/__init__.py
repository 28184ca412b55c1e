"""A stack's settings: their schema for each target, and the reader that validates them."""

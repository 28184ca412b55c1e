"""A stack's settings: their schema, and the reader that validates them."""

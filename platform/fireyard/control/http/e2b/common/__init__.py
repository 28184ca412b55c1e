"""What the E2B routes share: wire formats, errors, tokens, timeouts and dependencies."""

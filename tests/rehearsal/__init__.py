"""The AWS stack from a host's first boot onward, with no account. scripts/rehearse runs it."""

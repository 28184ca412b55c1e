"""The side that faces guests: listeners, DNS, protocol sniffing and certificates."""

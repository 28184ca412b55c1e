"""Growing, shrinking and rolling the fleet. Each round begins with a fresh `Survey`."""

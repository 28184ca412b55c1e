"""Where hosts come from: Auto Scaling groups, or the launcher of a one-machine platform."""

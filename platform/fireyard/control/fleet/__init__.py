"""Scaling, rolling and terminating hosts. `controllers/fleet.py` runs these in a loop."""

"""The loops that the elected replica runs for the whole platform. `schedule.py` lists them."""

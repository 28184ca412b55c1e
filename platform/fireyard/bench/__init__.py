"""`fireyard bench`, which measures Fireyard and a baseline in one run on one machine.

Start at `run.py`. The suites that need only the API import none of the server's dependencies.
"""

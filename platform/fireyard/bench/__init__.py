"""`fireyard bench`: each measure beside its baseline, in one run on one machine.

The suites that need only the API import none of the server's dependencies.
"""

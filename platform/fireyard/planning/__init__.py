"""How many VMs to keep warm, and how many hosts to run. Pure functions of what they are told.

Control's loops and `fireyard fleet simulate` both call these, and nothing else decides.
"""

"""All of control's SQL, as named functions. Each change checks its own precondition.

schema.sql shows the current tables and triggers.
"""

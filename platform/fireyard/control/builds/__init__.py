"""Building templates.

A request becomes instructions, and those become stages of steps, each with a key that sums up all
before it. Steps run in an ordinary sandbox, which is saved after each; a later build starts from
the last snapshot whose key it has too. The last snapshot's disk becomes the release.
"""

"""The side that faces the internet: name resolution and outbound connections."""

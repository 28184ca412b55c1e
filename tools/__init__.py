"""Programs for developing Fireyard. They are not part of the installed package."""

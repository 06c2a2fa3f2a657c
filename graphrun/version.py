"""The release number, on its own so that any layer can read it."""

__version__ = "0.2.0"

"""The JSON graph format. See docs/json-format.md."""

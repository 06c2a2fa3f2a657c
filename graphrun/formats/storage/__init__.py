"""Bytes and text, from files and to them. Nothing here knows a format's fields."""

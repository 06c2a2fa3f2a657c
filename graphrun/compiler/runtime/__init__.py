"""Runs a program: its registers, its memory, and the requests that Python serves."""

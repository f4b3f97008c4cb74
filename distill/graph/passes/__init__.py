"""Passes over a recorded program, one to a file."""

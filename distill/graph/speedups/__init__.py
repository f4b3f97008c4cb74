"""Quicker ways to the same values."""

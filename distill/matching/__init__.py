"""Matching: which of a student's variables should learn from which of a teacher's."""

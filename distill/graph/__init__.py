"""Record a model as a program, name its variables, and run it copied or live.

Every use of PyTorch's private API is in this package.
"""

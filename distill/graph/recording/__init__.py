"""Turn one real run into a program, and undo what it changed."""

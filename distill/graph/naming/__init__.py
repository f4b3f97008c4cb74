"""From the names that users write to the calls and axes that they mean."""

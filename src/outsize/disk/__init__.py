"""`DiskArray`, and running programs on it."""

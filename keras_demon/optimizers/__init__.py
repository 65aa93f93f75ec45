"""The update rules, one to a file."""

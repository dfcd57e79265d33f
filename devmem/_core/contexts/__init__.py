"""`Context`, `Pool`, and the registry that finds the current ones."""

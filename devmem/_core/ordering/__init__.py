"""Which work may still use an allocation, and what must wait for that work."""

"""`share`: one copy of an array for many processes."""

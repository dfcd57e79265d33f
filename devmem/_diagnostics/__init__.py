"""Ways to see memory. They only read the books."""

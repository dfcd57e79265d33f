"""What runs inside each Python process of a `devmem run`. None of it loads NumPy before the program does."""

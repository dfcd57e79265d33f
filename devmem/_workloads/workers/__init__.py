"""`Workers` and `isolated`: calls in processes that can be thrown away."""

"""The policy, in plain Python: buffers, pools and contexts over any back end."""

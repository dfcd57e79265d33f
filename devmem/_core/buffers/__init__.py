"""The typed objects that users hold, and the copies in and out of them."""

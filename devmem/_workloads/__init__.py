"""Work that is larger than a device or a process."""

"""Where Windows and POSIX systems differ. It imports nothing else of devmem's."""

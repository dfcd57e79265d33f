"""`make bench`: devmem and its peers, measured in turn in one process."""

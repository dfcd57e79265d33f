"""`batches`: a data set that is larger than the device."""

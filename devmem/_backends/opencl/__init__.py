"""The OpenCL back end. `observer` works without PyOpenCL, and all the rest is built on that library."""

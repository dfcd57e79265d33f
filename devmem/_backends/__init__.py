"""The only code that imports PyOpenCL or CuPy. `_core/loader.py` loads each back end on first use."""

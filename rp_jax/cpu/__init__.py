"""What the Numba kernels stand on. They serve NumPy arrays, where XLA's CPU code is far slower."""

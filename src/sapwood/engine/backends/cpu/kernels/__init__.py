"""Native kernels, which numba compiles for this processor. Each sums in an order that only its own row decides, so
neither the number of threads nor the rest of a batch changes a bit of its results.
"""

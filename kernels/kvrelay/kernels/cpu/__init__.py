"""The native CPU backend: C++ kernels, and the cores and weights that a host's workers share."""

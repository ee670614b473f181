"""The CPU back end: launchers for the C++ kernels in csrc."""

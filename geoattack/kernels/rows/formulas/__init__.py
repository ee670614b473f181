"""The formulas. The build compiles each module here into one C++ file."""

"""Row-wise formulas, written once and compiled for every back end. The build runs this package without torch."""

"""A few primitives in three back ends. Nothing outside this package knows which one runs."""

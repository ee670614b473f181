"""The plain torch back end: the fallback, and the reference that defines each primitive."""

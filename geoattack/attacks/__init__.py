"""One attack loop, the parts that it joins, and the named attacks."""

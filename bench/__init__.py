import os

# NumPy's threads would spin for tens of milliseconds after a call, on the cores that the next contender needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

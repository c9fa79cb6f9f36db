"""fqi against its peers: `make bench`, or `python -m benchmarks [WORD]` for some of the cases."""

import os

# One core for everyone, unless a benchmark asks for more.
# This must come before NumPy, Numba and torch are imported.
for variable in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
    os.environ[f"{variable}_NUM_THREADS"] = "1"

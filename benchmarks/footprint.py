"""What fqi costs a fresh process: time to import, and memory."""

import statistics
import subprocess
import sys

_IMPORT = """
import time
start = time.perf_counter()
import fqi
print(time.perf_counter() - start)
"""

# On Linux ru_maxrss starts at the parent's, which has torch loaded. VmHWM does not.
_RUN = """
import pathlib, resource, sys
import fqi
fqi.run(fqi.Settings(env="grid64randomobs", wscheme="robust_adversarial", iterations=3))
if sys.platform == "linux":
    status = pathlib.Path("/proc/self/status").read_text()
    print(1024 * int(status.partition("VmHWM:")[2].split()[0]))
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def import_seconds() -> float:
    return statistics.median(_measure(_IMPORT) for _ in range(5))


def peak_megabytes() -> float:
    return _measure(_RUN) / 1e6


def _measure(program: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", program]))

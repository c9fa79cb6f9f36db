"""The main job, and the same as `fqi sweep`:

python experiments/fqi_sweep.py --wscheme robust_adversarial
"""

import sys

try:
    from fqi.cli import main
except ModuleNotFoundError as error:
    sys.exit(
        f"error: {error.name} is not installed for this Python. In the repository's root, run "
        "`make build` and `source .venv/bin/activate`, or `pip install -e .`"
    )
except ImportError as error:
    sys.exit(f"error: {error}")

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))

"""Time to load a folder of finished runs: `python -m benchmarks.reading [--runs N]`.

Each run is a copy of one real run at the default settings, under another seed. The yardstick is a
plain pandas loop that makes the same table. The files are in the page cache for both.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import fqi
from benchmarks import timing


def write_runs(folder: Path, count: int, iterations: int) -> Path:
    flags = f"--env cliffwalk --seed 0 --iterations {iterations} --max-project-steps 10"
    command = [sys.executable, "-m", "fqi", "sweep", *flags.split(), "--out", folder / "one"]
    subprocess.run(command, check=True, capture_output=True)
    (model,) = folder.glob("one/cliffwalk*")
    params = json.loads((model / "params.json").read_text())
    for seed in range(count):
        (run := folder / "runs" / f"{seed:06}").mkdir(parents=True)
        (run / "params.json").write_text(json.dumps(params | {"seed": seed}))
        for name in ("progress.csv", "result.json"):
            shutil.copy(model / name, run)
    return folder / "runs"


def pandas_loop(folder: Path) -> pd.DataFrame:
    logs, settings = {}, {}
    for run in sorted(folder.iterdir()):
        status = json.loads((run / "result.json").read_text())["status"]
        settings[run.name] = {"status": status} | json.loads((run / "params.json").read_text())
        logs[run.name] = pd.read_csv(run / "progress.csv")
    rows = pd.concat(logs, names=["run"]).reset_index("run").reset_index(drop=True)
    return rows.join(pd.DataFrame(settings.values(), list(settings)), on="run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--iterations", type=int, default=300)
    flags = parser.parse_args()
    readers = {"fqi.load_results": fqi.load_results, "pandas.read_csv in a loop": pandas_loop}
    seconds: dict[str, list[float]] = {name: [] for name in readers}
    tables = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_runs(Path(scratch), flags.runs, flags.iterations)
        for _ in range(3):
            for name, read in readers.items():
                start = time.process_time()
                tables[name] = read(folder)
                seconds[name].append(time.process_time() - start)
    ours, theirs = tables.values()
    theirs = theirs.drop(columns="automatic", errors="ignore")
    theirs["kind"] = theirs["kind"].astype("category")
    pd.testing.assert_frame_equal(ours[list(theirs)], theirs)
    rows = [[name, flags.runs, len(ours), f"{min(times):.2f} s"] for name, times in seconds.items()]
    timing.print_table(rows, ["Reader", "Runs", "Rows", "CPU time, best of 3"])


if __name__ == "__main__":
    main()

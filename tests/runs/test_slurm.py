"""`--scheduler slurm`, with stand-ins for sbatch and scancel that run the jobs on loopback."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import dask
import psutil
import pytest

from fqi.cli import main

from watching import HELD, SCHEME, held_processes, launch, started_seeds, statuses, wait_until

pytestmark = pytest.mark.usefixtures("slurm")

SBATCH = """
mkdir -p node && cd node
cp "$1" $$.sh
bash $$.sh > $$.log 2>&1 &
echo $! >> ../submitted
echo Submitted batch job $!
"""
CONFIG = """
jobqueue:
  slurm:
    queue: short
    account: lab
    walltime: "02:00:00"
    cores: 2
    scheduler-options: {host: 127.0.0.1}
    worker-extra-args: [--host, 127.0.0.1, --no-nanny]
    job-script-prologue: ['exec \\']  # so that a job's id is its worker's
    local-directory: .
distributed:
  deploy: {lost-worker-timeout: 100ms}
  comm:
    require-encryption: true
    tls:
      ca-file: HERE/cert.pem
      scheduler: &identity {cert: HERE/cert.pem, key: HERE/key.pem}
      worker: *identity
      client: *identity
"""


def install(name, script):
    Path("bin", name).write_text(f"#!/bin/sh\n{script}")
    Path("bin", name).chmod(0o755)


@pytest.fixture
def slurm(in_tmp_path, monkeypatch):
    monkeypatch.setattr(dask.config, "PATH", str(in_tmp_path))  # dask-jobqueue writes a file there
    Path("bin").mkdir()
    install("sbatch", SBATCH)
    install("scancel", 'echo "$1" >> cancelled; kill "$1"')
    monkeypatch.setenv("PATH", f"{in_tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_a_sweep_over_tls_outlasts_a_job(in_tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=fqi -keyout key.pem -out cert.pem"
    subprocess.run(["openssl", *request.split()], check=True, capture_output=True)
    Path("dask.yaml").write_text(CONFIG.replace("HERE", str(in_tmp_path)))
    Path("my.py").write_text(SCHEME)
    variables = os.environ | {"DASK_CONFIG": str(in_tmp_path / "dask.yaml")}
    with launch(f"{HELD} --seed 1 --scheduler slurm --shard 0/1", env=variables) as sweep:
        try:
            job = held_processes()[0].parent()
            sockets = job.net_connections() + psutil.Process(sweep.pid).net_connections()
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            job.kill()  # as at its time limit
            output = sweep.communicate(timeout=60)[0]
        finally:
            sweep.terminate()
    assert sweep.returncode == 0, output
    assert (statuses(), started_seeds()) == (["finished"], [1, 1])
    submitted = Path("submitted").read_text().split()
    assert len(submitted) == 2
    assert set(Path("cancelled").read_text().split()) == set(submitted)

    script = next(Path("node").glob("*.sh")).read_text()
    directives = {"-p short", "-A lab", "-t 02:00:00", "-n 1", "--cpus-per-task=2", "--mem=8G"}
    assert directives < set(re.findall(r"#SBATCH (.*)", script))
    assert re.search(r"dask_worker tls://127.0.0.1:\d+ .*--nthreads 2 .*--tls-ca-file", script)


def refusal(capsys, flags="--workers 2"):
    assert main(f"sweep --env cliffwalk --scheduler slurm {flags}".split()) == 2
    assert statuses() == []
    return capsys.readouterr().err.splitlines()[-1]


def test_what_is_missing_is_named(capsys, monkeypatch):
    assert "needs --workers N" in refusal(capsys, "")
    with dask.config.set(
        {"jobqueue.slurm.interface": None, "jobqueue.slurm.scheduler-options": {}}
    ):
        assert "set jobqueue.slurm.interface" in refusal(capsys)
    monkeypatch.setenv("PATH", "nowhere")
    assert "needs sbatch" in refusal(capsys)


def launch_two_jobs():
    Path("dask.yaml").write_text("jobqueue: {slurm: {scheduler-options: {host: 127.0.0.1}}}")
    command = "sweep --env cliffwalk --scheduler slurm --workers 2"
    return launch(command, env=os.environ | {"DASK_CONFIG": "dask.yaml"})


def test_ctrl_c_cancels_the_jobs_that_slurm_took():
    install("sbatch", "mkdir taken 2>&- && echo 41 && exit; echo too many jobs >&2; exit 1")
    install("scancel", 'echo "$1" >> cancelled')
    with launch_two_jobs() as sweep:
        assert any("Slurm refused some of the jobs: too many jobs" in line for line in sweep.stdout)
        wait_until(Path("taken").exists)
        sweep.send_signal(signal.SIGINT)
        assert "Traceback" not in sweep.communicate(timeout=60)[0]
    assert (sweep.returncode, Path("cancelled").read_text()) == (130, "41\n")


def test_a_refusal_by_slurm_is_passed_on():
    install("sbatch", "echo invalid partition >&2; exit 1")
    sweep = launch_two_jobs()
    output = sweep.communicate(timeout=60)[0]
    assert output.splitlines()[-1] == "error: Slurm refused a job: invalid partition"
    assert "Traceback" not in output
    assert sweep.returncode == 2

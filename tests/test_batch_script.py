"""docs/train.sbatch, with shell functions in place of Slurm's commands."""

import subprocess

import pytest

from tests.support import ROOT

SLURM = """
scontrol() {{ if [ "$1" = requeue ]; then echo requeued; else echo "PreemptTime={preempted}"; fi; }}
scancel() {{ touch stop; }}
srun() {{ {job}; }}
"""
OUT_OF_TIME = "sleep 0.2; kill -USR1 $$; until [ -e stop ]; do sleep 0.05; done; sleep 0.2"


@pytest.mark.parametrize(
    ("job", "preempted", "outcome"),
    [
        ("true", "None", (0, "")),
        ("return 2", "None", (2, "")),
        ("return 1", "2027-01-01T12:00:00", (0, "requeued")),
        (f"mkdir run/state/step-2; {OUT_OF_TIME}; return 1", "None", (0, "requeued")),
        (f"{OUT_OF_TIME}; return 1", "None", (1, "")),
        (f"{OUT_OF_TIME}; return 1", "2027-01-01T12:00:00", (0, "requeued")),
        (f"{OUT_OF_TIME}; return 0", "None", (0, "")),
    ],
    ids=[
        "finished",
        "failed",
        "pre-empted",
        "out of time",
        "nothing saved",
        "pre-empted by USR1",
        "finished just in time",
    ],
)
@pytest.mark.parametrize("out", [["--out", "run"], ["--out=run"]])
def test_a_job_is_requeued_where_that_helps(out, job, preempted, outcome, tmp_path):
    (tmp_path / "run/state/step-1").mkdir(parents=True)
    script = SLURM.format(job=job, preempted=preempted) + (ROOT / "docs/train.sbatch").read_text()
    variables = "SLURM_JOB_ID=1 SLURM_JOB_NODELIST=node SLURM_CPUS_PER_TASK=1"
    command = ["bash", "-c", variables + script, "train.sbatch", "pretrain", *out]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.strip()) == outcome

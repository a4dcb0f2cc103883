"""serve.sh and slurm.sh, with stand-ins for vLLM's and Slurm's commands."""

import re
import signal
import subprocess

import pytest

from launching import ROOT

SLURM = ROOT / "configs/accelerate/slurm.sh"


def write_commands(folder, **scripts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)


def test_the_server_starts_with_the_vllm_command_of_the_chosen_environment(tmp_path):
    write_commands(tmp_path / "on-path", vllm='echo on-path "$@"')
    write_commands(tmp_path / "own env/bin", vllm='echo chosen "$@"', python="exit 1")

    def serve(**variables):
        environment = {"PATH": f"{tmp_path}/on-path:/usr/bin:/bin", "HOME": str(tmp_path), **variables}
        command = [ROOT / "scripts/serve.sh", "a/model", "--port", "9"]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    assert serve().stdout.startswith("on-path serve a/model --served-model-name a/model --host 127.0.0.1")
    assert re.fullmatch(r"chosen serve a/model .* --port 9\n", serve(VLLM_PYTHON="own env/bin/python").stdout)
    missing = serve(VLLM_PYTHON="absent/bin/python")
    assert missing.returncode == 2 and "absent/bin/python" in missing.stderr
    assert "--no-enable-chunked-prefill" in serve(VLLM_TARGET_DEVICE="cpu").stdout
    # What install_vllm.sh installs comes before the PATH. This Python makes a `vllm` in place of an environment.
    write_commands(tmp_path / "made", python="true", vllm="echo installed")
    write_commands(tmp_path, maker=f'mkdir -p "$3" && cp -r {tmp_path}/made "$3/bin"')
    variables = {"HOME": str(tmp_path), "PYTHON": str(tmp_path / "maker"), "PATH": "/usr/bin:/bin"}
    subprocess.run([ROOT / "scripts/install_vllm.sh"], env=variables, check=True)
    assert serve().stdout == "installed\n"


def test_the_trainer_is_stopped_when_one_of_its_servers_dies(tmp_path):
    trainer = "(trap 'echo saved; exit 143' TERM; touch started; for _ in {1..1000}; do sleep 0.01; done); exit $?"
    server = "until [ -e started ]; do sleep 0.01; done; echo out of memory"
    write_commands(tmp_path, vllm=server, accelerate=trainer)
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path), "SERVER_GPUS": "0", "TRAINER_GPUS": "1"}
    command = [ROOT / "scripts/train_with_vllm.sh", "a/model", "a.yaml"]
    ended = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "saved\n")
    assert "has died. vllm-8000.log ends:\nout of memory" in ended.stderr


class Job:
    """slurm.sh, whose trainer says when it is asked to stop, and exits when the test tells it to."""

    def __init__(self, folder, **variables):
        self.folder = folder
        write_commands(
            folder,
            scontrol='if [ "$1" = show ]; then echo node-a; else echo scontrol "$@"; fi',
            scancel='echo scancel "$@"; kill -TERM "$(cat trainer.pid)"',
            srun="""trap 'echo saving' TERM; echo $$ > trainer.pid; echo started
                    for _ in {1..1000}; do [ -s status ] && break; sleep 0.01; done
                    echo stopped; exit "$(cat status)" """,
        )
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node-a", "SLURM_NNODES": "1", "SLURM_GPUS_ON_NODE": "2"}
        environment = {"PATH": f"{folder}:/usr/bin:/bin", "SECONDS": "80000", **slurm, **variables}
        self.script = subprocess.Popen(
            [SLURM, "a.yaml"], env=environment, cwd=folder, stdout=subprocess.PIPE, text=True
        )
        self.expect("started")

    def expect(self, *lines):
        assert [self.script.stdout.readline().strip() for _ in lines] == list(lines)

    def warn(self):
        """As Slurm does, by the script's own header."""
        self.script.send_signal(signal.Signals["SIG" + re.search(r"#SBATCH --signal=B:(\w+)@", SLURM.read_text())[1]])

    def finish(self, status):
        """What happens after the trainer exits with this status."""
        (self.folder / "status").write_text(str(status))
        self.expect("stopped")
        with self.script:
            rest = self.script.stdout.read().strip()
        assert self.script.returncode == status
        return rest


@pytest.mark.parametrize(
    ("variables", "name"), [({}, "7"), ({"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}, "5_2")]
)
def test_at_the_time_limit_the_job_is_requeued_once_the_trainer_has_saved(tmp_path, variables, name):
    job = Job(tmp_path, **variables)
    job.warn()
    job.expect(f"scancel --signal=TERM {name}", "saving")
    assert job.finish(143) == f"scontrol requeue {name}"


@pytest.mark.parametrize("status", [0, 1, 143])
def test_a_run_that_ends_before_the_warning_is_not_requeued(tmp_path, status):
    assert Job(tmp_path).finish(status) == ""


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_run_that_finishes_or_is_cancelled_after_the_warning_is_not_requeued(tmp_path, cancelled):
    job = Job(tmp_path)
    job.warn()
    job.expect("scancel --signal=TERM 7", "saving")
    if cancelled:
        job.script.terminate()
    assert job.finish(143 if cancelled else 0) == ""


def test_a_cancelled_job_is_not_requeued(tmp_path):
    job = Job(tmp_path)
    job.script.terminate()
    assert job.finish(143) == ""


def test_a_job_too_short_to_make_progress_is_not_requeued(tmp_path):
    job = Job(tmp_path, SECONDS="0")
    job.warn()
    assert job.finish(143) == ""

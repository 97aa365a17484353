import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, write_eyes, write_files

from hpc_retina import UserError, generate, ingest, train
from hpc_retina.cli.main import main
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.context import JobContext
from hpc_retina.cluster.slurm import scheduler, submission
from hpc_retina.config.placement import Placement
from hpc_retina.config.profiles import Profile, load_profile
from hpc_retina.registry import BUILT_IN_METHODS, COMMANDS


def test_help_imports_nothing_heavy():
    code = (
        "import sys, contextlib; from hpc_retina.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['train', 'gan', '--help'])\n"
        "sys.exit(bool({'torch', 'ray', 'numpy', 'submitit'} & sys.modules.keys()))"
    )
    answer = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "--batch-size" in answer.stdout


def test_one_worker_needs_neither_ray_nor_submitit(data, tmp_path):
    code = (
        "import sys; sys.modules['ray'] = sys.modules['submitit'] = None; import hpc_retina\n"
        "hpc_retina.train('vae', data=sys.argv[1], preset='smoke', out=sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", code, data, tmp_path], check=True)
    assert (tmp_path / "run.json").exists()


@pytest.mark.parametrize(
    "command", [*COMMANDS, *(f"train {method}" for method in BUILT_IN_METHODS)]
)
def test_every_flag_has_its_help(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    text = capsys.readouterr().out
    assert text.startswith(f"example: hpc-retina {command} ")
    assert "usage: hpc-retina" in text
    assert "None" not in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train gan --data {data} --out {out} --batchsize 3", "Did you mean --batch-size"),
        ("train gan --data {data} --out {out} --preset kaplen", "Did you mean kaplan"),
        ("train gan --data {data} --out {out} --preset kaplan", "holds 32 px images"),
        ("train gan --data {data} --out {out} --images lots", "--images: Input should be"),
        ("train gan --data {data} --out {out} --batch-size 2 --workers 3", "cannot share a batch"),
        ("train gan --data {data} --out {out} --where split=test", "is in the train split"),
        ("train gan --data {data} --out {out} --nodes 2", "as in --slurm cpu"),
        ("train gan --data {data} --out {out} --slurm cpus", "Did you mean cpu"),
        ("train gan --data {data} --out {out} --config {data}/set.json", "not valid TOML"),
        ("train gan --data {data} --out {data}", "by `ingest`, not `train`"),
        ("train gan --data {out} --out {out}", "does not exist"),
        ("train grader --data {data} --out {out} --preset smoke --target sex", "no column sex"),
        ("train grader --data {data} --out {out} --backbone ./weights", "does not exist"),
        ("train gan --data {data} --out {out} --condition laterality", "mirrored at random"),
        ("train gan --data {data} --out {out} --condition patient", "is no label"),
        ("train gan --data {data} --out {out} --epochs 3", "Did you mean --images"),
        ("train vae --data {data} --out {out} --learning-rate 1", "Did you mean --lr?"),
        ("train gan --data {data} --out {out} --learning-rate 1", "Did you mean --generator-lr"),
        ("train gan --data {data} --out {out} --momentum 0", "Did you mean --adam-beta1"),
        (
            "train gan --data {data} --out {out} --preset kaplan --loss hinge",
            "has no effect",
        ),
        ("train grader --data {data} --out {out} --width 8", "no effect with --network dinov2"),
        ("tune gan --data {data} --out {out} --preset kaplan", "has no effect with --architecture"),
        ("train gam --data {data} --out {out}", "Did you mean gan"),
        ("ingest {out} --out {out}", "does not exist"),
        ("export {data} --out {data}/shards", "files that this command did not make"),
        ("generate {data} --out {out} --count 0", "--count: Input should be greater than 0"),
        ("generate {data} --out {out}", "--count"),
    ],
)
def test_a_mistake_gets_its_cause_and_writes_nothing(line, cause, data, tmp_path, capsys):
    assert main(line.format(data=data, out=tmp_path / "out").split()) == 1
    message = capsys.readouterr().err
    assert cause in message
    assert message.count("\n") <= 3
    assert not (tmp_path / "out").exists()


def test_only_one_of_many_commands_claims_a_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: Attempt.take(tmp_path, None, None), range(8)))
    assert sum(claim is not None for claim in claims) == 1


def unfinished_set(tmp_path):
    folder = write_eyes(tmp_path / "in", "a.png")
    out = ingest(folder, size=16, out=tmp_path / "set")
    (out / "set.json").unlink()
    return folder, out


def test_a_folder_in_the_making_is_left_alone_but_its_copy_is_not(tmp_path):
    folder, out = unfinished_set(tmp_path)
    Attempt.take(out, Attempt.newest(out), None)
    with pytest.raises(UserError, match="already being made, by process"):
        ingest(folder, size=16, out=out)
    assert (ingest(folder, size=16, out=shutil.copytree(out, tmp_path / "b")) / "set.json").exists()


def test_a_silent_scheduler_means_unknown_and_never_dead(tmp_path, monkeypatch):
    folder, out = unfinished_set(tmp_path)
    Attempt.take(out, Attempt.newest(out), "ingest").record_jobs(["41"])
    monkeypatch.setenv("PATH", "")
    with pytest.raises(scheduler.SchedulerSilent, match="Slurm job 41"):
        ingest(folder, size=16, out=out)
    assert not (out / "set.json").exists()


def test_a_job_that_ends_before_its_ids_are_recorded_keeps_its_last_word(tmp_path):
    claim = Attempt.take(tmp_path, None, "train")
    Attempt.read(claim.path).end("it failed at once")
    claim.record_jobs(["41"])
    newest = Attempt.newest(tmp_path)
    assert (newest.failure, newest.job_ids) == ("it failed at once", ["41"])


@pytest.mark.parametrize("profile", sorted((ROOT / "slurm").glob("*.toml")), ids=lambda p: p.stem)
def test_every_shipped_profile_loads(profile):
    assert load_profile(Placement(slurm=profile.stem)).time >= 240


@pytest.mark.parametrize(
    ("typed", "minutes"),
    [("24:00:00", 1440), ("2-00:00:00", 2880), ("1-12", 2160), (90, 90), ("12h", 720), ("5:30", 6)],
)
def test_times_are_read_as_slurm_reads_them(typed, minutes):
    assert Profile.check({"time": typed}).time == minutes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("partiton = 'a'", "Did you mean partition"),
        ("memory = 32", "with its unit"),
        ('account = "a\\n#SBATCH --uid=0"', "one line"),
        ("[sbatch]\nmem = '1G'", "use the key memory"),
    ],
)
def test_a_bad_profile_is_refused(text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        load_profile(Placement(slurm=write_files(tmp_path, {"p.toml": text}) / "p.toml"))


def test_a_dry_run_prints_the_batch_script_and_writes_nothing(data, tmp_path, capsys):
    out = tmp_path / "it's $(here)"
    train("gan", data=data, slurm="gpu-multinode", nodes=3, qos="long", dry_run=True, out=out)
    lines = capsys.readouterr().out.splitlines()
    options = {shlex.split(line)[1] for line in lines if line.startswith("#SBATCH")}
    assert options >= {
        *("--nodes=3", "--gres=gpu:a100:4", "--qos=long", "--time=1440", "--signal=USR2@180"),
        *("--constraint=ib", "--requeue", f"--output={out}/job/logs/%j_0_log.out"),
    }
    assert "module load cuda" in lines
    (srun,) = (line for line in lines if line.startswith("srun"))
    assert shlex.split(srun)[-1] == f"{out}/job/logs"
    assert not out.exists()


def test_generate_is_an_array_and_a_finaliser(trained, tmp_path, capsys):
    generate(trained("gan"), count=99_000, slurm="gpu-multinode", dry_run=True, out=tmp_path)
    array, finaliser = capsys.readouterr().out.split("finaliser")
    assert "--array=0-7%8" in array
    assert "--gres=gpu:a100:1" in array
    assert "--dependency=afterany:" in finaliser
    assert "--gres" not in finaliser


def test_a_job_whose_attempt_was_given_up_does_no_work(tmp_path):
    given_up = Attempt.take(tmp_path, None, "train")
    given_up.end("sbatch timed out")
    successor, done = Attempt.take(tmp_path, given_up, "train"), []
    with pytest.raises(SystemExit, match="given up"):
        submission._as_job(JobContext(given_up, 1), lambda: done.append("old"))
    submission._as_job(JobContext(successor, 1), lambda: done.append("new"))
    assert done == ["new"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("# pasted\r\nimages\N{NO-BREAK SPACE}= 16\r\n", "line 2.*\n.* a no-break space"),
        ("loss = “hinge”", "a left double quotation mark"),
        ("images =", "Write each line as"),
        ('method = "GAN"\nimages = -1', "images: Input should be"),
    ],
)
def test_a_settings_file_s_fault_is_named(text, cause, data, tmp_path):
    (file := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=cause):
        train("gan", data=data, config=file, out=tmp_path / "out")

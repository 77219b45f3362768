"""What `release --config` hands to the flow, and what it refuses."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from nibbleflow.cli.main import app
from nibbleflow.errors import UsageError
from nibbleflow.lifecycle.options import ReleaseOptions

EXAMPLES = Path(__file__).parents[2] / "examples/ci"
COMMAND = get_command(app).commands["release"]
NAMED = 'model = "owner/model"\nname = "m"\n'
DEFAULTS = ReleaseOptions(model="owner/model", name="m")


class ReachedError(Exception):
    pass


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The settings file's folder, which is not the working one."""
    for name in ("repository", "elsewhere"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path / "repository"


@pytest.fixture
def options_of(folder, monkeypatch):
    """Run the command with a settings file, and return the options with which the release would begin."""

    def stop(options):
        raise ReachedError(options)

    def run(content, *flags):
        path = folder / "release.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with pytest.raises(ReachedError) as reached:
            COMMAND.main([*map(str, flags), "--config", str(path)], standalone_mode=False)
        return reached.value.args[0]

    monkeypatch.setattr("nibbleflow.cli.releasing.run_release", stop)
    return run


def test_a_flag_wins_over_the_file(options_of):
    text = NAMED + (
        'recipe = ["max", "gptq"]\nfp8_share = 0.1\nmargin = 5\ntp_size = 2\nexclude = ["a", "b"]\n'
        "weight_only = true\noffline = true\nthinking = false\npromote = false\n"
        'system = """Be brief.\nSay "é"."""\n[[suite]]\ndataset = "mmlu"\nmargin = 1\n'
    )
    from_file = replace(
        DEFAULTS,
        **{"recipe": "max,gptq", "fp8_share": 0.1, "margin": 5, "tp_size": 2, "exclude": ["a", "b"]},
        **{"weight_only": True, "offline": True, "thinking": False, "promote": False},
        system='Be brief.\nSay "é".',
        suite=[{"dataset": "mmlu", "margin": 1}],
    )
    assert options_of(text) == from_file
    # Most of these flags give the option's own default, which must win too.
    flags = "other/model --name n --recipe gptq --fp8-share 0 --margin 3 --tp 1 --exclude c --suite arc-easy"
    switches = "--no-weight-only --no-offline --thinking --promote"
    assert options_of(text, *flags.split(), *switches.split()) == ReleaseOptions(
        model="other/model",
        name="n",
        exclude=["c"],
        thinking=True,
        system=from_file.system,
        suite=[{"dataset": "arc-easy"}],
    )


def test_paths_are_relative_to_the_file_and_flags_to_the_working_folder(options_of, folder):
    (folder / "tuned").mkdir()
    (folder / "marks.py").touch()
    for name in ("q.csv", "shots.csv", "gsm8k", "own.csv", "own.py"):
        Path(name).touch()
    text = (
        'name = "m"\nmodel = "tuned"\nbase_model = "owner/base"\ncandidate = "../export"\nstore = "store"\n'
        'cache_dir = "~/cache"\nengine = "vllm"\nengine_python = "venv/bin/python"\ndataset = "q.csv"\n'
        'shots = "gone.csv"\nother_text = "s3://bucket/t.txt"\nreserve = "none"\nscorer = "marks:mark"\n'
        '[[suite]]\ndataset = "gsm8k"\nshots = "s.csv"\nscorer = "lib/marks.py:mark"\n'
        '[[suite]]\nsource_log = "a.jsonl"\ncandidate_log = "/logs/b.jsonl"\n'
    )
    expected = {
        "model": f"{folder}/tuned",
        "base_model": "owner/base",
        "candidate": f"{folder}/../export",
        "store": f"{folder}/store",
        "cache_dir": f"{Path.home()}/cache",
        "engine_python": f"{folder}/venv/bin/python",
        "dataset": f"{folder}/q.csv",
        "shots": f"{Path.cwd()}/shots.csv",
        "other_text": "s3://bucket/t.txt",
        "reserve": "none",
        "scorer": f"{folder}/marks.py:mark",
        "suite": [
            {"dataset": "gsm8k", "shots": f"{folder}/s.csv", "scorer": f"{folder}/lib/marks.py:mark"},
            {"source_log": f"{folder}/a.jsonl", "candidate_log": "/logs/b.jsonl"},
        ],
    }
    values = options_of(text, "--shots", "shots.csv").to_values()
    assert {name: values[name] for name in expected} == expected
    typed = options_of(text, "--scorer", "own:mark", "--suite", '{"dataset": "own.csv", "scorer": "own:f"}')
    assert typed.scorer == f"{Path.cwd()}/own.py:mark"
    assert typed.suite == [{"dataset": f"{Path.cwd()}/own.csv", "scorer": f"{Path.cwd()}/own.py:f"}]


def test_a_model_in_the_working_folder_is_not_taken_for_the_files(options_of):
    Path("owner/model").mkdir(parents=True)
    with pytest.raises(UsageError, match=r"relative to this file. Write \.\./elsewhere/owner/model"):
        options_of(NAMED)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(options_of, encoding):
    text = NAMED + 'system = """Sé\nbreve."""'
    assert options_of(text.replace("\n", "\r\n").encode(encoding)) == replace(DEFAULTS, system="Sé\nbreve.")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("margn = 1", "no option 'margn'. Did you mean margin?"),
        ("Max-KL = 1", "Did you mean max_kl?"),
        ("tp = 2", "Did you mean tp_size?"),
        ("no-promote = true", "write promote = false"),
        ("dry_run = true", "Give --dry-run on the command line"),
        ("[gate]\nmargin = 1", "no sections but [[suite]]"),
        ('token = "hf_hidden"', "Keep secrets out of this file"),
        ("token = hf_hidden", "line 3: not valid TOML"),
        ('store = "s3://id:hf_hidden@$BUCKET"', "has a variable"),
        ('margin = "3"', "margin cannot be '3'"),
        ("margin = true", "margin cannot be True"),
        ("margin = 101", "margin must be at most 100"),
        ("margin = 2,5", "line 3: not valid TOML"),
        ("margin =\xa02", "an invisible character"),
        ("num_shots = 2.0", "num_shots cannot be 2.0"),
        ('promote = "false"', "promote cannot be 'false'"),
        ("revision = 1234567", "revision cannot be 1234567"),
        ('fp8_share = "0.1"', "a number without quotes"),
        ("recipe = []", "recipe cannot be []"),
        ('exclude = "lm_head"', "valid list"),
        ('store = ""', "store is empty"),
        ('name = "again"', "line 3: not valid TOML (Cannot overwrite a value)"),
        ('exclude = ["a",', "line 3: not valid TOML"),
        (r'dataset = "data\questions.csv"', "Write paths with /"),
        (r'dataset = "data\test.csv"', "dataset holds a control character"),
        (r"store = 'out\store'", "written for Windows"),
        ('store = "C:/models"', "written for Windows"),
        ('[suite]\ndataset = "mmlu"', "the line [[suite]]"),
        ('[[suites]]\ndataset = "mmlu"', "Did you mean suite?"),
        ('[[suite]]\ndataset = "mmlu"\nmax_kl = 1', "In suite 1: max_kl is a setting of the whole release"),
        ('[[suite]]\ndatset = "mmlu"', "In suite 1: There is no option 'datset'. Did you mean dataset?"),
    ],
)
def test_a_mistake_is_refused_with_the_files_name(options_of, folder, line, cause):
    with pytest.raises(UsageError) as refusal:
        options_of(NAMED + line)
    message = str(refusal.value)
    assert message.startswith(f"{folder}/release.toml")
    assert cause in message
    assert "hf_hidden" not in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--report", "absent/report.html"], "--report cannot write to absent/report.html"),
        (["--summary", ""], "--summary cannot write to"),
        (["--report", "out", "--summary", "./out"], "--summary would overwrite out"),
        (["--summary", "../repository/release.toml"], "would overwrite"),
        (["--dataset", "q.csv", "--report", "q.csv"], "would overwrite"),
    ],
)
def test_a_file_that_cannot_be_written_is_refused_before_the_work(options_of, flags, cause):
    with pytest.raises(UsageError, match=cause):
        options_of(NAMED, *flags)
    assert not list(Path().iterdir())


def test_the_example_workflow_runs_with_the_example_settings(options_of):
    steps = yaml.safe_load((EXAMPLES / "release.yml").read_text())["jobs"]["release"]["steps"]
    commands = {step["if"]: shlex.split(step["run"]) for step in steps if {"if", "run"} <= step.keys()}
    settings = (EXAMPLES / "release.toml").read_text()
    judged = options_of(settings, *commands["github.event_name == 'pull_request'"][2:])
    released = options_of(settings, *commands["github.event_name == 'push'"][2:])
    assert released.promote
    assert judged == replace(released, promote=False)
    assert [(suite.title, suite.margin) for suite in released.suites] == [("science", 4)]

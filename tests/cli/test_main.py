"""Top-level options, and the imports that argument parsing must avoid."""

import subprocess
import sys
import tomllib

import pytest

from answerme_jax.cli.main import COMMANDS, main


@pytest.mark.parametrize("flag", ["--version", "--vers"])
def test_main_version_flag_prints_project_version(flag, pytestconfig, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([flag])
    pyproject = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())
    assert capsys.readouterr().out.strip() == pyproject["project"]["version"]


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=" ".join)
def test_main_help_flag_prints_usage(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    help_text = " ".join(capsys.readouterr().out.split())
    assert help_text.startswith(" ".join(["usage: answerme", *command]))
    assert command or "visual question answering" in help_text


@pytest.mark.parametrize(
    "statement",
    [
        "from answerme_jax.cli.main import main; assert main(['train', '--unknown']) == 2",
        "from answerme_jax.cli.main import main; assert main(['export', 'none', '--out=x']) == 2",
        "from answerme_jax.evaluation.predict import predict",
        "from answerme_jax.evaluation.score import score_files",
    ],
    ids=["argument_error", "missing_run", "predict", "score"],
)
def test_framework_independent_code_imports_no_framework(statement):
    program = f"import sys; {statement}; print(*{{'jax', 'tensorflow', 'gin'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


@pytest.mark.parametrize("arguments", [[], ["none", "--questions=q.txt"], ["--labels=none.csv"]])
def test_teach_missing_input_is_reported_before_numpy_is_imported(arguments, tmp_path):
    command = ["teach", *arguments, f"--out={tmp_path / 'student'}"]
    statement = f"from answerme_jax.cli.main import main; assert main({command}) == 2"
    program = f"import sys; {statement}; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "command",
    ["predict q.csv --out", "score p.csv q.csv --report", "score p.csv q.csv --submission"],
)
def test_main_dash_as_output_is_rejected(command, capsys):
    assert main([*command.split(), "-"]) == 2
    assert "standard output is not supported" in capsys.readouterr().err

import subprocess
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()


def make(*words):
    return subprocess.run(["make", *words], cwd=ROOT, capture_output=True, text=True)


def test_every_file_names_the_same_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    environment = yaml.safe_load((ROOT / "environment.yml").read_text())
    assert project["requires-python"] == f">={VERSION}"
    assert f"python={VERSION}" in environment["dependencies"]


def test_a_missing_python_gets_one_line_of_advice(tmp_path):
    result = make("install", "PYTHON=absent-python", f"VENV={tmp_path / 'venv'}")
    assert result.returncode and f"uv python install {VERSION}" in result.stderr.splitlines()[0]


def test_an_interpreter_can_be_used_as_it_is():
    commands = make("--dry-run", "--silent", "gpu", "PYTHON=theirs", "VENV=").stdout.splitlines()
    assert commands and all(command.startswith("theirs -m ") for command in commands)

"""The wheel, installed alone beside the dependencies, and the requirements for reading."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_USE = """
import gin, seqio, seqio_vocabs.tasks
gin.parse_config("include 'seqio_vocabs/configs/objectives/lm.gin'")
assert next(iter(seqio.get_mixture_or_task("seqio_vocabs_demo_lm").get_dataset({"targets": 8})))["targets"].shape[0]
print(seqio_vocabs.tasks.__file__)
"""


@pytest.mark.slow
def test_wheel_works_from_inside_and_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    install = "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"seqio_vocabs", "bin"}
    for name in "seqio_vocabs", "tasks", "configs":
        installed = site / "seqio_vocabs" / name.removeprefix("seqio_vocabs")
        files = [path.relative_to(source / name) for path in (source / name).rglob("*") if path.is_file()]
        assert [file for file in files if not (installed / file).exists()] == []
    for folder, owner in (tmp_path, site), (source, source):
        env = os.environ | {"PYTHONPATH": str(site)}
        result = subprocess.run([sys.executable, "-c", _USE], cwd=folder, env=env, capture_output=True, text=True)
        assert result.stdout.startswith(str(owner)), result.stderr


def test_the_requirements_for_reading_have_the_ranges_of_the_default_install(monkeypatch):
    declared = {}
    monkeypatch.setattr("setuptools.setup", declared.update)
    runpy.run_path(str(ROOT / "setup.py"))
    lines = [line for line in (ROOT / "requirements-reading.txt").read_text().splitlines() if not line.startswith("#")]
    # The default install gets protobuf through TensorFlow, in the range that TensorFlow allows.
    assert lines and set(lines) - {"protobuf"} <= set(declared["install_requires"])

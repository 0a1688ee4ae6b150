"""What loads TensorFlow, and what doesn't."""

import importlib.util

import pytest

from tests.helpers import run_python

WITHOUT_TENSORFLOW = "core tokenizer editing sources objectives migrations cache.store cache.recipes deterministic"


@pytest.mark.slow_after_first
@pytest.mark.parametrize("package", WITHOUT_TENSORFLOW.split())
def test_a_lower_package_imports_no_tensorflow(package):
    code = f"""
import importlib, pkgutil, sys, seqio_vocabs.{package} as package
names = [module.name for module in pkgutil.walk_packages(package.__path__, package.__name__ + ".")]
print(len(list(map(importlib.import_module, names))) > 1, {{"tensorflow", "seqio", "gin"}} & set(sys.modules))
"""
    assert run_python("-c", code) == "True set()\n"


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["seqio_vocabs, gin", "gin, seqio_vocabs"])
def test_gin_has_our_names_after_a_bare_import(imports):
    code = f"import {imports}; gin.parse_config('seqio_vocabs.LM.field = 7'); print(seqio_vocabs.LM().field)"
    assert run_python("-c", code) == "7\n"


@pytest.mark.parametrize("name", ["setup", "tests"])
def test_the_checkouts_other_files_arent_in_the_package(name):
    assert importlib.util.find_spec(f"seqio_vocabs.{name}") is None

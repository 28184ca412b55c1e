"""The rules that the layout of infra/ must keep."""

import pkgutil
import subprocess
import sys
from importlib.metadata import packages_distributions

from harness.platform import REPOSITORY

INFRA = REPOSITORY / "infra"


def test_no_name_in_a_folder_that_pulumi_runs_shadows_a_library():
    folders = [str(INFRA), str(INFRA / "policy")]
    names = {module.name for module in pkgutil.iter_modules(folders)} - {"__main__"}

    assert "stack" in names
    assert not names & {*sys.stdlib_module_names, *packages_distributions()}


def test_the_kubernetes_package_imports_nothing_from_aws():
    modules = [f"infra.k8s.{module.name}" for module in pkgutil.iter_modules([str(INFRA / "k8s")])]
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True)

    assert "infra.k8s.pods" in loaded.split()
    assert not {"infra.aws", "pulumi_aws"} & set(loaded.split())

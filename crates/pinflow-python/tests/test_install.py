"""Installing as a user would, into a new virtual environment outside the checkout."""

import os
import re
import subprocess
import venv

import pytest

from support import ROOT, run_python

pytestmark = pytest.mark.install


def readme_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_new_environment_runs_the_readme_s_example(origin, tmp_path):
    wheel = os.environ.get("PINFLOW_WHEEL")
    if origin == "wheel" and not wheel:
        pytest.skip("set PINFLOW_WHEEL to a built wheel, as .ci/python does")
    if origin == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    # An unoptimised build is much quicker. A clone's files must not share the checkout's folder.
    building = {
        "MATURIN_PEP517_ARGS": "--profile dev",
        "CARGO_PROFILE_DEV_OPT_LEVEL": "0",
        "CARGO_INCREMENTAL": "0",
        "CARGO_TARGET_DIR": str(ROOT / "target/python/clone"),
    }
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("PINFLOW", "PYTHON"))}
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    package = wheel if origin == "wheel" else f"git+{ROOT.as_uri()}"
    pip = ["-m", "pip", "--python", python]
    run_python(*pip, "install", "--no-compile", package, env=plain | building, timeout=900)

    installed = run_python(*pip, "freeze", env=plain).stdout.splitlines()
    assert [re.match(r"\w+", line)[0] for line in installed] == ["numpy", "pinflow"]
    done = subprocess.run(
        [python, "-c", readme_example()], cwd=tmp_path, env=plain, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")

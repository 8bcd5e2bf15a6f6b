"""`./run`, on a copy beside stand-ins for Python and pip, so that nothing is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    os.name != "posix" or sys.version_info < (3, 14), reason="needs bash and Python 3.14"
)

# Stands in for `python -m venv`, which takes seconds to install pip. This pip only logs its calls.
PYTHON = f"""#!/bin/sh
case "$*" in
  *executable*) echo "$0" ;;
  "-m venv"*)
    "{sys.executable}" -m venv --without-pip "$3"
    echo "#!$3/bin/python" > "$3/bin/pip"
    echo 'import sys; "install" in sys.argv and print("pip", *sys.argv[1:])' \\
      > "$(echo "$3"/lib/python3.*)/site-packages/pip.py" ;;
  *) exec "{sys.executable}" "$@" ;;
esac
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "my project"
    script(root / "run", (Path(__file__).parents[1] / "run").read_text())
    (root / "pyproject.toml").write_text("first")
    script(tmp_path / "bin" / "python3.15", PYTHON)
    for tool in ("bash", "cat", "dirname", "grep", "rm", "tee"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return root


def run(root, **variables):
    environment = {"PATH": str(root.parent / "bin"), "HOME": str(root.parent), **variables}
    command = ["./run", "python", "-c", "import sys; print(sys.prefix)"]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def installs(root):
    done = run(root)
    assert done.stdout == f"{root / '.venv'}\n", done.stderr
    return "pip install" in done.stderr


def test_installs_once_and_again_after_an_edit_without_losing_packages(project):
    assert [installs(project), installs(project)] == [True, False]
    (project / ".venv" / "mine").touch()
    (project / "pyproject.toml").write_text("second")
    (packages,) = project.glob(".venv/lib/python3.*/site-packages")
    (packages / "cut_off-1.dist-info").mkdir()
    assert installs(project)
    assert (project / ".venv" / "mine").exists()
    assert not (packages / "cut_off-1.dist-info").exists()


def test_pyenv_shims_that_fail_inside_the_project(project):
    shims = project.parent / "bin"
    (shims / "python3.15").rename(shims / "real")
    script(shims / "python3.14", "#!/bin/sh\nexit 127\n")
    script(shims / "python3", f'#!/bin/sh\n[ "$PWD" = / ] && exec "{shims}/real" "$@"\n')
    assert installs(project)


@pytest.mark.parametrize("damage", ["empty", "python gone", "pip broken", "moved"])
def test_a_half_made_or_foreign_environment_is_made_again(project, damage):
    venv = project / ".venv"
    venv.mkdir()
    if damage != "empty":
        installs(project)
    if damage == "python gone":
        (venv / "bin" / "python").unlink()
        (venv / "bin" / "python").symlink_to("/no/such/python")
    elif damage == "pip broken":
        (venv / "installed-dev").unlink()
        next(venv.rglob("pip.py")).write_text("raise ImportError")
    elif damage == "moved":
        project = project.rename(project.with_name("elsewhere"))
    assert installs(project)
    assert str(project) in (project / ".venv" / "bin" / "pip").read_text()


def test_without_a_python_nothing_is_deleted(project):
    installs(project)
    done = run(project, PYTHON="python2")
    assert done.returncode == 1
    assert "needs Python 3.14 or later" in done.stderr
    assert not installs(project)

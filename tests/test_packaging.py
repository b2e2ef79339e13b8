"""Every way to install Bee, each into a clean environment outside the checkout.

`make test-dist` builds the wheels from the sdists, and names their folder in BEE_DIST.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from bee_core.testing.tiny_models import write_tiny_model

ROOT = Path(__file__).resolve().parent.parent
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
PROJECTS = {"core": Path(), **{name: Path("plugins", name) for name in PLUGINS}}
LEFT_BY_BUILDS = (".*", "build", "dist", "wheelhouse", "*.egg-info", "*.so", "__pycache__")

RUN = "run -m model.gguf --backend cpu -t 1 -p abab -n 9"
PLAN = "plan --backend cpu --memory 64G -c 512 --no-advice -m"
# Those of benchmarks/synth_gguf.py that a plugin needs, as hollow files.
SHAPES = ("bonsai2-27b", "gemma4-12b", "gpt-oss-20b", "qwen3.6-27b-mtp")
# What works with each plugin and no other.
FEATURES = {
    "backend_cuda": "plan -m model.gguf --backend cuda --memory 24G",
    "backend_metal": "plan -m model.gguf --backend metal --memory 16G",
    "cache_disk": f"{RUN} --cache-disk 8",
    "completion": "completion bash",
    "control_adaptive": f"{RUN} -md model.gguf --spec-dm-controller fringe",
    "embeddings": "plan -m model.gguf --backend cpu --pooling last",
    "guard_reasoning": f"{RUN} --reasoning-loop-guard stop",
    "kvquant_kvarn": f"{RUN} -ctk kvarn4 -ctv kvarn3",
    "kvquant_turbo": f"{RUN} -ctk turbo3 -ctv turbo3_tcq",
    "library": "models list",
    "model_bonsai": f"{PLAN} bonsai2-27b.gguf",
    "model_gemma": f"{PLAN} gemma4-12b.gguf",
    "model_gpt_oss": f"{PLAN} gpt-oss-20b.gguf",
    "model_llama_like": f"{PLAN} smollm3.gguf",
    "ollama": "plan -m model.gguf --no-ollama-api",
    "router": "plan -m model.gguf --models-max 1",
    "server": "serve --help",
    "spec_copyspec": f"{RUN} --spec-type copyspec",
    "spec_ddtree": f"{RUN} -md model.gguf --spec-branch-budget 4",
    "spec_dflash": f"{RUN} -md dflash.gguf --spec-type dflash",
    "spec_mtp": f"{PLAN} qwen3.6-27b-mtp.gguf --spec-type mtp",
    "vision": "mmproj --help",
}
EXTEND_THE_SERVER = ("ollama", "router")
# Heavy libraries are imported late, so only this shows that a package declares them all.
IMPORT_EVERY_MODULE = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    try:
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    except ModuleNotFoundError as fault:
        if fault.name not in ("cupy", "cupy_backends", "pytest", "torch"):  # Of the extras.
            raise
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif("BEE_DIST" not in os.environ, reason="`make test-dist` runs these"),
]


class Environment:
    """A new virtual environment, activated in a shell that stands in `folder`."""

    def __init__(self, folder):
        self.folder, venv = folder, folder / "venv"
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        self.variables = os.environ | {
            "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
            "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
            "PYTHONDONTWRITEBYTECODE": "",
            "PIP_COMPILE": "0",  # Most of what is installed is never imported.
        }

    def run(self, line, status=0, cwd=None, text=""):
        options = {"cwd": cwd or self.folder, "env": self.variables, "input": text}
        done = subprocess.run(line, shell=True, capture_output=True, text=True, **options)
        assert done.returncode == status, f"{line}\n{done.stdout}{done.stderr}"
        return done

    def plugins(self):
        found = json.loads(self.run("bee plugins --json").stdout)["plugins"]
        assert not any(plugin["fault"] for plugin in found), found
        return [plugin["name"] for plugin in found]

    def reply(self, flags=""):
        return json.loads(self.run(f"bee {RUN} --temp 0 --json {flags}").stdout)["tokens"]


@pytest.fixture
def clean(tmp_path, tiny, random_dflash):
    shutil.copy(tiny("qwen3"), tmp_path / "model.gguf")
    shutil.copy(random_dflash("qwen3"), tmp_path / "dflash.gguf")
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    write_tiny_model(folder / "smollm3.gguf", "smollm3", like="llama")
    for shape in SHAPES:
        script = [sys.executable, ROOT / "benchmarks/synth_gguf.py", "--hollow", "--layers", "6"]
        subprocess.run([*script, shape, folder / f"{shape}.gguf"], check=True)
    return list(folder.iterdir())


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository") / "bee"
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(*LEFT_BY_BUILDS))
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Everything"]):
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
    return folder


def built(project, suffix):
    (path,) = (ROOT / os.environ["BEE_DIST"]).glob(f"bee_{project}-*{suffix}")
    return path


def is_compiled_in(path):
    return path.suffix in (".pyx", ".pxi") or "native" in path.parts


@pytest.mark.parametrize("project", PROJECTS)
def test_a_wheel_holds_what_is_read_at_run_time_and_no_more(project, repository):
    folder = repository / PROJECTS[project]
    sources = [path.relative_to(folder) for path in folder.glob("bee_*/**/*") if path.is_file()]
    with zipfile.ZipFile(built(project, ".whl")) as wheel:
        (licence,) = (name for name in wheel.namelist() if name.endswith("/licenses/LICENSE"))
        assert wheel.read(licence) == (ROOT / "LICENSE").read_bytes()
        packed = {re.sub(r"\.cpython-.*", ".so", n) for n in wheel.namelist() if "-info/" not in n}
    expected = {str(path) for path in sources if not is_compiled_in(path)}
    expected |= {str(path.with_suffix(".so")) for path in sources if path.suffix == ".pyx"}
    assert packed == expected | {f"{path.parts[0]}/py.typed" for path in sources}
    with tarfile.open(built(project, ".tar.gz")) as sdist:
        assert not [name for name in sdist.getnames() if name.endswith((".gguf", ".so"))]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_core_runs_alone_and_each_plugin_comes_and_goes(origin, clean, repository, families):
    def install(project):
        url = f"git+{repository.as_uri()}"
        url += "" if project == "core" else f"#subdirectory={PROJECTS[project]}"
        clean.run(f"pip install '{built(project, '.whl') if origin == 'wheel' else url}'")
        clean.run(f"python - bee_{project}", text=IMPORT_EVERY_MODULE)

    for path in families:
        (clean.folder / path.name).symlink_to(path)
    install("core")
    assert clean.plugins() == []
    assert len(clean.reply("-ctk q8_0")) == 9
    for plugin in PLUGINS:
        distribution = f"bee-{plugin.replace('_', '-')}"
        install(plugin)
        if plugin in EXTEND_THE_SERVER:
            install("server")
        clean.run(f"bee {FEATURES[plugin]}")
        clean.run(f"pip uninstall --yes {distribution}")
        assert distribution in clean.run(f"bee {FEATURES[plugin]}", status=2).stderr
        if plugin in EXTEND_THE_SERVER:
            clean.run("pip uninstall --yes bee-server")


def test_the_readmes_line_installs_every_plugin(clean, repository, tmp_path):
    (line,) = re.findall(r"pip install \. \./plugins/\*/?", (ROOT / "README.md").read_text())
    checkout = shutil.copytree(repository, tmp_path / "checkout", symlinks=True)
    clean.run(line, cwd=checkout)
    shutil.rmtree(checkout)
    assert clean.plugins() == sorted([*PLUGINS, "replies"])
    turbo = "-ctk turbo3 -ctv turbo3"
    drafting = "-md dflash.gguf --spec-type dflash,copyspec --spec-branch-budget 4"
    assert clean.reply(f"{turbo} {drafting}") == clean.reply(turbo)
    clean.run("bee doctor --backend cpu -t 1 --only weights/Q4_K,turbo3/")

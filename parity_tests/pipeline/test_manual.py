"""The manual's examples, quotations and links. These tests need the checkout, and are skipped in an installed copy."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from parity_tests.pipeline.command_line import run_twinformer

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not (ROOT / "docs").is_dir() or os.name != "posix", reason="needs a checkout and sh")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("data/**/*.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Commands that install packages, or need a GPU or the reader's files, are in `console` blocks, which are not run.
RUNNABLE_LANGUAGES = ("sh", "python")


def find_code_blocks(page, languages):
    """Return the language and the code of each fenced block in `page` whose language is in `languages`."""
    blocks = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for language, code in blocks if language in languages]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def find_anchors(page):
    """Return the anchor of each heading in `page`, by GitHub's rule: lower case, no punctuation, hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        linked_path = page.parent / relative_path if relative_path else page
        if not linked_path.exists() or (anchor and anchor not in find_anchors(linked_path)):
            broken_links.append(link)
    return broken_links


def run_shell_line(line):
    """Run a plain `twinformer` command in this process, which saves importing torch, and any other line in sh."""
    if line.startswith("twinformer") and not re.search("[|<>]", line):
        result = run_twinformer(*shlex.split(line, comments=True)[1:])
        assert result.status == 0, (line, result)
    else:
        process = subprocess.run(line, shell=True, input=b"continue\n", capture_output=True, timeout=300)
        assert process.returncode == 0, (line, process)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, RUNNABLE_LANGUAGES)], ids=lambda page: page.name
)
def test_documented_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {}
    for language, code in find_code_blocks(page, RUNNABLE_LANGUAGES):
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.splitlines():
            run_shell_line(line)


@pytest.mark.parametrize("name", ["README.md", "README.zh.md"])
def test_readme_quotations_match_their_sources(name):
    quotations = find_code_blocks(ROOT / name, ("py", "text"))
    source_paths = ["reference/attention.py", "torch_impl/model/attention.py", "docs/checking.md"]
    for (_, quotation), source_path in zip(quotations, source_paths, strict=True):
        source = (ROOT / source_path).read_text(encoding="utf-8")
        quoted_lines = [line.removeprefix(">>> ") for line in quotation.splitlines() if line != "..."]
        assert [line for line in quoted_lines if line not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_missing_files_and_anchors_are_reported_as_broken_links(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## The `run` directory\n[a](#the-run-directory) [b](page.md#nowhere) [c](missing.md)\n")
    assert find_broken_links(page) == ["page.md#nowhere", "missing.md"]


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the repository")
def test_installed_copy_works_when_the_user_has_a_data_module(tmp_path):
    """pip installs the last commit, not the working tree."""
    site_directory = tmp_path / "site"
    working_directory = tmp_path / "home"
    offline_options = ["--no-deps", "--no-build-isolation", "--no-index", "-c", ROOT / "constraints.txt"]
    pip_install = [sys.executable, "-m", "pip", "install", *offline_options, "--target", site_directory]
    subprocess.run([*pip_install, f"git+{ROOT.as_uri()}"], check=True)
    working_directory.mkdir()
    (working_directory / "data.py").write_text("raise SystemExit('the user data module was imported')")
    environment = os.environ | {"PYTHONPATH": str(site_directory), "OMP_NUM_THREADS": "1"}
    script = site_directory / "bin/twinformer"

    def run_python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=working_directory, env=environment, encoding="utf-8")

    model_path = run_python("-c", "from reference.runtime.paths import get_data_path; print(get_data_path('model'))")
    assert model_path.startswith(str(site_directory))
    assert run_python(script, "translate", "猫が好きです。") == "我喜欢猫。\n"
    assert run_python("-m", "reference").endswith("我喜欢猫。\n")
    assert float(re.search(r"chrF +(\S+)", run_python(script, "demo"))[1]) > 90
    assert " passed" in run_python("-m", "pytest", "-q", "--pyargs", "parity_tests", "-k", "on_paper or format_1")

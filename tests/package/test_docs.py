"""The docs' samples run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = [page for page in PAGES if samples(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pages_with("python")
def test_the_python_samples_of_a_page_run_as_one_script(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(samples(page, "python")))
    result = subprocess.run(
        [ROOT / ".venv/bin/shardkit", "run", "-n", "2", sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr


@pages_with("cpp")
def test_the_cpp_samples_are_among_the_engine_tests(page):
    def bare(code):
        return re.sub(r"//.*|\s", "", code)

    tested = bare((ROOT / "tests/engine/docs_test.cpp").read_text())
    for sample in samples(page, "cpp"):
        assert bare(sample) in tested, sample


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

"""The docs' examples work as printed, and their links lead somewhere.

`python` and `sh` blocks are run, and an `output` block holds lines that the one before it prints.
Other kinds, such as `console`, are only shown, and .ci/run tries the README's `bash` block.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for pattern in ("*.md", "docs/**/*.md", "benchmarks/*.md", "models/**/*.md")
    for page in sorted(ROOT.glob(pattern))
]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SHELLS = {"python": [sys.executable, "-c"], "sh": ["bash", "-euo", "pipefail", "-c"]}


def examples(page):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    return [(kind, code) for kind, code in blocks if kind in (*SHELLS, "output")]


def assert_printed(shown, printed):
    """The lines come in this order, and `...` stands for any text."""
    lines = iter(printed.splitlines())
    for line in filter(None, map(str.strip, shown.splitlines())):
        pattern = re.compile(".*".join(map(re.escape, line.split("..."))))
        assert any(pattern.fullmatch(each.strip()) for each in lines), f"{line}\n\n{printed}"


def promised(kind, code):
    """What an example says it prints: a comment after `print(...)`, or in a shell `# -> ...`."""
    pattern = r"^ *print\(.*\)  # (.+)$" if kind == "python" else r"# -> (.+)$"
    return [text.removesuffix("...") for text in re.findall(pattern, code, re.MULTILINE)]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@for_each([page for page in PAGES if examples(page)])
def test_the_examples_work_in_order(page, tmp_path):
    for folder in ("models", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "TMPDIR": str(tmp_path)}
    result = None
    for kind, code in examples(page):
        if kind == "output":
            assert_printed(code, result.stdout)
            continue
        assert "/tmp" not in code, "an example keeps its files in the current folder"
        command = [*SHELLS[kind], code]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, f"{code}\n{result.stdout}{result.stderr}"
        for text in promised(kind, code):
            assert text in result.stdout, code


@for_each(PAGES)
def test_the_links_lead_somewhere(page):
    broken = []
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert not set(ROOT.glob("docs/*.md")) - listed

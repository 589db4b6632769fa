import re
import shlex
import sys

import pytest
from support import ROOT, Noisy, error, run

from steadyloader.cli.main import make_parser
from steadyloader.options import OPTIONS


def test_the_page_of_causes_is_current():
    assert run([sys.executable, ROOT / "tools/causes_page.py"]) == (0, (ROOT / "docs/causes.md").read_text())


def test_every_option_is_in_the_table():
    assert set(OPTIONS) <= set(
        re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/usage.md").read_text(), re.MULTILINE)
    )


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_python_examples_run(page):
    (example,) = blocks(page, "python")
    names = {"dataset": Noisy(100, {7: error})}
    exec(example, names)
    list(names["loader"])
    assert {incident.action for incident in names["loader"].incidents} == {"skipped"}
    names.clear()  # the example's classes refer to it


def test_the_readmes_commands_parse():
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    lines += re.findall(r"`(steadyloader [^`]+)`", (ROOT / "README.md").read_text())
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("steadyloader ")]
    assert len(commands) >= 2
    for _, *arguments in commands:
        assert make_parser().parse_args(arguments).execute


def test_the_resume_example_runs():
    (example,) = blocks("docs/resume.md", "python")
    exec(example, names := {"dataset": Noisy(80)})
    assert len(names["rest_of_the_epoch"]) == 5 and not names["loader"].incidents

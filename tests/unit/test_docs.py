import re
import shlex
import sys
from collections import Counter

import pytest
from support import ROOT, Noisy, error, run

from steadyloader.cli.main import make_parser
from steadyloader.options import OPTIONS

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCE = ROOT / "src/steadyloader"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for kind, code in FENCED.findall((ROOT / page).read_text()) if kind == language]


def prose(page):
    return FENCED.sub("", (ROOT / page).read_text())


def in_backticks(page):
    return re.findall(r"`([^`]+)`", prose(page))


def links(page):
    """Return the file and the anchor of each link that stays in the repository."""
    found = []
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        found.append((path.resolve(), anchor))
    return found


def anchors(page):
    """Return the anchors that GitHub gives a page's headings. A repeated heading gets a number."""
    found, seen = set(), Counter()
    for heading in re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def commands(page):
    """Return the arguments of each `steadyloader` command in a page's code, example output and backticks."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    lines += in_backticks(page)
    texts = re.findall(r"(?:^|srun |sudo |\| )steadyloader (.+)", "\n".join(lines), re.MULTILINE)
    for output in blocks(page, ""):
        texts += re.findall(r"(?:  |: )steadyloader (.+)", output)
    texts = [text.replace("[OPTIONS]", "").replace("PID", "1").partition(" > ")[0] for text in texts]
    return [shlex.split(text, comments=True) for text in texts]


def test_the_page_of_causes_is_current():
    page = (ROOT / "docs/reference/causes.md").read_text()
    assert run([sys.executable, ROOT / "tools/causes_page.py"]) == (0, page)


def test_every_option_is_in_the_table():
    assert set(OPTIONS) <= set(
        re.findall(r"^\| `(\w+)` \|", prose("docs/reference/options.md"), re.MULTILINE)
    )


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        assert path.exists()
        if anchor:
            assert anchor in anchors(path), path


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links("README.md")}
    assert [page for page in PAGES if page != "README.md" and (ROOT / page).resolve() not in listed] == []


@pytest.mark.parametrize("page", ["docs/reference/architecture.md", "CONTRIBUTING.md"])
def test_the_paths_that_contributors_are_given_exist(page):
    paths = [text for text in in_backticks(page) if re.fullmatch(r"\w[\w/]*(\.py|/)", text)]
    assert len(paths) > 10
    assert [path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())] == []


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_parse(page):
    for arguments in commands(page):
        if len(arguments) == 1:  # a command's name in a sentence
            with pytest.raises(SystemExit, match=r"^0$"):
                make_parser().parse_args([*arguments, "--help"])
            continue
        parsed = make_parser().parse_args(arguments)
        for name, option in OPTIONS.items():
            value = getattr(parsed, name, None)
            if value is not None and not option.is_repeatable:
                option.parse(value)


def test_commands_are_found_wherever_they_stand():
    crashes = commands("docs/guide/crashes.md")
    assert ["explain", "-"] in crashes  # after a pipe
    assert ["doctor", "--json"] in crashes  # before a redirection and a comment
    assert ["doctor"] in crashes  # in a sentence
    assert any(arguments[:2] == ["replay", "--sample=137"] for arguments in crashes)  # in a report
    assert any(arguments[-1] == "train.py" for arguments in commands("docs/recipes/slurm-torchrun.md"))


@pytest.mark.parametrize("page", ["README.md", "docs/reference/api.md"])
def test_the_python_examples_run(page):
    (example,) = blocks(page, "python")
    names = {"dataset": Noisy(100, {7: error})}
    exec(example, names)
    list(names["loader"])
    assert {incident.action for incident in names["loader"].incidents} == {"skipped"}
    names.clear()  # the example's classes refer to it


def test_the_resume_example_runs():
    (example,) = blocks("docs/guide/preempted.md", "python")
    exec(example, names := {"dataset": Noisy(80)})
    assert len(names["rest_of_the_epoch"]) == 5 and not names["loader"].incidents

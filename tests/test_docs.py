import re

import pytest
import typer

from octavo.cli.main import build_app
from octavo_core.settings.flags import flag_name
from octavo_core.settings.vllm.flags import RULES
from scripts import write_flags_doc
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Those of other programs, and the placeholders of configuration.md.
FOREIGN_FLAGS = {*map(flag_name, RULES), "--config", "--scale", "--help", "--some-name"}
FOREIGN_FLAGS.add("--force-conflicts")  # Helm's

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def flags_of(command):
    flags = {flag for parameter in command.params for flag in parameter.opts}
    return flags.union(*map(flags_of, getattr(command, "commands", {}).values()))


@pytest.fixture(scope="module")
def flags():
    return flags_of(typer.main.get_command(build_app()))


def test_the_tables_of_flags_are_current():
    assert write_flags_doc.PAGE.read_text() == write_flags_doc.render(), "run `make docs`"


@each_page
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`.*?`", "", prose(page)))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@each_page
def test_flags_that_are_named_exist(page, flags):
    named = set(re.findall(r"`(--[a-z-]*[a-z])[` ]", prose(page)))
    assert named - flags - FOREIGN_FLAGS == set()


@each_page
def test_files_that_are_named_exist(page):
    folders = "benchmarks|deploy|gpu_worker|octavo_core|protos|router|scheduler_svc|scripts|tests"
    text = page.read_text()
    named = re.findall(rf"[` ]((?:{folders})/[\w./-]*)", text)
    named += [f"{name.replace('.', '/')}.py" for name in re.findall(r"-m (benchmarks[\w.]+)", text)]
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []

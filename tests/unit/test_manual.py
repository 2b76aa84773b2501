"""What the manual names exists, and its generated parts are current."""

import ast
import re
import runpy
import shlex

import click
import mlflow.cli
import pytest
from support.manual import PAGES, ROOT, blocks

from mlflow_triton import cli
from mlflow_triton.sync import file as sync_file

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def source_texts():
    """Every string literal of the source, with those that span lines joined."""
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("mlflow_triton/**/*.py")]
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return "\n".join(value for value in constants if isinstance(value, str))


@each_page
def test_the_generated_parts_are_current(page):
    refreshed = runpy.run_path(str(ROOT / "docs/generate.py"))["refreshed"]
    assert page.read_text() == refreshed(page.read_text()), "Run `make docs`."


@each_page
def test_each_link_leads_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            assert anchor in anchors(linked), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in PAGES[1:]}


@each_page
def test_each_command_and_flag_exists(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith(("mlflow ", "mlflow-triton ")):
            program, *words = shlex.split(line.replace("[", "").replace("]", ""), comments=True)
            command = cli.main if program == "mlflow-triton" else mlflow.cli.cli
            while isinstance(command, click.Group) and not words[0].startswith("-"):
                command = command.get_command(click.Context(command), words.pop(0))
            flags = {flag for each in command.params for flag in each.opts + each.secondary_opts}
            assert {word for word in words if word.startswith("-")} <= {"-h", *flags}, line


@each_page
def test_each_python_block_parses(page):
    for block in blocks(page, "python"):
        compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def test_each_message_under_troubleshooting_is_one_that_the_source_has(source_texts):
    cells = re.findall(r"^\| (`.*?) \|", prose(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    quoted = [words for cell in cells for words in re.findall(r"`([^`]+)`", cell)]
    assert quoted
    assert [words for words in quoted if words not in source_texts] == []


def test_each_variable_of_the_source_is_listed(source_texts):
    used = set(re.findall(r"\b(?:MLFLOW_)?TRITON_[A-Z_]+\b", source_texts))
    assert used - set(re.findall(r"`(\w+)`", (ROOT / "docs/variables.md").read_text())) == set()


def test_the_sync_file_reads(tmp_path):
    (tmp_path / "file").write_text(blocks("docs/sync.md", "yaml")[0])
    assert sync_file.read(tmp_path / "file").deployments["churn"].options.instances == 2

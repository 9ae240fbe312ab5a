"""The manual and the layout stay true."""

import ast
import re
import runpy
import shlex
from pathlib import Path

import pytest

from nlnet.cli import main
from nlnet.cli.parser import parse
from nlnet.config import load
from nlnet.config.fields import TASKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
BOTTOM_TO_TOP = [
    *(
        "errors",
        "support",
        "pictures",
        "config",
        "runtime",
        "runs",
        "ops",
        "layers",
        "models",
        "data",
        "tasks",
    ),
    *("training", "checking", "serving", "api", "studies", "cli", "__init__", "__main__"),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("nlnet ")]


@EACH_PAGE
def test_commands_in_the_manual_have_real_options_and_fields(page):
    for command in commands(page):
        arguments = parse(command)
        if getattr(arguments, "config", None) and not arguments.config.endswith(".py"):
            assert load(arguments.config, arguments.overrides).task


@EACH_PAGE
def test_links_lead_somewhere(page):
    prose = "".join(page.read_text().split("```")[::2])
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_quickstart_commands_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, *others = [c for c in commands(PAGES[0]) if "--workdir=runs/quickstart" in c]
    assert main([*train, "--config.train.steps=2", "--config.model.nlconv=False"]) == 0
    assert [main(command) for command in others] == [0, 0]
    assert list(tmp_path.rglob("saved_model.pb"))


@pytest.mark.parametrize("index", range(len(blocks(ROOT / "docs/layers.md", "python"))))
def test_the_examples_of_the_layers_run(index):
    names = {}
    exec(blocks(ROOT / "docs/layers.md", "python")[index], names)
    assert "nlnet" in names


def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/config_reference.py"))
    assert (ROOT / "docs/config.md").read_text() == script["page"]()


def test_imports_point_one_way():
    upward = []
    for path in ROOT.glob("nlnet/**/*.py"):
        package = path.relative_to(ROOT / "nlnet").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nlnet"):
                imported = {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
                if max(map(BOTTOM_TO_TOP.index, imported)) > BOTTOM_TO_TOP.index(package):
                    upward.append(f"{path.name} imports {imported}")
    assert upward == []


def test_only_tasks_and_config_compare_a_tasks_name():
    found = [
        f"{path.name}:{node.lineno}"
        for path in ROOT.glob("nlnet/**/*.py")
        if not {"tasks", "config"} & set(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        and any(getattr(part, "value", None) in tuple(TASKS) for part in ast.walk(node))
    ]
    assert found == []

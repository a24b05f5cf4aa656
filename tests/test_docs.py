"""The docs and the pinned lists say what the code does."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from prometheus_client import CollectorRegistry
from typer.main import get_command

import rollcast
from benchmarks.runs import ROOT
from rollcast.cli.app import build_app
from rollcast.serving.metrics import Metrics
from rollcast_config.reading import read_settings
from rollcast_config.settings import check_settings
from rollcast_env_server.metrics import ServerMetrics
from rollcast_inference.replica import Replica
from rollcast_learner.workers.reporting import Reporter
from rollcast_proto.messages import MESSAGES
from rollcast_runtime.health import Health
from rollcast_runtime.inbox import Inbox
from rollcast_runtime.sockets import Network, Security
from tests.support.cluster import rollcast as command

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")), ROOT / "proto/README.md"]
HISTORY = ROOT / "docs/history.md"


def blocks(language, page):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.long
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks("(?:console|python)", p) and p != HISTORY], ids=lambda page: page.name
)
def test_the_commands_and_programs_run(page, tmp_path):
    follow(page, tmp_path)


@pytest.mark.long
def test_a_csv_file_becomes_a_report(tmp_path):
    follow(HISTORY, tmp_path)
    assert "Better than the logged episodes" in (tmp_path / "store.html").read_text()


def follow(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for line in "".join(blocks("console", page)).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "python":
            subprocess.run([sys.executable, *words], cwd=tmp_path, check=True)
            continue
        done = command(*words, cwd=tmp_path)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    for program in blocks("python", page):
        assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=240).returncode == 0


def test_commands_that_need_other_hosts_or_hours_have_real_flags():
    commands = get_command(build_app()).commands
    for page in PAGES:
        for name, rest in re.findall(r"rollcast ([a-z-]+) ([^&#\n]*)", "".join(blocks("sh", page))):
            known = {flag for parameter in commands[name].params for flag in parameter.opts}
            assert set(re.findall(r"--[a-z-]+", rest)) <= known, (page.name, rest)


def test_the_tutorial_shows_its_env_as_it_is():
    assert blocks("py", ROOT / "docs/tutorial.md") == [(ROOT / "examples/parking.py").read_text()]


def test_configs_are_valid():
    assert all(check_settings(tomllib.loads(text)) for page in PAGES for text in blocks("toml", page))
    assert all(read_settings(file).keys() & {"env", "columns"} for file in ROOT.glob("examples/**/*.toml"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            assert (path := page.parent / target if target else page).exists(), (page.name, target)
            assert not anchor or anchor in anchors(path), (
                page.name,
                anchor,
            )


def test_every_page_is_in_the_sites_navigation():
    listed = set(re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text()))
    written = {name for name in listed if not name.startswith("reference/")}
    assert written == {page.relative_to(ROOT).as_posix() for page in PAGES}


def test_the_configuration_page_is_in_step():
    maker = runpy.run_path(ROOT / "docs/make_configuration.py")
    assert maker["PAGE"].read_text() == maker["page"](), "run: python docs/make_configuration.py"


def test_every_metric_message_and_export_is_documented():
    names = set()
    for make in (
        ServerMetrics,
        Replica,
        Metrics,
        Reporter,
        Health,
        lambda r: Network(Inbox(), Security(), 1, r).close(),
    ):
        make(registry := CollectorRegistry())
        names |= {family.name + "_total" * (family.type == "counter") for family in registry.collect()}
    assert names == set(
        re.findall(r"^\| `(rollcast_\w+)` ", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    )
    assert all(f"`{name}`" in (ROOT / "proto/README.md").read_text() for name in MESSAGES)
    assert all(
        getattr(rollcast, name) and f"`{name}" in (ROOT / "docs/python.md").read_text()
        for name in rollcast.__all__
    )


def test_the_env_servers_list_is_the_pinned_dependencies_without_torchs():
    pins, own = (
        {line.partition(";")[0] for line in (ROOT / name).read_text().splitlines()[1:]}
        for name in ("constraints.txt", "deploy/env-server.txt")
    )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {re.match(r"[\w-]+", line)[0].lower() for line in project["dependencies"]}
    assert own <= pins
    assert needed - {pin.split("==")[0] for pin in own} == {
        "torch",
        "safetensors",
        "tensorboard",
        "onnx",
        "onnxruntime",
    }

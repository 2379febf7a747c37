import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import rp_jax as rp
from rp_jax.pipeline.config import flattened, from_file, validated
from rp_jax.pipeline.fields import FIELDS
from tests.support import CONFIG_FILES, documents, libsvm_text, rp_jax

ROOT = Path(__file__).parent.parent


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("train.svm", "test.svm"):
        Path(name).write_text(libsvm_text(*documents(600)))
    Path("model").symlink_to(ROOT / "tests/models/format1-default")
    code = "\n".join(examples_of(page))
    exec(code, {"__name__": "example"})
    printed = capsys.readouterr().out.splitlines()
    for claim in re.findall(r"^print\(.*\)  # (True|\([\d, ]+\))$", code, re.M):
        assert claim in printed
    assert "False" not in printed


def test_the_table_of_fields_is_the_config():
    rows = re.findall(
        r"^\| `([a-z_.0-9]+)` \|([^|]*)\|([^|]*)\|.*\|$",
        (ROOT / "docs/configs.md").read_text().partition("## Fields")[2],
        re.M,
    )
    listed = {name: (default.strip(), paper.strip()) for name, default, paper in rows}
    paper, actual = flattened(rp.paper_config()), {}
    for name, field in FIELDS.items():
        default = f"None ({field.value})" if field.follows_data else str(field.value)
        actual[name] = default, "" if paper[name] == field.value else str(paper[name])
    assert listed == actual


@pytest.mark.parametrize("path", CONFIG_FILES, ids=lambda path: path.name)
def test_every_config_is_valid_and_listed(path):
    validated(from_file(str(path)))
    assert f"`{path.name}`" in (ROOT / "docs/configs.md").read_text()


def test_the_api_reference_has_every_public_name_with_its_arguments():
    page = (ROOT / "docs/api.md").read_text()
    assert set(re.findall(r"`rp\.(\w+)", page)) == set(rp.__all__)
    for name, listed in re.findall(r"^\| `(rp[\w.]+)\((.*?)\)`", page, re.M):
        function = pkgutil.resolve_name(name.replace("rp.", "rp_jax:"))
        actual = inspect.signature(function.__init__ if inspect.isclass(function) else function)
        assert re.findall(r"\w+", listed) == [p for p in actual.parameters if p != "self"], name


@pytest.mark.parametrize("command", ["train", "evaluate", "predict", "project", "inspect"])
def test_the_api_reference_has_every_option_of_a_command(command, capsys):
    with pytest.raises(SystemExit):
        rp_jax(command, "--help")
    options = set(re.findall(r"--[a-z]+", capsys.readouterr().out)) - {"--help"}
    assert options <= set(re.findall(r"--[a-z]+", (ROOT / "docs/api.md").read_text()))


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|\.json|/))`", (ROOT / "docs/architecture.md").read_text())
    places = ROOT, ROOT / "rp_jax", ROOT / "rp_jax/data"
    assert [path for path in paths if not any((place / path).exists() for place in places)] == []


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if heading else [""]
            assert heading in {re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles}

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import rp_jax as rp
from rp_jax.pipeline.config import flattened, from_file, validated
from tests.support import CONFIG_FILES, documents, libsvm_text

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/projections.md",
        "docs/layers.md",
        "docs/initializers.md",
        "docs/own-data.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.svm", "test.svm"):
        Path(name).write_text(libsvm_text(*documents(600)))
    Path("model").symlink_to(ROOT / "tests/models/format1-default")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": "example"})


def test_the_table_of_fields_is_the_config():
    rows = re.findall(
        r"^\| `([a-z_.0-9]+)` \|([^|]*)\|([^|]*)\|.*\|$",
        (ROOT / "docs/configs.md").read_text().partition("## Fields")[2],
        re.M,
    )
    listed = {
        name: (default.strip(), (paper.strip() or default.strip())) for name, default, paper in rows
    }
    default, paper = flattened(rp.default_config()), flattened(rp.paper_config())
    actual = {name: (str(default[name]), str(paper[name])) for name in default}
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


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if heading else [""]
            assert heading in {re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles}

import configparser
import inspect
import json
import re

from benchmarks.gpu import results
from matrix.cache import ROOT
from scripts.api_reference import list_members, list_parameters, list_public_objects
from scripts.write_tables import render_pages


def test_generated_doc_blocks_are_current():
    """If not, run `python -m scripts.write_tables`."""
    assert [path.name for path, text in render_pages().items() if path.read_text() != text] == []


def test_doc_links_resolve():
    pages = render_pages()
    for page, text in pages.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", pages[path], re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, target, anchor)


def test_public_functions_document_their_parameters():
    undocumented = []
    for objects in list_public_objects().values():
        members = [list_members(value) for value in objects.values() if inspect.isclass(value)]
        for name, value in (item for group in (objects, *members) for item in group.items()):
            if inspect.isfunction(value) or inspect.ismethod(value):
                names = [parameter.name for parameter in list_parameters(value)]
                docstring = value.__doc__ or ""
                undocumented += [(name, key) for key in names if not re.search(rf"`{key}`|\b{key}: ", docstring)]
                undocumented += [] if docstring else [(name, "no docstring")]
    assert undocumented == []


def test_wheel_lists_every_package_and_requires_only_packaging():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    actual = {
        path.parent.relative_to(ROOT).parts
        for top in ("dscompat", "shims")
        for path in (ROOT / top).rglob("__init__.py")
    }
    assert set(setup["options"]["packages"].split()) == {
        ".".join(("dscompat",) * (parts[0] == "shims") + parts) for parts in actual
    }
    assert setup["options"]["install_requires"].split() == ["packaging"]


def test_stored_gpu_results_render_as_a_table():
    """The sample is of a rehearsal on a CPU."""
    actual = json.loads((ROOT / "tests/samples/gpu-results-v1.json").read_text())
    assert "| DPO | 5.40 | 0.19 / 1.01 | 0.90 | 557 / 618 | 3e-07 | missed |" in results.format_markdown(actual)
    assert not results.has_failures(actual)
    actual["speed"]["dpo"]["trl"]["losses"][-1] += 0.2
    assert results.has_failures(actual)

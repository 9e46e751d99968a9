"""What import-linter's contracts in pyproject.toml miss, since they skip imports for typing."""

import graphlib

import grimp
import pytest


@pytest.fixture(scope="module")
def imports():
    """Every import within the package, including those in functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("edgellm", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def cycle_in(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_files_import_each_other_in_a_circle(imports):
    assert cycle_in(imports) is None


def test_the_runtimes_subpackages_import_one_way(imports):
    def subpackage(module):
        return ".".join(module.split(".")[:3])

    merged = {}
    for module, imported in imports.items():
        if module.startswith("edgellm.runtime."):
            name = subpackage(module)
            merged.setdefault(name, set()).update(set(map(subpackage, imported)) - {name})
    assert merged
    assert cycle_in(merged) is None

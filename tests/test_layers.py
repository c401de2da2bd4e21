"""Imports run one way: from the command down to the basics."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import networkx as nx

import planner

ROOT = Path(__file__).parent.parent
# Each row may import from itself and the rows above it. Folders in one row know nothing of each other.
LAYERS = (
    "support",
    "ir",
    "cost",
    "formats",
    "passes",
    "memory",
    "solvers",
    "pipeline",
    "analysis importing",
    "torch jax paddle onnx",
    "sources",
    "api text",
    "__init__",
)
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
FRAMEWORKS = {
    "torch": "torch",
    "transformers": "torch",
    "jax": "jax",
    "flax": "jax",
    "paddle": "paddle",
    "onnx": "onnx",
}


def nodes(package):
    for path in sorted((ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.relative_to(ROOT), node


def imports(package):
    """Each file with each dotted name that it imports, at the top or within a function."""
    for path, node in nodes(package):
        if isinstance(node, ast.Import):
            yield from ((path, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(path.parts[:-1]))
            yield from ((path, f"{module}.{alias.name}") for alias in node.names)


def layer(path):
    return path.with_suffix("").parts[1]


def module_name(path):
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def test_every_module_has_a_rank():
    assert {layer(path.relative_to(ROOT)) for path in (ROOT / "planner").rglob("*.py")} == RANKS.keys()


def test_no_layer_reaches_a_later_one():
    edges = {(layer(path), name.split(".")[1]) for path, name in imports("planner") if name.startswith("planner.")}
    assert ("pipeline", "solvers") in edges
    assert {(own, other) for own, other in edges if own != other and RANKS[other] >= RANKS[own]} == set()


def test_no_modules_import_each_other_in_a_cycle():
    modules = {module_name(path.relative_to(ROOT)) for path in (ROOT / "planner").rglob("*.py")}
    graph = nx.DiGraph()
    for path, name in imports("planner"):
        graph.add_edge(module_name(path), name if name in modules else name.rpartition(".")[0])
    assert graph.has_edge("planner.pipeline.planning", "planner.pipeline.splitting")
    cycles = [sorted(group) for group in nx.strongly_connected_components(graph) if len(group) > 1]
    assert cycles == []


def test_the_package_never_imports_itself_by_name():
    absolute = [node for _, node in nodes("planner") if isinstance(node, ast.ImportFrom) and not node.level]
    assert [node.module for node in absolute if node.module.split(".")[0].endswith("planner")] == []


def test_a_framework_is_imported_only_in_its_own_folder():
    found = {
        (layer(path), FRAMEWORKS[top]) for path, name in imports("planner") if (top := name.split(".")[0]) in FRAMEWORKS
    }
    assert ("torch", "torch") in found
    assert {pair for pair in found if pair[0] != pair[1]} == set()


def test_the_product_uses_no_mocks():
    found = {path.as_posix() for path, name in (*imports("planner"), *imports("cli")) if name.startswith("unittest")}
    assert found == set()


def test_private_names_of_pytorch_stand_in_one_module():
    used = [(path, name) for path, name in imports("planner") if name.startswith("torch")]
    used += [(path, ast.unparse(node)) for path, node in nodes("planner") if isinstance(node, ast.Attribute)]
    private = {path.name for path, name in used if re.match(r"(torch|aten)(\.\w+)*\._[a-zA-Z]", name)}
    assert private == {"compat.py"}


def test_only_its_own_file_uses_a_plans_private_names():
    private = {name for name in (*dir(planner.Plan), *planner.Plan.__annotations__) if re.match("_[a-z]", name)}
    used = {
        path.as_posix()
        for path, node in nodes("planner")
        if (isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self")
        or (isinstance(node, ast.keyword) and node.arg in private)
    }
    assert used <= {"planner/pipeline/result.py"}


def test_the_command_uses_only_public_names():
    public = {*planner.__all__, "__version__", *(f"text.{name}" for name in planner.text.__all__)}
    ours = {name for _, name in imports("cli") if "planner" in name.split(".")[0]}
    assert "recompute_planner.plan" in ours
    assert {name.removeprefix("recompute_planner.") for name in ours} <= public
    fields = [ast.unparse(node) for _, node in nodes("cli") if isinstance(node, ast.Attribute)]
    assert [name for name in fields if re.search(r"(?<!self)\._[a-z]|\.simulations\b", name)] == []

"""The rules of the source's layout."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import steadyloader

LAYERS = """
    __main__ cli commands loader installation engine spawning diagnosis dataset packed_list forksafety
    transport forensics options report torch_private system _version
""".split()  # noqa: SIM905
"""Imports point down this list, never up."""
PACKAGE = Path(steadyloader.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if path.stem not in ("__init__", "sitecustomize")
}


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            yield from MODULES.keys() & {base, *(f"{base}.{alias.name}" for alias in node.names)}


GRAPH = {module: set(imports_of(module)) for module in MODULES}


def layer(module):
    return module.split(".")[1]


def test_imports_point_one_way():
    edges = {(one, other) for one in GRAPH for other in GRAPH[one]}
    assert [edge for edge in edges if LAYERS.index(layer(edge[1])) < LAYERS.index(layer(edge[0]))] == []
    assert set(map(layer, MODULES)) == set(LAYERS)


def test_no_module_imports_itself_by_way_of_others():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(MODULES)


def engine_folder(module):
    return module.split(".")[2]


def test_the_engines_folders_import_each_other_one_way():
    folders = {}
    for module in MODULES:
        if layer(module) == "engine":
            imported = {engine_folder(other) for other in GRAPH[module] if layer(other) == "engine"}
            folders.setdefault(engine_folder(module), set()).update(imported - {engine_folder(module)})
    assert set(graphlib.TopologicalSorter(folders).static_order()) == set(folders)


def test_the_core_imports_only_itself_and_what_every_system_has():
    allowed = {
        "__future__",
        "collections.abc",
        "collections",
        "dataclasses",
        "enum",
        "sys",
        "threading",
        "time",
        "typing",
    }
    nodes = [
        node for path in PACKAGE.glob("engine/core/*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level != 1:
            names.add("." * node.level + (node.module or ""))
    assert names and names <= allowed


def test_a_worker_imports_nothing_of_the_trainers():
    in_worker = [module for module in MODULES if re.match(r"steadyloader\.engine\.(worker|state)\.", module)]
    imported = set().union(*(GRAPH[module] for module in in_worker))
    folders = {engine_folder(module) for module in imported if layer(module) == "engine"}
    assert in_worker and not folders & {"backends", "faults", "iterators", "reporting", "resume", "watchers"}


def test_only_the_system_package_opens_proc_or_calls_c():
    others = [path for module, path in MODULES.items() if layer(module) != "system"]
    assert [path for path in others if re.search(r'"/(proc|sys)/|CDLL', path.read_text())] == []


def test_every_class_says_what_it_is():
    classes = [
        node for path in MODULES.values() for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    ]  # fmt: skip
    assert classes and [node.name for node in classes if not ast.get_docstring(node)] == []

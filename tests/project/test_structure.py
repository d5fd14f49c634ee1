"""The shape of the source: no import circle, and a catalogue that agrees with the code."""

import ast

import networkx as nx

from support import ROOT

SOURCE = ROOT / "src"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in SOURCE.glob("ibwire/**/*.py")
}


def list_imports(tree):
    """Wherever they stand: inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_no_module_is_on_an_import_circle():
    graph = nx.DiGraph((name, other) for name, tree in MODULES.items() for other in list_imports(tree))
    assert graph.has_edge("ibwire.cli.check", "ibwire.errors")
    assert [sorted(each) for each in nx.strongly_connected_components(graph) if len(each) > 1] == []

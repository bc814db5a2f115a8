import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import thunder_contracts

ROOT = Path(thunder_contracts.__file__).parent


def test_imports_between_the_packages_parts_point_one_way():
    parts, imports = {path.stem for path in ROOT.iterdir()}, defaultdict(set)
    for path in ROOT.rglob("*.py"):
        part = Path(path.relative_to(ROOT).parts[0]).stem
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("thunder_contracts"):
                names = {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
                imports[part] |= {name if name in parts else "__init__" for name in names} - {part}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("need") < order.index("plan") < order.index("fixups") < order.index("transform")

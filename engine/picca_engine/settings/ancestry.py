"""Which built-in method a custom one derives from.

The source is only read, as the defaults are needed before it may run, and where torch is never imported.
"""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from picca_engine.settings.methods import is_custom

PUBLIC_CLASSES = {"Picca": "picca", "PiccaPaper": "picca-paper"}


def defaults_from(method: object, folder: Path) -> object:
    """Returns the name of the built-in method that a custom one derives from, or else `method` itself."""
    if not (isinstance(method, str) and is_custom(method)):
        return method
    path, _, class_name = method.rpartition(":")
    file = folder / os.path.expanduser(path)  # noqa: PTH111 (never raises)
    waiting, visited = [(file, class_name)], set()
    while waiting:
        if (definition := waiting.pop()) in visited:
            continue
        visited.add(definition)
        for module, name in _origins(*definition, file.parent):
            if module.is_relative_to(file.parent / "picca_engine") and name in PUBLIC_CLASSES:
                return PUBLIC_CLASSES[name]
            waiting += [(source, name) for source in (Path(f"{module}.py"), module / "__init__.py")]
    return method


def _origins(file: Path, name: str, root: Path) -> Iterator[tuple[Path, str]]:
    """Yields (module's path, name) for the bases of a file's class, or for what its dotted name imports."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes() if file.is_file() else ""))
    except (OSError, SyntaxError, ValueError):
        return  # Importing it says what is wrong.
    first, *rest = name.split(".")
    for node in nodes:
        if isinstance(node, ast.ClassDef) and node.name == name:
            yield from ((file.with_suffix(""), ast.unparse(base)) for base in node.bases)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            start = file.parent if getattr(node, "level", 0) else root
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) in (first, "*"):
                    imported = (
                        f"{getattr(node, 'module', None) or ''}.{alias.name if alias.asname else first}"
                    )
                    *modules, last = *imported.split("."), *rest
                    yield start.joinpath(*modules), last

import ast
from pathlib import Path

import tissuevi


def test_no_package_imports_the_underscore_files_of_another():
    root = Path(tissuevi.__file__).parent
    assert [path.name for path in root.glob("*.py")] == ["__init__.py"]
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                parts = (node.module or "").split(".")
                outside = parts[1:] if node.level == 1 else parts
                assert not any(part.startswith("_") for part in outside), (path, node.module)

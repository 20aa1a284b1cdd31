import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "ucvme"
LAYERS = (
    "errors files parallel progress config losses metrics utils ridge models methods datasets "
    "training inference reporting defaults job fitting estimator demo cli __main__ __init__"
)


def test_imports_go_one_way():
    order = LAYERS.split()
    for path in PACKAGE.rglob("*.py"):
        own = order.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ucvme"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert max(map(order.index, used)) <= own, f"{path} imports {node.module}"

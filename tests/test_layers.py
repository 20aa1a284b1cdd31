import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "ucvme"
LAYERS = (
    "errors files parallel progress setting config devices weights losses metrics utils models "
    "datasets methods predictors inference training learners recipes reporting fitting comparing "
    "importing estimator demo cli __main__ __init__"
)


def test_imports_go_one_way():
    """So `datasets` never imports `methods`, nor `inference` `training`."""
    order = LAYERS.split()
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *parts in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                    assert package != "experiments", path
                    gathers_options = own == "config" and parts[1:2] == ["options"]
                    if package == "ucvme" and not gathers_options:
                        assert order.index(parts[0]) <= order.index(own), f"{path} imports {parts}"

"""What a Python file says, without its comments, docstrings and formatting."""

import ast


def essence(path: str, data: bytes) -> bytes:
    """Any other file is all meaning."""
    try:
        tree = ast.parse(data) if path.endswith(".py") else None
    except (SyntaxError, ValueError):
        tree = None
    if tree is None:
        return data
    # Code that reads docstrings may make prompts of them.
    names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            node.kind = None
        for field in () if names & {"__doc__", "getdoc"} else ("body", "orelse", "finalbody"):
            if isinstance(statements := getattr(node, field, None), list):
                statements[:] = [statement for statement in statements if not _does_nothing(statement)]
    return ast.unparse(tree).encode(errors="backslashreplace")


def _does_nothing(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)

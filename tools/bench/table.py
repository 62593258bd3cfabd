"""Sets rows of text in columns."""


def table(rows: list[dict[str, str]]) -> str:
    """Aligned text, without the columns that are empty throughout."""
    names = [name for name in {name: 0 for row in rows for name in row} if any(row.get(name) for row in rows)]
    lines = [names, *([row.get(name, "") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

"""Results as Markdown that also reads well in a terminal."""


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|")
    print(flush=True)


def figure(value: float) -> str:
    return f"{value:.{2 if value < 1 else 1 if value < 10 else 0}f}"

"""The errors that Outsize raises, and the sizes and tables that it prints."""

import html
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple


class OutsizeError(Exception):
    """The base of Outsize's errors. Each message names the cause and what to do.

    >>> import outsize as oz
    >>> try:
    ...     oz.open("missing.npy")
    ... except oz.OutsizeError as error:
    ...     print(type(error).__name__)
    StorageError
    """


class BudgetError(OutsizeError):
    """A budget is not a size, or the work does not fit in it."""


class StorageError(OutsizeError):
    """A file cannot be read or written, or is not what it claims to be."""


class UnsupportedError(OutsizeError):
    """An operation cannot be carried out as asked."""


class CostWarning(UserWarning):
    """A call is about to move far more bytes than its inputs and results hold, or to run millions of kernels.

    >>> import warnings, outsize as oz
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", oz.CostWarning)
    """


def format_bytes(count: float) -> str:
    """A size for people to read, such as ``1.5 MiB``."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.4g} {unit}" if count >= 999.5 else f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} PiB"


def format_table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Aligned columns, flush left unless their number is in ``right``."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    padded = (
        [cell.rjust(n) if i in right else cell.ljust(n) for i, (cell, n) in enumerate(zip(row, widths))]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


class Listing(NamedTuple):
    """A table with a header, between lines of text. Columns whose number is in ``right`` are flush right."""

    above: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Container[int]
    below: Sequence[str] = ()

    def as_text(self) -> str:
        return "\n".join([*self.above, format_table(self.rows, self.right), *self.below])

    def as_html(self) -> str:
        def cells(tag: str, row: Sequence[str]) -> Iterator[str]:
            for i, cell in enumerate(row):
                side = "right" if i in self.right else "left"
                yield f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'

        rows = "".join(
            f"<tr>{''.join(cells('td' if i else 'th', row))}</tr>" for i, row in enumerate(self.rows)
        )
        above, below = (
            "".join(f"<p>{html.escape(line)}</p>" for line in part) for part in (self.above, self.below)
        )
        return f"{above}<table>{rows}</table>{below}"

"""A page of facts, tables and notes, as text or as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from textwrap import fill

_WIDTH = 100


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # how many columns hold names and not numbers

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        sides = "<" * self.labels + ">" * len(widths)
        cells = (
            (f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=False)) for line in lines
        )
        return "\n".join([self.title, *(("  " + "  ".join(line)).rstrip() for line in cells)])

    def html(self) -> str:
        rows = "".join(_html_row(row, "td", self.labels) for row in self.rows)
        return (
            f'<table style="margin-left:0"><caption style="caption-side:top;text-align:left;font-weight:bold">'
            f"{escape(self.title)}</caption>"
            f"<thead>{_html_row(self.header, 'th', self.labels)}</thead><tbody>{rows}</tbody></table>"
        )


@dataclass(frozen=True, repr=False)
class Summary:
    """A fit at a glance. It prints as text, and shows as tables in a notebook."""

    title: str
    facts: Sequence[tuple[str, str]]
    sections: Sequence[Section]
    notes: Sequence[str]

    def __repr__(self) -> str:
        width = max(len(name) for name, _ in self.facts)
        head = [self.title, *(_wrapped(value, f"  {name:<{width}}  ") for name, value in self.facts)]
        notes = ["\n".join(["Notes", *(_wrapped(note, "  - ") for note in self.notes)])] if self.notes else []
        return "\n\n".join(["\n".join(head), *(section.text() for section in self.sections), *notes])

    def _repr_html_(self) -> str:
        facts = "".join(_html_row(fact, "td", 2) for fact in self.facts)
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.notes)
        # The classes keep a notebook from typesetting dollar signs in labels as mathematics.
        return (
            f'<div class="sparselmm tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p>'
            f'<table style="margin-left:0"><tbody>{facts}</tbody></table>'
            f"{''.join(section.html() for section in self.sections)}{f'<ul>{notes}</ul>' if notes else ''}</div>"
        )


def _wrapped(text: str, lead: str) -> str:
    return fill(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
        break_long_words=False,
    )


def _html_row(cells: Sequence[str], tag: str, labels: int) -> str:
    sides = ["left"] * labels + ["right"] * len(cells)
    tags = (
        f'<{tag} style="text-align:{side};padding:0.1em 0.6em">{escape(cell)}</{tag}>'
        for cell, side in zip(cells, sides, strict=False)
    )
    return f"<tr>{''.join(tags)}</tr>"

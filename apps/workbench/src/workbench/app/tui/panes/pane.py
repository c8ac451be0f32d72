"""What the three panes have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from textual.widget import Widget

from workbench.app.table import Column, Table, names
from workbench.app.tui.session import Session
from workbench.app.tui.widgets.frame import Frame
from workbench.app.tui.widgets.row_list import RowList, Sized

LIT = "◆"


class Pane(Frame):
    """`load` answers a change of what there is to show, and `follow` one of what is lit."""

    TAB: ClassVar[str]
    HELP_TEXT: ClassVar[str]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    @property
    def table(self) -> RowList:
        """The table that takes the keys now."""
        raise NotImplementedError

    def load(self) -> None:
        raise NotImplementedError

    def follow(self) -> None:
        raise NotImplementedError

    def as_table(self) -> Table:
        """What it lists now, unfolded, for export."""
        raise NotImplementedError

    def can_go_back(self) -> bool:
        return False

    def go_back(self) -> None:
        """Leave one level of whatever was entered."""

    def show_only(self, shown: Sequence[Widget], among: Sequence[Widget]) -> None:
        """Swap views, and keep the keys on this pane's table if it had them."""
        had_focus = self.screen.focused in among
        for widget in among:
            widget.display = widget in shown
        if had_focus:
            self.screen.set_focus(self.table, scroll_visible=False)


def sized(columns: Sequence[Column], widths: Mapping[str, int]) -> list[Sized]:
    """Those of the columns that `widths` names, in its order."""
    by_key = {column.key: column for column in columns}
    return [(by_key[key], width) for key, width in widths.items() if key in by_key]


def marker(lit: frozenset[str], written: frozenset[str] = frozenset()) -> Callable[[Any], str]:
    """Gives the sign of a row of a folded table."""

    def mark(row: Any) -> str:
        held = names(row)
        if held is not lit and lit.isdisjoint(held):
            return ""
        return LIT if written.isdisjoint(held) else "w"

    return mark

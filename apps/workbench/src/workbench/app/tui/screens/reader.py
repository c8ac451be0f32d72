"""A page of text that scrolls."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.visual import VisualType
from textual.widgets import Static

from workbench.app.tui.screens.dialog import Dialog


class Reader(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,question_mark,i", "close"),
        Binding("j", "scroll_by(1)"),
        Binding("k", "scroll_by(-1)"),
    ]

    def __init__(self, title: str, page: VisualType) -> None:
        super().__init__()
        self._box = VerticalScroll(Static(page, markup=False), classes="box")
        self._box.border_title, self._box.border_subtitle = title, "↑↓ scroll · esc close"

    def compose(self) -> ComposeResult:
        yield self._box

    def action_scroll_by(self, lines: int) -> None:
        self._box.scroll_relative(y=lines, animate=False)

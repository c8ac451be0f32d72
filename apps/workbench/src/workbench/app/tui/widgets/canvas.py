"""The base of every widget that is a picture."""

from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest

from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from workbench.app.tui.palette import Palette, palette
from workbench.app.tui.session import Session
from workbench.app.tui.widgets.grid import Grid


def refresh_changed(widget: Widget, old: Sequence[object], new: Sequence[object]) -> None:
    """Sending a line to the terminal costs more than drawing it, so send only those that differ."""
    width = widget.size.width
    changed = (y for y, (before, after) in enumerate(zip_longest(old, new)) if before != after)
    if lines := [Region(0, y, width, 1) for y in changed]:
        widget.refresh(*lines)


class Canvas(Widget):
    """Draws itself after a `redraw` or a resize, and only while it is showing."""

    ALLOW_SELECT = False
    needs_build = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._grid: Grid | None = None
        self._strips: dict[int, Strip] = {}
        self._is_stale = False

    @cached_property
    def palette(self) -> Palette:
        return palette(self.app.current_theme.dark)

    def draw(self, grid: Grid) -> None:
        raise NotImplementedError

    def redraw(self) -> None:
        """Any number of calls in one turn draw once."""
        if not self._is_stale:
            self._is_stale = True
            self.app.call_next(self._repaint)

    def _repaint(self) -> None:
        old, self._grid, self._is_stale = self._grid, None, False
        if old and self.is_attached and self.size.area:
            refresh_changed(self, old.rows, self._drawn().rows)
        else:
            self.refresh()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        if self.is_attached and self.palette is not palette(self.app.current_theme.dark):
            del self.palette
            self._grid = None
        self._strips = {}

    def _drawn(self) -> Grid:
        size = self.size
        if self._grid is None or (self._grid.width, self._grid.height) != size:
            self._grid, self._strips = Grid(*size), {}
            if size.area and (self.session.builds or not self.needs_build):
                self.draw(self._grid)
        return self._grid

    def render_lines(self, crop: Region) -> list[Strip]:
        self._drawn()
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        if y not in self._strips:
            base = Style(bgcolor=self.visual_style.rich_style.bgcolor)
            self._strips[y] = (self._grid or self._drawn()).strip(y, base)
        return self._strips[y]

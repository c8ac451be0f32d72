"""The base of every widget that is a picture."""

from textual.geometry import Size
from textual.strip import Strip
from textual.widget import Widget

from workbench.app.tui.palette import Palette, palette
from workbench.app.tui.session import Session
from workbench.app.tui.widgets.grid import Grid


class Canvas(Widget):
    """Draws itself when it is next shown after a `redraw` or a resize, and not otherwise."""

    ALLOW_SELECT = False
    needs_build = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._strips: list[Strip] = []
        self._drawn_at: Size | None = None

    @property
    def palette(self) -> Palette:
        return palette(self.app.current_theme.dark)

    def draw(self, grid: Grid) -> None:
        raise NotImplementedError

    def redraw(self) -> None:
        self._drawn_at = None
        self.refresh()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._drawn_at = None

    def render_line(self, y: int) -> Strip:
        if self._drawn_at != (size := self.size):
            grid = Grid(*size)
            if size.area and (self.session.builds or not self.needs_build):
                self.draw(grid)
            self._strips, self._drawn_at = grid.strips(self.rich_style), size
        return self._strips[y] if y < len(self._strips) else Strip.blank(size.width)

"""The base of every widget that is a picture."""

from textual.geometry import Size
from textual.strip import Strip

from workbench.app.tui.session import Session
from workbench.app.tui.widgets.grid import Grid
from workbench.app.tui.widgets.painted import Painted


class Canvas(Painted):
    """Draws itself on a grid after a `redraw` or a resize."""

    needs_build = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._grid: Grid | None = None

    def draw(self, grid: Grid) -> None:
        raise NotImplementedError

    def forget(self) -> None:
        self._grid = None

    def paint(self, size: Size) -> list[Strip]:
        old, grid = self._grid, Grid(*size)
        if size.area and (self.session.builds or not self.needs_build):
            self.draw(grid)
        self._grid = grid
        return [
            self._strips[y] if old and old.rows[y] == row else self.strip(grid.spans(y), size.width)
            for y, row in enumerate(grid.rows)
        ]

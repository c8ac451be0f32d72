"""The base of every widget in the panes: it makes its own lines, and keeps them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import zip_longest

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from workbench.app.tui.palette import Palette, palette
from workbench.app.tui.widgets.grid import Span


class Painted(Widget):
    """Textual asks every widget for all its lines in every frame, and styles each line anew.

    These widgets answer from what they kept, so of CSS only size, place and background apply. A
    strip that is used again also keeps its escape codes.
    """

    ALLOW_SELECT = False
    _strips: Sequence[Strip] = ()
    _painted_size: Size | None = None
    _is_stale = False

    @cached_property
    def palette(self) -> Palette:
        return palette(self.app.current_theme.dark)

    def paint(self, size: Size) -> Sequence[Strip]:
        """A strip for each line of the outer size. A line that is the same object is not sent."""
        raise NotImplementedError

    def forget(self) -> None:
        """Drop whatever `paint` kept, because the size or the colours changed."""

    def strip(self, spans: Iterable[Span], width: int) -> Strip:
        """The spans, which must fill the width, on the background and under NO_COLOR's filter."""
        shown = self._shown_style
        return Strip([Segment(text, shown(style)) for text, style in spans], width)

    @cached_property
    def _shown_style(self) -> Callable[[Style], Style | None]:
        background, filters = self.background_colors[1], self.get_line_filters()

        @cache
        def shown(style: Style) -> Style | None:
            segments = [Segment(" ", Style(bgcolor=background.rich_color) + style)]
            for line_filter in filters:
                segments = line_filter.apply(segments, background)
            return segments[0].style

        return shown

    def redraw(self) -> None:
        """Any number of calls in one turn paint once, and none does while it is hidden."""
        if not self._is_stale:
            self._is_stale = True
            self.app.call_next(self._send_changes)

    def changed_regions(self, old: Sequence[Strip], new: Sequence[Strip]) -> list[Region]:
        pairs = enumerate(zip_longest(old, new))
        return [Region(0, y, self.outer_size.width, 1) for y, (a, b) in pairs if a is not b]

    def _send_changes(self) -> None:
        self._is_stale = False
        if self._painted_size == self.outer_size and self.is_attached and self.region.area:
            old, self._strips = self._strips, self.paint(self.outer_size)
            if changes := self.changed_regions(old, self._strips):
                self.refresh(*changes)
        else:
            self._painted_size = None
            self.refresh()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        for kept in ("palette", "_shown_style"):
            vars(self).pop(kept, None)
        self._painted_size = None

    def render_lines(self, crop: Region) -> list[Strip]:
        if self._painted_size != (size := self.outer_size):
            self.forget()
            self._painted_size, self._strips = size, self.paint(size)
        strips = list(self._strips[crop.y : crop.bottom])
        if crop.width == size.width:
            return strips
        return [strip.crop(crop.x, crop.right) for strip in strips]

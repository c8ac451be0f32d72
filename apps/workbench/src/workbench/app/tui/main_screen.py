"""The screen: three panes side by side where there is room, and one at a time where not."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.events import DescendantFocus, MouseDown
from textual.reactive import Reactive
from textual.screen import Screen
from textual.widget import Widget

from workbench.app.tui.panes.builds import BuildsPane
from workbench.app.tui.panes.memory import MemoryPane
from workbench.app.tui.panes.pane import Pane
from workbench.app.tui.panes.roofline import RooflinePane
from workbench.app.tui.session import Session
from workbench.app.tui.widgets.bars import KeyBar, StatusLine, TitleBar

_SIDE_BY_SIDE_FROM = 140
_SHORT_BELOW = 34


class MainScreen(Screen[None], inherit_bindings=False):
    BLANK = True
    """Its widgets cover it, so it has nothing of its own to render."""
    AUTO_FOCUS = ""
    focused: Reactive[Widget | None] = Reactive(None, repaint=False)
    """As inherited, each change of focus would repaint the whole screen."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.builds = BuildsPane(session)
        self.memory, self.roofline = MemoryPane(session), RooflinePane(session)
        self.panes: tuple[Pane, ...] = (self.builds, self.memory, self.roofline)
        self.pane: Pane = self.builds
        self.is_maximised = self._offers_back = False
        self._title_bar, self._status = TitleBar(session), StatusLine(session)
        self._title_bar.tabs = tuple(pane.TAB for pane in self.panes)

    def compose(self) -> ComposeResult:
        yield self._title_bar
        yield Horizontal(*self.panes, id="panes")
        yield from (self._status, KeyBar(self.session))

    def on_mount(self) -> None:
        self.session.on_view += [*(pane.load for pane in self.panes), self._arrange]
        self.session.on_selection += [*(pane.follow for pane in self.panes), self._offer_back]
        self.session.changed()

    @property
    def is_wide(self) -> bool:
        return self.app.size.width >= _SIDE_BY_SIDE_FROM

    def report(self, task_name: str, step: str, share: float | None) -> None:
        self._status.report(task_name, step, share)
        self._status.display = bool(task_name)
        self.refresh_bindings()

    def _offer_back(self) -> None:
        """Of all the keys, only Esc depends on the selection."""
        if self._offers_back != (offers := bool(self.session.selection.owner)):
            self._offers_back = offers
            self.refresh_bindings()

    def show_pane(self, pane: Pane) -> None:
        self.pane = pane
        self._arrange()

    def toggle_maximised(self) -> None:
        self.is_maximised = not self.is_maximised
        self._arrange()

    def on_resize(self) -> None:
        self._arrange()

    def on_mouse_down(self, event: MouseDown) -> None:
        self._activate_around(event)

    def on_descendant_focus(self, event: DescendantFocus) -> None:
        if event.widget is self.focused:
            self._activate_around(event)

    def _activate_around(self, event: MouseDown | DescendantFocus) -> None:
        for pane in self.panes:
            if pane is not self.pane and event.widget and pane in event.widget.ancestors_with_self:
                self.show_pane(pane)

    def _arrange(self) -> None:
        self.set_class(self.app.size.height < _SHORT_BELOW, "short")
        for pane in self.panes:
            pane.display = pane is self.pane or (self.is_wide and not self.is_maximised)
            pane.set_active(pane is self.pane)
        self.set_focus(self.pane.table, scroll_visible=False)
        self._title_bar.active = self.panes.index(self.pane)
        self._title_bar.redraw()
        self.refresh_bindings()

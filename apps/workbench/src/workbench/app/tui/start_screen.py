"""What shows until the first build is open."""

from textual.app import ComposeResult
from textual.screen import Screen

from workbench.app.tui.session import Session
from workbench.app.tui.widgets.bars import KeyBar, Splash, TitleBar


class StartScreen(Screen[None], inherit_bindings=False):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.splash = session, Splash(session)

    def compose(self) -> ComposeResult:
        yield from (TitleBar(self.session), self.splash, KeyBar(self.session))

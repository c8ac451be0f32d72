"""What every dialog has in common."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.events import Click
from textual.screen import ModalScreen


class Dialog(ModalScreen[None]):
    """Esc, or a click beside it, closes it."""

    AUTO_FOCUS = "*"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "close", "close")]

    def action_close(self) -> None:
        if self.is_active:
            self.dismiss()

    def on_click(self, event: Click) -> None:
        if event.widget is self:
            self.action_close()

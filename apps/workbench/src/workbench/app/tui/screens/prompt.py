"""One line of input, in the place of the key bar."""

from collections.abc import Callable

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Input, Label

from workbench.app.tui.screens.dialog import Dialog
from workbench.core.errors import WorkbenchError


class Prompt(Dialog):
    """`then` gets the text on Enter, and may return words to show. `live` gets each change."""

    def __init__(
        self,
        label: str,
        value: str = "",
        hint: str = "",
        then: Callable[[str], str | None] | None = None,
        live: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__()
        self._label, self._then, self._live = label, then, live
        self._input = Input(value, placeholder=hint, compact=True)

    def compose(self) -> ComposeResult:
        yield Horizontal(Label(self._label), self._input, classes="field")

    def on_input_changed(self, changed: Input.Changed) -> None:
        if self._live:
            self._live(changed.value)

    def on_input_submitted(self, submitted: Input.Submitted) -> None:
        """After an error it stays open, for the text to be corrected."""
        try:
            if self._then and submitted.value.strip() and (words := self._then(submitted.value)):
                self.app.notify(words)
        except WorkbenchError as error:
            self.app.notify(str(error), severity="error")
        else:
            super().action_close()

    def action_close(self) -> None:
        if self._live:
            self._live("")
        super().action_close()

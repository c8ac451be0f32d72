"""Writes docs/screenshot.svg: the real TUI, on a model that it compiles."""

import asyncio
import re
from pathlib import Path

from workbench.app.tui.app import WorkbenchApp

PICTURE = Path(__file__).parent.parent / "docs" / "screenshot.svg"
KEYS = ("p", "3", *"j" * 11)


async def main() -> None:
    app = WorkbenchApp(["smollm2-135m"])
    async with app.run_test(size=(160, 48)) as pilot:
        while not (app.session.builds and app.session.build.metrics):
            if app.return_code is not None:
                raise SystemExit(f"error: {app.return_value}")
            await asyncio.sleep(0.1)
        await pilot.press(*KEYS)
        await pilot.pause()
        # Without its web fonts the picture loads nothing, and takes the reader's monospace font.
        picture = re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(), flags=re.DOTALL)
    PICTURE.write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main())

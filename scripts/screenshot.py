"""Draws a run's overview as SVG, as it stood shortly before its end.

TERM=xterm-256color python scripts/screenshot.py RUN docs/images/dashboard.svg
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from picca_engine.contract.run_folder import RunFolder
from picca_tui.dashboard.app import PiccaApp
from picca_tui.view_options import ViewOptions

SIZE, SHARE_SHOWN = (132, 42), 0.92


async def screenshot(source: Path, scratch: Path) -> str:
    unwanted = shutil.ignore_patterns("checkpoints", "snapshot.json", "summary.json")
    run = RunFolder(
        shutil.copytree(source, scratch / Path(RunFolder(source).record()["source"]).stem, ignore=unwanted)
    )
    lines = run.events_file.read_bytes().splitlines(keepends=True)
    steps = [number for number, line in enumerate(lines) if b'"type":"step"' in line]
    run.events_file.write_bytes(b"".join(lines[: steps[int(SHARE_SHOWN * len(steps))]]))
    app = PiccaApp(run, logs=scratch, view=ViewOptions(), readonly=False)
    with run.liveness.held():
        async with app.run_test(size=SIZE) as pilot:
            await pilot.pause(2)
            # A subset raises an alert, as its zero-shot scores are not the published ones.
            await pilot.press("x")
            await pilot.pause(2)
            return app.export_screenshot(title=f"picca-tui run {run.record()['source']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(sys.argv[2]).write_text(
            asyncio.run(screenshot(Path(sys.argv[1]), Path(folder))), encoding="utf-8"
        )

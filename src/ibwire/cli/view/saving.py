"""Saving the packets that are shown."""

import os

from ibwire.cli.view.background import SAVING, Background
from ibwire.cli.view.layout import Layout
from ibwire.cli.view.prompt import remove_quotes
from ibwire.cli.view.session import Session
from ibwire.errors import CaptureError
from ibwire.units import counted


class Saver:
    def __init__(self, session: Session, panes: Layout, background: Background) -> None:
        self._session, self._panes, self._background = session, panes, background

    def ask(self) -> None:
        if SAVING in self._panes.activities:
            self._background.say("The last save has not finished. Esc stops it")
        else:
            question = f"Save {'the packets shown' if self._panes.filter else 'all packets'} as:"
            self._panes.prompt.ask(question, "such as part.pcap or part.pcapng.gz", self._check_and_save)

    def _check_and_save(self, name: str) -> None:
        if not (name := remove_quotes(name)):
            return
        if not os.path.lexists(path := os.path.expanduser(name)):  # noqa: PTH111  # pathlib may raise
            self._save(path, overwrites=False)
        elif not os.path.isfile(path):  # noqa: PTH113
            raise CaptureError(f"{name}: cannot write: it is not a regular file")
        elif os.path.samestat(os.stat(path), os.fstat(self._session.index.capture_descriptor)):  # noqa: PTH116
            raise CaptureError(f"{name}: cannot write: it is the capture that is being viewed")
        else:

            def confirm(answer: str) -> None:
                if answer.lower() in ("y", "yes"):
                    self._save(path, overwrites=True)
                else:
                    self._background.say("Nothing was saved")

            self._panes.prompt.ask("That file exists. Replace it?", "y or n", confirm)

    def _save(self, path: str, *, overwrites: bool) -> None:
        def finish(result: tuple[int, list[str]]) -> None:
            frames, omitted = result
            self._background.say("; ".join([f"Saved {counted(frames, 'frame')} as {path}", *omitted]), "good")

        self._background.start(SAVING, "save", path, self._panes.filter, overwrites, then=finish)

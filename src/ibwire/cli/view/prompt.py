"""The line that shows the filter, and in which filters, searches, frame numbers and file names are typed."""

import os
import re
from collections import defaultdict
from collections.abc import Callable

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import Input, Static

from ibwire.cli.view.completion import complete_filter
from ibwire.cli.view.text import highlight, to_text
from ibwire.errors import Error
from ibwire.style import Style, escape_unprintable

_MAX_HINTS = 6
_PAINT = Style(color=True).paint
_EDITING = {key: each.action for each in Binding.make_bindings(Input.BINDINGS) for key in each.key.split(",")}


def remove_quotes(text: str) -> str:
    """Strip the quotes, and any -Y before them, from a file name or a filter pasted from a command line."""
    quoted = re.fullmatch(r"""(?:-Y\s*)?(?:'([^']*)'|"([^"]*)")""", text)
    return quoted[1] or quoted[2] or "" if quoted else text


class Prompt(Horizontal):
    """It is given its keys by `type`, so that each takes effect before the next is read, however fast they come."""

    def __init__(self, hints: Static) -> None:
        super().__init__()
        self._hints, self._label = hints, Static()
        self.input = Input(compact=True, select_on_focus=False)
        self.input.cursor_blink = False
        self._filter = self._question = ""
        self._submit: Callable[[str], object] | None = None
        self._completes = False
        # By question: the earlier answers, the latest last. And how many steps Up has gone back in them.
        self._answers, self._back = defaultdict[str, list[str]](list), 0
        # Where the word starts, what may replace it, and which of those Tab has put there.
        self._start, self._words, self._picked = 0, dict[str, str](), -1

    def compose(self) -> ComposeResult:
        yield from (self._label, self.input)

    @property
    def is_open(self) -> bool:
        return self._submit is not None

    def show_filter(self, text: str) -> None:
        self._filter = text
        if not self.is_open:
            self._set("Filter:", text, "f sets one, such as bth.psn == 7 or rdma.retransmission")

    def ask(
        self, question: str, hint: str, submit: Callable[[str], object], text: str = "", *, completes: bool = False
    ) -> None:
        """Read a line. If `submit` raises an `Error`, it is shown and the line can be mended."""
        self._question, self._submit, self._completes, self._back = question, submit, completes, 0
        self._set(_PAINT("title", question), text, hint)
        self.screen.set_focus(self.input)

    def _set(self, label: str, text: str, hint: str) -> None:
        self._label.update(to_text(label))
        self.input.value, self.input.placeholder = escape_unprintable(text), hint
        self.input.cursor_position = len(self.input.value) if self.is_open else 0
        self._words = {}
        self._show_hints("")

    def close(self) -> None:
        self._submit = None
        self.screen.set_focus(None)
        self.show_filter(self._filter)

    async def type(self, event: events.Key | events.Paste) -> None:
        if isinstance(event, events.Paste):
            self._insert(re.sub(r"\s", " ", event.text))
        elif event.is_printable:
            self._insert(event.character or "")
        elif event.key in ("escape", "ctrl+c"):
            self.close()
        elif event.key == "enter":
            self._enter()
        elif event.key in ("tab", "shift+tab"):
            self._complete(1 if event.key == "tab" else -1)
        elif event.key in ("up", "down"):
            self._recall(1 if event.key == "up" else -1)
        elif event.key in _EDITING:
            await self.input.run_action(_EDITING[event.key])
            self._suggest()

    def _insert(self, text: str) -> None:
        self.input.replace(escape_unprintable(text), *self.input.selection)
        self._suggest()

    def _enter(self) -> None:
        submit, text, answers = self._submit, self.input.value.strip(), self._answers[self._question]
        assert submit
        try:
            submit(text)
        except Error as error:
            self._words = {}
            self._show_hints("\n".join(_PAINT("error", escape_unprintable(each)) for each in str(error).split("\n")))
            return
        answers[:] = [*(each for each in answers if each != text), text] if text else answers
        # It may have asked another question.
        if self._submit is submit:
            self.close()

    def _recall(self, steps: int) -> None:
        answers = ["", *reversed(self._answers[self._question])]
        self._back = max(min(self._back + steps, len(answers) - 1), 0)
        self._set(_PAINT("title", self._question), answers[self._back], self.input.placeholder)

    def _suggest(self) -> None:
        typed = self.input.value[: self.input.cursor_position]
        (self._start, self._words), self._picked = complete_filter(typed) if self._completes else (0, {}), -1
        self._list_words()

    def _complete(self, step: int) -> None:
        """Type what all the words start with or, if that adds nothing, the next of them."""
        if not (words := list(self._words)):
            return
        shared, end = os.path.commonprefix(words), self.input.cursor_position  # noqa: RUF071
        if self._picked < 0 and len(shared) > end - self._start:
            self.input.replace(shared, self._start, end)
            self._suggest()
        else:
            self._picked = (self._picked + step) % len(words) if self._picked >= 0 else min(step, 0) % len(words)
            self.input.replace(words[self._picked], self._start, end)
            self._list_words()

    def _list_words(self) -> None:
        first = max(self._picked, 0) // _MAX_HINTS * _MAX_HINTS
        shown = list(self._words.items())[first : first + _MAX_HINTS]
        width, lines = max((len(word) for word, _ in shown), default=0), []
        for at, (word, doc) in enumerate(shown, first):
            line = f"{word:<{width}}  {doc}"[: self.size.width - 1]
            lines.append((highlight(word) if at == self._picked else word) + _PAINT("dim", line[len(word) :]))
        if more := len(self._words) - first - len(shown):
            lines.append(_PAINT("dim", f"and {more} more: Tab goes through them"))
        self._show_hints("\n".join(lines))

    def _show_hints(self, text: str) -> None:
        if text or self._hints.display:
            self._hints.display = bool(text)
            self._hints.update(to_text(text))

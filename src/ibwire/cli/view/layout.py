"""Where the panes and the lines around them are, and which are shown."""

from collections.abc import Iterator

from textual import events
from textual.app import ComposeResult
from textual.containers import Container
from textual.screen import Screen
from textual.widgets import Static

from ibwire.capture.frames import Frame
from ibwire.cli.view import keys
from ibwire.cli.view.field_tree import ByteDump, FieldTree
from ibwire.cli.view.packet_list import PacketList
from ibwire.cli.view.panes import Pane
from ibwire.cli.view.prompt import Prompt
from ibwire.cli.view.replies import TABLE_TITLES
from ibwire.cli.view.session import Session
from ibwire.cli.view.side_view import Details, SideView
from ibwire.cli.view.text import highlight, measure, to_text
from ibwire.style import escape_unprintable
from ibwire.units import counted

PACKETS, HELP = 0, len(TABLE_TITLES) + 1
_TABS = [f" {number} {title} " for number, title in enumerate(("Packets", *TABLE_TITLES), 1)]
# From this width, the fields and the bytes are side by side.
_WIDE = 150


class Line(Static):
    """Some text, which is drawn again only if it changes."""

    shown = ""

    def show(self, text: str) -> None:
        if text != self.shown:
            is_one_line = 0 < measure(text) <= self.size.width and self.size.height == 1
            self.shown, self.display = text, bool(text)
            self.update(to_text(text), layout=not is_one_line)


class Layout(Screen[None]):
    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    Layout { layers: base hints; overflow: hidden; }
    Layout Pane { height: 2fr; }
    Layout #lower { height: 3fr; }
    Layout #fields, Layout #bytes, Layout #details, Layout #help {
        border-top: solid ansi_bright_black; border-title-color: ansi_default;
    }
    Layout #fields.active, Layout #bytes.active, Layout #details.active {
        border-top: heavy ansi_cyan; border-title-style: bold;
    }
    Layout #bytes { height: 1fr; }
    Layout #details { max-height: 15; }
    Layout.wide #lower { layout: horizontal; height: 2fr; }
    Layout.wide #fields { width: 1fr; height: 100%; }
    Layout.wide #bytes { width: 1fr; max-width: 74; height: 100%; margin-left: 1; }
    Layout Prompt { height: 1; }
    Layout Prompt Static { width: auto; margin-right: 1; }
    Layout Prompt Input { width: 1fr; }
    Layout Prompt Input > .input--cursor { text-style: reverse; color: ansi_default; background: ansi_default; }
    Layout #hints { layer: hints; offset-y: 2; max-height: 70%; border-bottom: solid ansi_cyan; display: none; }
    Layout #tabs, Layout #status, Layout #keys { height: 1; text-wrap: nowrap; text-overflow: ellipsis; }
    Layout #damage, Layout #message { max-height: 4; display: none; }
    """

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._hints = session, Static(id="hints")
        self.prompt, self.dump, self.details, self._help = Prompt(self._hints), ByteDump(), Details(), Pane("help")
        self.fields, self.packets = FieldTree(session.style, self.dump.choose), PacketList(session, self._show_frame)
        self.sides = [SideView(title, session, self._show_row) for title in TABLE_TITLES]
        self._help.border_title = "Keys"
        self._help.lines = list(keys.format_help(session.style))
        self._lower = Container(self.fields, self.dump, id="lower")
        self._lines = {name: Line(id=name) for name in ("tabs", "damage", "message", "status", "keys")}
        self._views: list[list[Pane]] = [
            [self.packets, self.fields, self.dump],
            *([each, self.details] for each in self.sides),
            [self._help],
        ]
        self.frame: Frame | None = None
        self.filter = ""
        # The answer to the last key, and what is being done: by the kind of task, how far it has come.
        self.message, self.activities = "", dict[str, str]()
        self.is_zoomed = False
        self.view, self.pane = PACKETS, self._views[PACKETS][0]
        self._show_panes()

    def compose(self) -> ComposeResult:
        tabs, *rest = self._lines.values()
        yield from (tabs, self.prompt, self.packets, self._lower, *self.sides, self.details, self._help, *rest)
        yield self._hints

    @property
    def side(self) -> SideView | None:
        first = self._views[self.view][0]
        return first if isinstance(first, SideView) else None

    def show_view(self, view: int) -> None:
        if view != self.view:
            self.view, self.is_zoomed = view, False
        self.activate(self._views[view][0])
        self.pane.cursor_moved()

    def activate_next(self, step: int) -> None:
        panes = self._views[self.view]
        self.activate(panes[(panes.index(self.pane) + step) % len(panes)])

    def activate(self, pane: Pane) -> None:
        self.pane = pane
        self._show_panes()

    def _show_panes(self) -> None:
        shown = [self.pane] if self.is_zoomed else self._views[self.view]
        for each in {each for view in self._views for each in view}:
            each.display = each in shown
            if each.is_active != (each is self.pane):
                each.is_active = each is self.pane
                each.set_class(each.is_active, "active").refresh()
        self._lower.display = self.fields in shown or self.dump in shown

    def _show_frame(self, frame: Frame | None) -> None:
        self.frame = frame
        self.dump.show(frame)
        self.fields.show(frame)

    def _show_row(self, side: SideView) -> None:
        if side is self.side:
            self.details.lines = side.row.details if side.row else ()
            self.details.move_to(0)
            self.update_lines()

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width >= _WIDE, "wide")
        self.update_lines()

    def on_click(self, event: events.Click) -> None:
        if event.widget is self._lines["tabs"]:
            ends = (len("".join(_TABS[: at + 1])) for at in range(len(_TABS)))
            self.show_view(next((at for at, end in enumerate(ends) if event.x < end), self.view))
            self.update_lines()

    def update_lines(self) -> None:
        session, paint = self._session, self._session.style.paint
        if not self.is_mounted:
            return
        hints = keys.HELP_HINTS if self.view == HELP else keys.SIDE_HINTS if self.side else keys.PACKET_HINTS
        extent = "only the frames before that are shown and analysed" * session.is_damaged
        problems = escape_unprintable("; ".join(filter(None, (session.damage, extent, session.problem))))
        texts = {
            "tabs": "".join(highlight(each) if at == self.view else each for at, each in enumerate(_TABS)),
            "damage": paint("error" if session.is_damaged or session.problem else "warning", problems),
            "message": self.message,
            "status": " · ".join(self._list_facts()),
            "keys": keys.format_hints(
                keys.PROMPT_HINTS if self.prompt.is_open else hints, self.app.size.width, session.style
            ),
        }
        for name, text in texts.items():
            self._lines[name].show(text)

    def _list_facts(self) -> Iterator[str]:
        """Yield the parts of the status line. The file's name is last, since it may not fit."""
        session, side, paint = self._session, self.side, self._session.style.paint
        frames = counted(len(session.index), "frame")
        if side and side.page and side.page.total:
            yield f"Row {side.cursor + 1:,} of {side.count():,}, {side.page.note}" + ", not filtered" * bool(
                self.filter
            )
        else:
            yield frames if self.packets.matches is None else f"{self.packets.count():,} of {frames} shown"
        yield from (paint("info", each) for each in self.activities.values())
        if session.findings is not None:
            counts = ((each, session.findings.get(each, 0)) for each in ("error", "warning"))
            yield from (paint(severity, counted(count, severity)) for severity, count in counts if count)
        elif not session.problem:
            yield paint("info", "analysing" if session.is_read else f"reading {min(session.share_read, 1):.0%}")
        yield paint("dim", escape_unprintable(session.index.name))

"""The keys, from which the help is made."""

from collections.abc import Iterator
from typing import NamedTuple

from ibwire.style import Style


class Keys(NamedTuple):
    """A line of the help."""

    label: str
    doc: str
    # By the viewer's action, Textual's names of the keys.
    actions: dict[str, str]


KEYS = (
    Keys(
        "1 to 6", "Packets, findings, connections, messages, I/Os, jobs", {f"view({n})": str(n + 1) for n in range(6)}
    ),
    Keys("Enter", "Show a row's packets; open a header; follow a field to its frame", {"enter": "enter"}),
    Keys("Backspace", "Go back", {"go_back": "backspace alt+left"}),
    Keys("f &", "Filter; an empty one shows all packets", {"filter": "f ampersand ctrl+underscore ctrl+slash"}),
    Keys("=", "Filter by the field under the cursor", {"filter_by_field": "equals_sign"}),
    Keys("c", "Show the packet's connection", {"filter_by('rdma.connection')": "c"}),
    Keys("m", "Show the packet's message", {"filter_by('rdma.message')": "m"}),
    Keys("/ Ctrl-F", "Search for a filter's next match, or for text in the list", {"search": "slash ctrl+f"}),
    Keys("n N", "Search on, or backwards", {"search_on(False)": "n ctrl+n", "search_on(True)": "N ctrl+b"}),
    Keys(": Ctrl-G", "Go to a frame by its number", {"go_to": "colon ctrl+g"}),
    Keys("a", "Go from a request to its ACK, or from a response to its request", {"answer": "a"}),
    Keys("r", "Go to the packet's next resend, or back to its first sending", {"repeat": "r"}),
    Keys("s Ctrl-S", "Save the packets that are shown", {"save": "s ctrl+s"}),
    Keys("Esc", "Stop a search or a save; else clear the filter", {"escape": "escape"}),
    Keys("Tab", "Go to the next pane", {"next_pane(1)": "tab", "next_pane(-1)": "shift+tab"}),
    Keys("z \\", "Give the pane the whole screen, or undo that", {"zoom": "z backslash"}),
    Keys("↓ ↑ j k", "Move by a line", {"move(1)": "down j", "move(-1)": "up k"}),
    Keys("Space b", "Move by a page, as do PgDn and PgUp", {"page(1)": "pagedown space", "page(-1)": "pageup b"}),
    Keys("d u", "Move by half a page", {"page(0.5)": "d ctrl+d", "page(-0.5)": "u ctrl+u"}),
    Keys("g G", "Go to the first line or the last, as do Home and End", {"end(-1)": "home g", "end(1)": "end G"}),
    Keys("← → h l", "Scroll sideways", {"sideways(-1)": "left h", "sideways(1)": "right l"}),
    Keys(
        "] [",
        "Next or previous packet, from any pane",
        {"packet(1)": "right_square_bracket ctrl+down", "packet(-1)": "left_square_bracket ctrl+up"},
    ),
    Keys("e", "Open all headers, or close them", {"expand": "e"}),
    Keys("t", "Times since the first frame or the one before, local or UTC", {"times": "t"}),
    Keys("o", "Sort a side view by time, by latency or by size", {"order": "o"}),
    Keys("? F1", "Show these keys", {"help": "question_mark f1"}),
    Keys("q Ctrl-C", "Quit", {"leave": "q", "quit": "Q ctrl+c ctrl+q"}),
)
ACTIONS = {key: action for each in KEYS for action, keys in each.actions.items() for key in keys.split()} | {
    "ctrl+z": "suspend_process"
}
PACKET_HINTS = "? keys|q quit|f filter|/ search|: go to|a ACK|r resend|Tab pane|s save|c connection|z zoom|Bksp back"
SIDE_HINTS = "? keys|q quit|Enter packets|/ search|o order|Tab pane|z zoom|Bksp back"
HELP_HINTS = "? close|j down|k up"
PROMPT_HINTS = "Enter accept|Esc cancel|Tab complete|↑ earlier|Ctrl-U clear"


def format_help(style: Style) -> Iterator[str]:
    width = max(len(each.label) for each in KEYS)
    return (f"{style.paint('title', each.label.ljust(width))}  {each.doc}" for each in KEYS)


def format_hints(hints: str, width: int, style: Style) -> str:
    """Return as many key hints, such as "q quit", as fit in a line."""
    words = []
    for hint in hints.split("|"):
        if (width := width - len(hint) - 2) >= -2:
            key, _, word = hint.partition(" ")
            words.append(f"{style.paint('info', key)} {word}")
    return "  ".join(words)

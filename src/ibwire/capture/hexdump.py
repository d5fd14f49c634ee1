"""Parsing pasted hex, and formatting hex dumps.

The input may be a dump with offsets, a Python bytes literal, C arrays or plain hex. Offsets, the ASCII
column and a declared size must agree with the bytes, and ambiguous text is refused.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ibwire.capture.verilog import UNKNOWN_DIGITS
from ibwire.errors import HexError

SIZE_LIMIT = 4 << 20  # characters of text, and bytes that `*` lines may expand it to
LINE_LIMIT = 100_000  # more than a dump of that size has
_MAX_WORDS = 64  # in one row; bounds the search for its ASCII column

MIN_PACKET_SIZE = 6  # an InfiniBand flow-control packet

# Groups lines of plain hex, given as the bytes of each line, into packets.
LineGrouper = Callable[[Sequence[bytes]], list[bytes]]

# ECMA-48: colours and other control sequences, a window's title, and the choice of a character set.
_ANSI_ESCAPE = re.compile(r"\x1b(\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(\x07|\x1b\\)|[()][0-~])")
_AMBIGUOUS_OFFSET_MESSAGE = "may start with an offset or with data; put ': ' after an offset, or remove the spaces"
_ODD_DIGITS_MESSAGE = "has an odd number of digits; write two for each byte"
_SEPARATORS = str.maketrans(":,-", "   ")
_PRINTABLE = bytes(byte if 0x20 <= byte < 0x7F else ord(".") for byte in range(256))
_QUOTES = "\"'`"
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u201e\u00a0\u2007\u202f\u2011\u2013\u00b7", '\'\'"""   --.', "\ufeff\u200b"
) | {0x2026: "..."}


def _compile(source: str) -> re.Pattern[str]:
    r"""Compile a verbose, case-insensitive regex in which \h is a hex digit. Possessive repeats keep it linear."""
    # Before Python 3.11.5, a possessive group keeps what a failed try consumed, unless it has another branch.
    source = re.sub(r"(?<!\\)\)(?=[*+?]\+)", "|(?!))", source)
    return re.compile(source.replace(r"\h", "[0-9a-f]"), re.VERBOSE | re.IGNORECASE | re.ASCII)


_CODE_FENCE = _compile(r"(```|~~~) [`~]*+ \s*+ (?!\h{2,}$) [a-z+-]*+ $")
_PROMPT = _compile(r"(\(\S+\)\s)? (\[?[\w.-]++@[^$\#%]++)? [$\#%] (\s|$) | [\w.]*hexdump\( | bytes\(\w+\)$")
_DUMP_START = _compile(r"""
      (0x)? \h{2,16}: \s++ (0x)? \h{2,}+ (\s|$)                 # a colon after the first word only
    | (0x)? 0\h{2,6}0 \s{2,}+ (\h\h (\s|$) | \h{4,8} \s\S)      # a wider gap after it
    | (0x)? 00\h{1,5}0 \s (0x)? \h\h \s++ \S                    # single bytes after it""")
_HOST_ORDER_DUMP = _compile(r"0{7} \s | 0{6} \s++ (\h{4} | \h{8}) (\s|$)")  # plain hexdump and od
_ROW = _compile(r"(?P<offset> (0x)? (\h{2,16}: | \h{4,16})) \s++ (?P<rest> (?P<word>(\h\h)++) (\s.*)?)")
_LAST_OFFSET = _compile(r"(0x)? \h{4,16}")
_NEXT_WORD = _compile(r"\s{1,2} ((?:\h\h)++) (?!\S)")
# Other lines of a dump are skipped as summaries. These must not be: they may hold bytes.
_POSSIBLE_ROW = _compile(r"""
    (\S++\s++){1,2} (\h\h)++ \s++ (\h\h)++ (\s|$) | 0\w{3,9} :? (\s|$) | (\h [\s:,-]*+)++ $ | \*$""")
_BIT_FIELD = _compile(r"[01.\s]++ =\s")  # tshark -V: "0000 00.. = Differentiated Services"
_TITLE = _compile(r"(?P<name> Data | .+(?=\s\(.{1,16}:$)) \s \( (?P<size>\d{1,9}) \s bytes? \) :?")
_LITERAL_START = _compile(r"""(\w++ \s*+ = \s*+)? (\w*+ \( \s*+)? (?=(?-i:b)['"])""")
_LITERAL = _compile(r"""(?-i: b(['"]) (
    (?: \\x[0-9a-fA-F]{2} | \\ (?![4-7][0-7]{2}) [0-7\\'"abfnrtv] | (?!\1|\\) [ -~] )*+ ) \1 [\s\\+]*+ )""")
# The first form is Wireshark's ASCII column, which may itself hold "*/".
_COMMENT = _compile(r"/\*\s.{8}\s\*/ (?=\n|$) | /\* ((?!/\*|\*/) [\s\S])*+ \*/ | //.*")
_ARRAY = _compile(r"""
    \s*+ ((?P<name>[\w\s]++) (\[ (?P<size>\d{0,9}) \])? \s*+ = \s*+)? (\w++\()?
    [{\[] (?P<body> (?: \s*+ 0x\h\h?+\b \s*+ ,?)*+) \s*+
    (?P<end> [}\]] \)? ;? (\s*+ unsigned\sint\s\w+_len\s=\s(?P<length>\d{1,9});)? \s*+)?""")
# Uneven gaps between escapes would be characters of the string, so one gap must serve throughout.
_ESCAPES = _compile(r"\\x\h\h (([\s,]*+) \\x\h\h (?: \2 \\x\h\h)*+)? ,?")
_DIGITS = _compile(r"(\h\h)++")
_WORD = _compile(r"(?:0x)? (\h++)")
_SIMULATOR_WORD = _compile(r"(?!0x) (?=\h*+[xz]) [0-9a-fxz]{8,}+")
_HEX_WORDS = _compile(r"(?u:\s*+) (?: (?:0x)?+ \h++ (?u:\s++|$))*+")
_EVEN_WORDS = _compile(r"(?u:\s*+) (?: (?:0x)?+ (?:\h\h)++ (?u:\s++|$))*+")
_PREFIXED_BYTES = _compile(r"(?u:\s*+) (?: 0x\h\h? (?u:\s++|$))*+")


class _Line(NamedTuple):
    number: int
    text: str

    def error(self, problem: str) -> HexError:
        return HexError(f"line {self.number}: {self.text[:48]!r}{'...' * (len(self.text) > 48)} {problem}")


def format_hex(data: bytes) -> list[str]:
    """Return the lines of a hex dump in the layout of `tshark -x`: offset, 16 bytes, ASCII."""
    digits = max(4, len(f"{max(len(data) - 1, 0):x}"))
    rows = ((at, data[at : at + 16]) for at in range(0, len(data), 16))
    return [f"{at:0{digits}x}  {row.hex(' '):47}   {_to_ascii(row)}" for at, row in rows]


def decode_text(data: bytes) -> str:
    """Return the text of a file in UTF-8 or UTF-16."""
    if "\0" in (text := data.decode(json.detect_encoding(data), "replace")):
        raise HexError("this is not text; for a capture file, use `ibwire dissect`")
    return text


def clean_text(text: str) -> str:
    """Return pasted text without what mail, chat and terminals add. Its lines keep their numbers."""
    return _join_lines(_clean_lines(text))


def read_lines(text: str) -> list[bytes]:
    """Return a packet for each line of plain hex."""
    lines = enumerate(_remove_comments(clean_text(text)).split("\n"), 1)
    return require_packets([b"".join(_read_plain(line, number)) for number, line in lines if line.strip()])


def require_packets(packets: list[bytes]) -> list[bytes]:
    if not packets or not all(packets):
        raise HexError("the text holds no packet; give its bytes as hex digits, such as '02 00 ff ff'")
    return packets


def _remove_comments(text: str) -> str:
    return _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)


def read_hex(text: str, group: LineGrouper = lambda lines: [b"".join(lines)]) -> list[bytes]:
    """Return the packets in pasted hex: at least one, none empty. Raises `HexError` if the text is ambiguous.

    Where the text does not show where a packet ends, `group` decides.
    """
    lines = _clean_lines(text)
    if any(_DUMP_START.match(line.text) for line in lines) or (lines and _HOST_ORDER_DUMP.match(lines[0].text)):
        packets = _read_dumps(lines)
    elif _LITERAL_START.match(_join_lines(lines).lstrip()):
        packets = group(_read_literal(_join_lines(lines)))
    else:
        code = _remove_comments(_join_lines(lines))
        packets = list(_read_arrays(code)) if "{" in code or "[" in code else group(_read_plain(code))
    return require_packets(packets)


def _to_ascii(data: bytes) -> str:
    return data.translate(_PRINTABLE).decode()


def _clean_lines(text: str) -> list[_Line]:
    """Return the non-empty lines, without the quoting, prompts and escapes that mail, chat and terminals add."""
    if len(text) > SIZE_LIMIT:
        raise HexError(f"the text is over the limit of {SIZE_LIMIT >> 20} MiB; read it as a capture file")
    text = _ANSI_ESCAPE.sub("", text).translate(_TYPOGRAPHY).rstrip()
    if text.endswith(tuple(_QUOTES)) and text.lstrip()[0] == text[-1] and not text.endswith("```"):
        text = text[:-1].replace(text[-1], "", 1)
    if len(raw_lines := text.splitlines()) > LINE_LIMIT:
        raise HexError(f"the text is over the limit of {LINE_LIMIT:,} lines; read it as a capture file")
    lines: list[_Line] = []
    for number, raw in enumerate(raw_lines, 1):
        line = raw.lstrip("> \t").strip()
        if line and not _CODE_FENCE.match(line) and (lines or not _PROMPT.match(line)):
            lines.append(_Line(number, line))
    return lines[:-1] if lines and _PROMPT.fullmatch(lines[-1].text) else lines


def _join_lines(lines: list[_Line]) -> str:
    """Join lines into one text, with blank lines inserted so that each keeps its line number."""
    pairs = pairwise([_Line(1, ""), *lines])
    return "".join("\n" * (line.number - above.number) + line.text for above, line in pairs)


def _find_line(text: str, at: int) -> _Line:
    at = len(text) - len(text[at:].lstrip())
    return _Line(text.count("\n", 0, at) + 1, text[at:].partition("\n")[0])


def _read_plain(text: str, first_line: int = 1) -> list[bytes]:
    """Return the bytes of each line, or of each word if all are long enough to be packets."""
    bare = (line.strip().rstrip("\\ \t").strip(_QUOTES + " \t") for line in text.split("\n"))
    lines = [_Line(number, line) for number, line in enumerate(bare, first_line) if line]
    if "\\x" in text:
        if bad := next((line for line in lines if not _ESCAPES.fullmatch(line.text)), None):
            raise bad.error("is not only \\xNN escapes; put a Python string that has characters in b'...'")
        return [bytes.fromhex(re.sub(r"\\.|,", "", line.text)) for line in lines]
    # There may be millions of words, so they are taken all at once, and located only for a message.
    spaced = "\n".join(line.text for line in lines).translate(_SEPARATORS)
    words = spaced.split()

    def word_at(at: int) -> _Line:
        return _Line(lines[spaced.count("\n", 0, at)].number, spaced[at:].split(maxsplit=1)[0])

    if (at := _match_length(_HEX_WORDS, spaced)) < len(spaced):
        if _SIMULATOR_WORD.fullmatch(word_at(at).text):
            raise word_at(at).error(f"is not hex: it has {UNKNOWN_DIGITS}. For a beat, give --byte-order")
        raise word_at(at).error("is not hex; remove it, or paste the whole dump with its offsets")
    bare_digits = spaced.lower().replace("0x", "")
    digits, rows = bare_digits.split(), [row.split() for row in bare_digits.split("\n") if row.strip()]
    if len(words) > 1 and _PREFIXED_BYTES.fullmatch(spaced):
        return [bytes(int(byte, 16) for byte in row) for row in rows]
    # One long run that an editor wrapped may break inside a byte.
    wrapped = len(words) == len(lines) and len({len(run) for run in digits[:-1]}) == 1 and len(digits[0]) > 32
    if not wrapped and (at := _match_length(_EVEN_WORDS, spaced)) < len(spaced):
        raise word_at(at).error(_ODD_DIGITS_MESSAGE)
    if wrapped and sum(map(len, digits)) % 2:
        last = max(index for index, word in enumerate(words) if len(word) % 2)
        raise word_at(len(spaced) - len(spaced.split(maxsplit=last)[-1])).error(_ODD_DIGITS_MESSAGE)
    if words:
        _refuse_columns(lines[0], len(spaced.lstrip().partition("\n")[0].split()), words, digits)
    if any(len(run) % 2 for run in digits):
        return [bytes.fromhex("".join(digits))]
    if all(len(run) >= 2 * MIN_PACKET_SIZE for run in digits):
        return [bytes.fromhex(run) for run in digits]
    return [bytes.fromhex("".join(row)) for row in rows]


def _match_length(pattern: re.Pattern[str], text: str) -> int:
    return found.end() if (found := pattern.match(text)) else 0


def _refuse_columns(first: _Line, count: int, words: list[str], digits: list[str]) -> None:
    """Raise if plain hex seems to have offsets or an ASCII column, judging by its first line of `count` words."""
    if 1 < count < len(words):
        step = int(digits[count], 16) - int(digits[0], 16)
        if step * 2 == len("".join(digits[1:count])) and (len(digits[0]) >= 4 or step == 16):
            raise first.error(_AMBIGUOUS_OFFSET_MESSAGE)
    if count > 2 and "".join(digits[: count - 1]) == words[count - 1].encode().hex() and "  " in first.text:
        raise first.error("seems to end in an ASCII column; remove that, or the spaces before it")


def _read_literal(text: str) -> list[bytes]:
    at = min(found for found in (text.find("b'"), text.find('b"')) if found >= 0)
    start, parts = _find_line(text, at), []
    while literal := _LITERAL.match(text, at):
        parts.append(literal[2])
        at = literal.end()
    if text[at:].strip(") \n"):
        raise _find_line(text, at).error("is not part of one bytes literal; check its quotes and escapes")
    if _DIGITS.fullmatch("".join(parts)):
        raise start.error("may be hex digits or ASCII bytes; remove the b and the quotes if it is hex")
    return [part.encode().decode("unicode_escape").encode("latin-1") for part in parts if part]


def _read_arrays(text: str) -> Iterator[bytes]:
    at = 0
    while at < len(text):
        array = _ARRAY.match(text, at)
        if not array or not array["end"]:
            line = _find_line(text, array.end() if array and array.end() < len(text) else at)
            raise line.error("does not fit a byte array; write it as {0x02, 0xff}, with both brackets")
        data = bytes(int(byte, 16) for byte in _WORD.findall(array["body"]))
        if (size := array["size"] or array["length"]) and int(size) != len(data):
            raise _find_line(text, at).error(f"declares {size} bytes but has {len(data)}; copy all of it")
        if not re.search(r"\bpkt\d+_\d+$", array["name"] or ""):  # Wireshark's further data sources
            yield data
        at = array.end()


def _split_dumps(lines: list[_Line]) -> list[tuple[_Line | None, list[_Line]]]:
    """Return the heading, if any, and the rows of each dump."""
    dumps: list[tuple[_Line | None, list[_Line]]] = []
    heading = None
    for line in lines:
        row = _ROW.fullmatch(line.text)
        if _BIT_FIELD.match(line.text) or not (row or _POSSIBLE_ROW.match(line.text)):
            heading = line
            continue
        if not dumps or (row and not row["offset"].strip("0xX:")):
            dumps.append((heading, []))
        dumps[-1][1].append(line)
        heading = None
    return dumps


def _read_dumps(lines: list[_Line]) -> list[bytes]:
    packets: list[bytes] = []
    max_size, in_frame, summarised = SIZE_LIMIT, False, False
    for heading, rows in _split_dumps(lines):
        data = _read_rows(rows, max_size)
        max_size -= len(data)
        title = _TITLE.fullmatch(heading.text) if heading else None
        if heading and title and int(title["size"]) != len(data):
            raise heading.error(f"is followed by {len(data)} bytes; copy the whole dump")
        source = title["name"].split(" ")[0] if title else ""
        if source in ("Frame", "Packet") or not title:
            in_frame = bool(title)
        elif in_frame or source in ("Reassembled", "Data"):
            continue  # one of Wireshark's further data sources
        # tcpdump -v dumps a payload that it cannot decode, such as PFC, and then the packet itself.
        if summarised and not heading and rows[0].text.startswith("0x") and packets[-1] in data:
            packets.pop()
        summarised = bool(heading)
        packets.append(data)
    return packets


def _read_rows(lines: list[_Line], max_size: int) -> bytes:
    """Return the bytes of one dump, whose `*` lines may expand it to at most `max_size` bytes."""
    data, last, repeat = bytearray(), b"", False
    has_column = column = None
    for line in lines:
        if line.text == "*" and last:
            repeat = True
            continue
        row = _ROW.fullmatch(line.text)
        if not row and not (data and _LAST_OFFSET.fullmatch(line.text)):
            raise line.error("is not a row of the dump (an offset, then bytes); correct or remove it")
        if _HOST_ORDER_DUMP.match(line.text):
            raise line.error("may have swapped bytes or octal offsets; use hexdump -C or od -Ax -tx1z")
        offset = int(row["offset"].rstrip(":") if row else line.text, 16)
        if repeat and offset > max_size:
            raise line.error(f"takes the dump over the limit of {SIZE_LIMIT >> 20} MiB; check the offset")
        if repeat:
            data += last * ((offset - len(data)) // len(last))
        if offset != len(data):
            raise line.error(f"has offset {offset:#x} after {len(data):#x} bytes; copy the whole dump")
        last, repeat = b"", False
        if row:
            last, column = _read_row(line, row, has_column)
            data += last
            # A row of spaces has a blank column, which settles nothing.
            has_column = has_column or (column if last.strip(b" ") else None)
    if repeat:
        raise lines[-1].error("repeats a row up to an offset that is missing; copy the dump's last line")
    if has_column and not column and last.strip(b" "):
        raise lines[-1].error("lacks the ASCII column of the rows above, so it may be cut; copy all of it")
    if len(lines) == 1 and not has_column and not re.search(r":|\s\s|\t", lines[0].text):
        raise lines[0].error(_AMBIGUOUS_OFFSET_MESSAGE)
    return bytes(data)


def _read_row(line: _Line, row: re.Match[str], has_column: bool | None) -> tuple[bytes, bool]:
    """Return a row's bytes, and whether an ASCII column follows. `has_column` is what the rows above showed."""
    rest, width = row["rest"], len(row["word"])
    ends = [width]
    while len(ends) < _MAX_WORDS and (word := _NEXT_WORD.match(rest, ends[-1])) and len(word[1]) <= width:
        ends.append(word.end())
        if len(word[1]) < width:
            break
    all_hex = ends[-1] == len(rest)
    # The column may look like more words. It starts where it spells out the bytes before it.
    for end in [] if all_hex and has_column is False else reversed(ends):
        data, column = bytes.fromhex(rest[:end]), "".join(rest[end:].split())
        if len(column) > len(data) + 2:
            break
        shown = _to_ascii(data)
        for plain in (shown.replace(" ", ""), shown.replace(" ", ".")):
            if column and column in (plain, f"|{plain}|", f">{plain}<"):
                if all_hex and has_column is None and "  " in line.text and not rest.startswith("  ", end):
                    continue  # the spacing is intact, and sets no column apart
                if all_hex and has_column is None and "  " not in line.text:
                    raise line.error("may end in bytes or in ASCII; paste it with its spacing intact")
                return data, True
    if len(ends) == _MAX_WORDS and _NEXT_WORD.match(rest, ends[-1]):
        raise line.error(f"is over the limit of {_MAX_WORDS} groups of digits in a row; remove its offset")
    if not all_hex:
        problem = "is neither bytes nor their ASCII; correct or remove it, and avoid xxd -e, which swaps bytes"
        raise _Line(line.number, rest[ends[-1] :].strip()).error(problem)
    return bytes.fromhex(rest), False

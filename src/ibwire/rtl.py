"""Packets as a hardware simulation takes and gives them: AXI-Stream beats, and `$readmemh` files."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from ibwire.capture import verilog
from ibwire.capture.hexdump import decode_text
from ibwire.capture.verilog import ByteOrder
from ibwire.capture.writer import atomic_output
from ibwire.codec.checksums import FCS_SIZE, update_fcs
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Buffer, Packet
from ibwire.errors import CaptureError, EncodeError, HexError

__all__ = ["AxiStream", "Beat"]

_PREAMBLE = b"\x55" * 7 + b"\xd5"
# VHDL's other logic values.
_LOGIC = str.maketrans("LHlhUWZXuwz-", "0101xxxxxxxx")


class Beat(NamedTuple):
    """One transfer on an AXI-Stream. Bit n of `tkeep` is set if bits 8n + 7 to 8n of `tdata` are in the frame."""

    tdata: int
    tkeep: int
    tlast: int


@dataclass(frozen=True)
class AxiStream:
    """A bus whose `tdata` has `width` bits, and the form of the frames on it.

    With the `byteorder` "little", which is AXI's own, a beat's first byte is its least significant. A frame starts with
    Ethernet's `preamble` if that is set, is padded with zeros to `min_length` bytes, and then may have an `fcs`.
    `link` is as for `decode`.
    """

    width: int
    _: KW_ONLY
    byteorder: ByteOrder = "little"
    preamble: bool = False
    min_length: int = 0
    fcs: bool = False
    link: str = "ethernet"

    def __post_init__(self) -> None:
        if self.width % 8 or not 0 < self.width <= verilog.MAX_BITS // 2:
            raise EncodeError(f"a bus has a multiple of 8 bits, up to {verilog.MAX_BITS // 2:,}; not {self.width}")
        if self.byteorder not in ("big", "little"):
            raise EncodeError(f'byteorder is "big" or "little", not {self.byteorder!r}')

    @property
    def _lanes(self) -> int:
        return self.width // 8

    @property
    def word_width(self) -> int:
        """The bits in a word of a `$readmemh` file, which is `{tlast, tkeep, tdata}`."""
        return 1 + self._lanes + self.width

    def to_beats(self, packet: Packet | Buffer) -> list[Beat]:
        """Return the beats of one packet. The unused bytes of the last are zeros."""
        if not isinstance(packet, Packet | Buffer):
            raise TypeError(f"to_beats takes one packet or its bytes, not {type(packet).__name__}; loop over several")
        if not (frame := bytes(packet)):
            raise EncodeError("a packet of no bytes has no beats")
        frame = frame.ljust(self.min_length, b"\0")
        frame = _PREAMBLE * self.preamble + (update_fcs(frame + bytes(FCS_SIZE)) if self.fcs else frame)
        beats, lanes = [], self._lanes
        for at in range(0, len(frame), lanes):
            data = frame[at : at + lanes]
            keep = (1 << len(data)) - 1 << (lanes - len(data) if self.byteorder == "big" else 0)
            number = int.from_bytes(data.ljust(lanes, b"\0"), self.byteorder)
            beats.append(Beat(number, keep, int(at + lanes >= len(frame))))
        return beats

    def from_beats(self, beats: Iterable[tuple[Any, Any, Any]]) -> Iterator[DecodedPacket]:
        """Yield the packets in beats of `(tdata, tkeep, tlast)`, which are numbers or the values of cocotb's signals.

        Raises `CaptureError` for a wrong preamble or FCS, a frame under `min_length`, a kept byte that is x or z, or a
        frame without `tlast`. The packets before that are delivered.
        """
        return self._read_words((f"beat {number}", self._join(number, *beat)) for number, beat in enumerate(beats, 1))

    def _join(self, number: int, tdata: Any, tkeep: Any, tlast: Any) -> str:
        """Return the bits of `{tlast, tkeep, tdata}`."""
        word = ""
        for name, value, width in (("tlast", tlast, 1), ("tkeep", tkeep, self._lanes), ("tdata", tdata, self.width)):
            bits = f"{int(value):0{width}b}" if isinstance(value, Integral) else str(value)
            if bits.startswith("-") and isinstance(value, Integral):
                raise CaptureError(f"beat {number}: {name} is negative")
            if len(bits) != width or (bits := bits.translate(_LOGIC)).strip("01x"):
                raise CaptureError(f"beat {number}: {name} must have {width} bits, and is {value!r:.80}")
            word += bits
        return word

    def write_memh(self, path: str | os.PathLike[str], packets: Iterable[Packet | Buffer]) -> int:
        """Write packets for `$readmemh`, as a word of `{tlast, tkeep, tdata}` for each beat. Returns how many words."""
        count, digits = 0, -(-self.word_width // 4)
        with atomic_output(path) as file:
            file.write(verilog.format_memory_header(self.width).encode())
            for packet in [packets] if isinstance(packets, Packet | bytes) else packets:
                for data, keep, last in self.to_beats(packet):
                    file.write(f"{(last << self._lanes | keep) << self.width | data:0{digits}x}\n".encode())
                    count += 1
        return count

    def read_memh(self, path: str | os.PathLike[str]) -> Iterator[DecodedPacket]:
        """Yield the packets in a file like those of `write_memh`. Words of all x between frames are skipped."""
        try:
            yield from self._parse_memh(decode_text(Path(path).read_bytes()))
        except OSError as error:
            raise CaptureError(f"{os.fspath(path)}: cannot read: {error.strerror}") from None
        except (CaptureError, HexError) as error:
            raise CaptureError(f"{os.fspath(path)}: {error}") from None

    def _parse_memh(self, text: str) -> Iterator[DecodedPacket]:
        has_data = has_frame = False

        def read_words() -> Iterator[tuple[str, str]]:
            nonlocal has_data
            for line, bits in verilog.read_memory(text, self.word_width):
                has_data |= "1" in bits
                yield f"line {line}", bits

        for packet in self._read_words(read_words()):
            has_frame = True
            yield packet
        # The words of a narrower bus end below this one's tkeep.
        if has_data and not has_frame:
            raise CaptureError(f"no word has a bit of tkeep set; is its tdata narrower than {self.width} bits?")

    def _read_words(self, words: Iterable[tuple[str, str]]) -> Iterator[DecodedPacket]:
        """Yield the packets in words of `{tlast, tkeep, tdata}`, each with its place for a message."""
        frame, start, idle, unwritten = bytearray(), "", "0" * self.word_width, "x" * self.word_width
        for place, word in words:
            if word == idle or (word == unwritten and not start):
                continue
            last, keep, data = word[0], word[1 : -self.width], word[-self.width :]
            lanes = zip(
                verilog.split_bytes(data, self.byteorder), keep[:: 1 if self.byteorder == "big" else -1], strict=True
            )
            kept = [lane for lane, is_kept in lanes if is_kept == "1"]
            for name, bits in (("tlast", last), ("tkeep", keep), ("a kept byte of tdata", "".join(kept))):
                if "x" in bits:
                    raise CaptureError(f"{place}: {name} has {verilog.UNKNOWN_DIGITS}")
            frame += bytes(int(lane, 2) for lane in kept)
            start = start or (place if frame else "")
            if last == "1" and frame:
                yield decode(self._unwrap(bytes(frame), f"{start}: the frame that starts here"), self.link)
                frame, start = bytearray(), ""
        if start:
            raise CaptureError(f"{start}: the frame that starts here has no tlast")

    def _unwrap(self, frame: bytes, subject: str) -> bytes:
        """Return a frame without its preamble and FCS, having checked them."""
        if self.preamble:
            if not frame.startswith(_PREAMBLE):
                raise CaptureError(f"{subject} has {frame[: len(_PREAMBLE)].hex()} in place of the preamble")
            frame = frame.removeprefix(_PREAMBLE)
        if self.fcs:
            found, expected = frame[-FCS_SIZE:], update_fcs(frame)[-FCS_SIZE:]
            if found != expected:
                raise CaptureError(f"{subject} has the FCS {found.hex(' ')}, which should be {expected.hex(' ')}")
            frame = frame[:-FCS_SIZE]
        if len(frame) < self.min_length:
            raise CaptureError(f"{subject} has {len(frame)} bytes, and the minimum is {self.min_length}")
        return frame

"""What a file that is no capture seems to be, and what to do with it."""

import re

_UNPACK = "unpack it first"
_CONVERT = "convert it with `editcap -F pcapng`"

_FOREIGN_CAPTURES = {
    rb"\x34\xcd\xb2\xa1|\xa1\xb2\xcd\x34": f"a modified pcap; {_CONVERT}",
    rb"snoop\0": f"a snoop capture; {_CONVERT}",
    rb"GMBU": f"a Network Monitor capture; {_CONVERT}",
    rb"\n\r?\n\n[^\n]*\0|\r\n\r\r\r\n": "a pcapng whose line ends were converted; copy it again, as binary",
}
_ARCHIVES = {
    rb"PK\x03\x04": f"a zip archive; {_UNPACK}",
    rb"7z\xbc\xaf": f"a 7-Zip archive; {_UNPACK}",
    rb"Rar!": f"a RAR archive; {_UNPACK}",
    rb".{257}ustar": f"a tar archive; {_UNPACK}",
    rb"\x04\x22\x4d\x18": "lz4 data; pipe it through `lz4 -dc`",
}
_SIGNATURES = {
    **_FOREIGN_CAPTURES,
    **_ARCHIVES,
    rb"\xff\xfe.\0": "UTF-16 text, as PowerShell's `>` makes of anything; capture with `-w FILE`",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "a web page; download the raw file",
}

_CONTROL_CHARACTER = rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]"
_EIGHT_HEX_BYTES = rb"(?i)(?:(?:0x|\\x)?[0-9a-f]{2}[ :,-]{0,2}){8}"
_SAMPLE_SIZE = 512


def is_foreign_capture(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is a capture in a format that is not read."""
    return any(re.match(signature, start[:_SAMPLE_SIZE], re.DOTALL) for signature in _FOREIGN_CAPTURES)


def is_archive(start: bytes) -> bool:
    return any(re.match(signature, start[:_SAMPLE_SIZE], re.DOTALL) for signature in _ARCHIVES)


def describe(start: bytes) -> str:
    """Why a file that starts with these bytes cannot be read."""
    sample = start[:_SAMPLE_SIZE]
    if not sample:
        return "not a capture: it is empty"
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, sample, re.DOTALL):
            return f"not a capture that ibwire reads: it looks like {advice}"
    if re.search(_CONTROL_CHARACTER, sample):
        return f"not a capture: it starts with {sample[:8].hex(' ')}, which is not pcap, pcapng or ERF"
    if re.search(_EIGHT_HEX_BYTES, sample):
        return "not a capture: it looks like hex text, which `ibwire decode` reads"
    return "not a capture: it looks like text (tcpdump and tshark write a capture only with `-w`)"

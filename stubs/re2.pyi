"""The part of google-re2 that ibwire uses. The package has no types."""

import enum

class error(Exception): ...  # noqa: N801, N818

class Options:
    class Encoding(enum.Enum):
        UTF8 = 1
        LATIN1 = 2

    case_sensitive: bool
    never_capture: bool
    log_errors: bool
    encoding: Encoding

class _Regexp:
    def search(self, text: bytes) -> object | None: ...

def compile(pattern: bytes, options: Options) -> _Regexp: ...

"""A scapy layer for every registered header, under the name of its class. Only this package imports scapy."""

from typing import Any

from ibwire.errors import missing_extra as _missing_extra

try:
    import scapy.packet as _  # noqa: F401
except ImportError as error:
    raise _missing_extra("scapy", "ibwire.scapy") from error

from ibwire.codec.registry import SPECS as _SPECS
from ibwire.scapy.builtin_layers import BUILTIN_SPECS as _BUILTIN_SPECS
from ibwire.scapy.convert import from_scapy as from_scapy
from ibwire.scapy.convert import to_scapy as to_scapy
from ibwire.scapy.hooks import install as install
from ibwire.scapy.hooks import uninstall as uninstall
from ibwire.scapy.layers import ERF as ERF
from ibwire.scapy.layers import get_layer_class as _get_layer_class

_NOT_GENERATED = ("ERF", "from_scapy", "install", "to_scapy", "uninstall")


def __getattr__(name: str) -> Any:
    specs = {spec.cls.__name__: spec for spec in _SPECS.values()}
    if name == "__all__":  # made on demand, to include headers that are declared later
        return [*_NOT_GENERATED, *(each for each, spec in specs.items() if spec not in _BUILTIN_SPECS)]
    if name not in specs:
        raise AttributeError(f"module 'ibwire.scapy' has no attribute {name!r}")
    return _get_layer_class(specs[name])


def __dir__() -> list[str]:
    return [*globals(), *(spec.cls.__name__ for spec in _SPECS.values())]

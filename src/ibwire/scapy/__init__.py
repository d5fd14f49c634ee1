"""A scapy layer for every registered header, under the name of its class. Only this package imports scapy."""

from typing import Any

from ibwire.errors import missing_extra as _missing_extra

try:
    import scapy.packet as _  # noqa: F401
except ImportError as error:
    raise _missing_extra("scapy", "ibwire.scapy") from error

from ibwire.codec.registry import SPECS as _SPECS
from ibwire.scapy.builtin_layers import BUILTIN_SPECS as _BUILTIN_SPECS
from ibwire.scapy.contrib import CNP_OPCODE as CNP_OPCODE
from ibwire.scapy.contrib import opcode as opcode
from ibwire.scapy.convert import from_scapy as from_scapy
from ibwire.scapy.convert import to_scapy as to_scapy
from ibwire.scapy.hooks import install as install
from ibwire.scapy.hooks import uninstall as uninstall
from ibwire.scapy.layers import ERF as ERF
from ibwire.scapy.layers import get_layer_class as _get_layer_class

_NOT_GENERATED = ("CNPPadding", "CNP_OPCODE", "ERF", "cnp", "from_scapy", "install", "opcode", "to_scapy", "uninstall")

CNPPadding: Any = _get_layer_class(_SPECS["cnp"])
"""The CNP layer, under its name in scapy.contrib.roce."""


def cnp(dqpn: int) -> Any:
    """Return the layers of a congestion notification packet to this QP, from its BTH on."""
    return _get_layer_class(_SPECS["bth"])(opcode=CNP_OPCODE, becn=1, dest_qp=dqpn) / CNPPadding()


def __getattr__(name: str) -> Any:
    specs = {spec.cls.__name__: spec for spec in _SPECS.values()}
    if name == "__all__":  # made on demand, to include headers that are declared later
        return [*_NOT_GENERATED, *(each for each, spec in specs.items() if spec not in _BUILTIN_SPECS)]
    if name not in specs:
        raise AttributeError(f"module 'ibwire.scapy' has no attribute {name!r}")
    return _get_layer_class(specs[name])


def __dir__() -> list[str]:
    return [*globals(), *(spec.cls.__name__ for spec in _SPECS.values())]

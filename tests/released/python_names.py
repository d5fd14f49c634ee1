"""The library as its user can reach it: from each public module's `__all__`, through attributes and results."""

import ast
import inspect
import re
import sys
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from typing import Literal, get_args, get_origin

from ibwire import Packet
from ibwire.codec import registry
from ibwire.codec.compiler import compile_init
from ibwire.declare import Header

MODULES = [
    "ibwire",
    "ibwire.conformance",
    "ibwire.craft",
    "ibwire.craft.management",
    "ibwire.crc",
    "ibwire.declare",
    "ibwire.fabric",
    "ibwire.filters",
    "ibwire.flow_control",
    "ibwire.fuzzing",
    "ibwire.gateway",
    "ibwire.headers",
    "ibwire.rtl",
    "ibwire.scapy",
    "ibwire.schemas",
    "ibwire.sim.headers",
    "ibwire.values",
]

# Users are handed these and do not make them, so their constructors are free to change.
_RESULTS = re.compile(
    r"ibwire\.(\w+Report|Finding|Frame|Stop|Verdict|fabric\.\w+|craft\.(Message|Request|management\.Transfer)"
    r"|conformance\.(Result|Rule)|fuzzing\.Case|declare\.Header)"
)
# What only one part of ibwire hands to another. docs/reference/stability.md names each.
UNPROMISED = {
    "Header": {"wirelen"},
    "Filter": {"tree"},
    "AnalysisReport": {"ranking", "services", "timelines"},
    "Links": {"credit_timelines", "pause_timelines", "pause_curves"},
    "Job": {"timeline"},
}
_OPERATORS = {"__bytes__", "__call__", "__contains__", "__getitem__", "__iter__", "__len__", "__truediv__"}


def is_ours(thing):
    """Other tests declare headers too."""
    return thing.__module__.startswith("ibwire.")


def python_names():
    modules = {name: import_module(name) for name in MODULES}
    layers = {spec.cls.__name__: is_ours(spec.cls) for spec in registry.SPECS.values()}
    surface, exported = dict.fromkeys(modules, "module"), {}
    for path, module in modules.items():
        for name in module.__all__:
            if path != "ibwire.scapy" or name not in layers:
                exported[f"{path}.{name}"] = getattr(module, name)
            elif layers[name]:
                surface[f"{path}.{name}"] = "layer"
    classes = frozenset(each for each in exported.values() if inspect.isclass(each))
    for path, thing in exported.items():
        if inspect.isclass(thing):
            surface |= _class(path, thing, classes)
        elif inspect.isfunction(thing):
            surface |= _function(path, thing, classes)
        else:
            surface[path] = "module" if inspect.ismodule(thing) else ""
    return surface


def _class(path, cls, known):
    if path.startswith("ibwire.scapy."):
        return {path: "layer"}
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base in known or base.__module__ in ("builtins", "enum")]
    bases = [name for name in bases if name not in ("tuple", "ReprEnum", "BaseException")]
    surface = {path: "; ".join(["class", *(f"is {name}" for name in bases)])}
    if issubclass(cls, Enum):
        members = cls.__members__.items()
        surface |= {f"{path}.{name}": str(each.value) if isinstance(each, int) else "" for name, each in members}
    elif not issubclass(cls, BaseException) and not _RESULTS.fullmatch(path):
        is_header = issubclass(cls, Header)
        surface[f"{path}()"] = _signature(compile_init(cls._spec) if is_header else cls, is_method=is_header)
    return surface | _members(path, cls, known)


def _members(path, cls, known):
    surface, skipped = {}, {*UNPROMISED.get(cls.__name__, ())}
    if issubclass(cls, Enum):
        skipped |= cls.__members__.keys()
    elif cls is Packet:
        skipped |= {name for name, spec in registry.SPECS.items() if not is_ours(spec.cls)}
    elif issubclass(cls, Header) and cls is not Header:
        # Its fields have a part of the snapshot to themselves.
        skipped |= {*cls._spec.fields, *cls._spec.views, *dir(Header)}
    for base in filter(is_ours, reversed(cls.__mro__)):
        hints = inspect.get_annotations(base)
        for name in {*vars(base), *hints, *_assigned(base)} - skipped:
            if name.startswith("_") and name not in _OPERATORS:
                continue
            at, member = f"{path}.{name}", vars(base).get(name)
            if name in _OPERATORS - {"__call__"}:
                surface[at] = ""
            elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                surface |= _function(at, getattr(base, name), known, is_method=inspect.isfunction(member))
            else:
                getter = getattr(member, "fget", None) or getattr(member, "func", None)
                hint = inspect.get_annotations(getter).get("return") if getter else hints.get(name)
                surface |= _value(at, hint, base.__module__, known)
    return surface


def _assigned(cls):
    """The attributes that only its methods name."""
    if "__init__" not in vars(cls) or is_dataclass(cls) or issubclass(cls, Header | Packet):
        return []
    sources = map(inspect.getsource, filter(inspect.isfunction, vars(cls).values()))
    return re.findall(r"\bself\.(\w+)", "".join(sources))


def _function(path, function, known, *, is_method=False):
    result = _value(f"{path}()", inspect.get_annotations(function).get("return"), function.__module__, known)
    return {path: _signature(function, is_method=is_method)} | {
        name: detail for name, detail in result.items() if detail or name != f"{path}()"
    }


def _value(path, hint, module, known):
    """The words that it may be; and the attributes of a class that has no public name, as those of the value."""
    parts = list(_parts(hint, module))
    surface = {path: "; ".join(repr(each) for each in parts if isinstance(each, str))}
    for each in parts:
        if inspect.isclass(each) and is_ours(each) and each not in known and not issubclass(each, Packet | Header):
            surface |= _members(path, each, known | {each})
    return surface


def _parts(hint, module):
    if isinstance(hint, str):
        for node in ast.walk(ast.parse(hint)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.Name):
                yield from _parts(vars(sys.modules[module]).get(node.id) or _imported_late(module, node.id), module)
    elif get_origin(hint) is Literal:
        yield from get_args(hint)
    elif get_origin(hint):
        for each in get_args(hint):
            yield from _parts(each, module)
    else:
        yield hint


@cache
def _imported_late(module, name):
    """What a module imports only for the type checker."""
    found = re.search(rf"^    from (ibwire\S*) import .*\b{name}\b", inspect.getsource(sys.modules[module]), re.M)
    return found and getattr(import_module(found[1]), name)


class _Default:
    """Prints as Python, the same on every run."""

    def __init__(self, value):
        self.value = value.value if isinstance(value, Enum) else value

    def __repr__(self):
        if isinstance(self.value, bytes | tuple) and len(self.value) > 1 and len(set(self.value)) == 1:
            return f"{self.value[:1]!r} * {len(self.value)}"
        return "..." if repr(self.value).startswith("<") else repr(self.value)


def _signature(function, *, is_method):
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else _Default(each.default)
        )
        for each in list(inspect.signature(function).parameters.values())[is_method:]
        if not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))

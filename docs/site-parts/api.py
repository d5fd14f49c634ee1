"""A Griffe extension, which keeps the API reference to what a reader looks up."""

from typing import Any

from griffe import Class, Docstring, ExprCall, Extension


def _title(cls: Class) -> str:
    """What `@header` calls it."""
    calls = (each.value for each in cls.decorators if each.callable_path.endswith(".header"))
    return "".join(str(call.arguments[1])[1:-1] + "." for call in calls if isinstance(call, ExprCall))


class Trim(Extension):
    def on_class_members(self, *, cls: Class, **_: Any) -> None:
        """Drop the dunders that say nothing. A header's fields and an enum's members get a line, not a section each."""
        silent = [member for member in cls.members.values() if not member.is_alias and not member.docstring]
        names = []
        for member in silent:
            if member.name.startswith("_") or member.name == "wirelen":
                if member.name != "__init__":
                    cls.del_member(member.name)
            elif cls.path.startswith(("ibwire.headers.", "ibwire.scapy.")):
                cls.del_member(member.name)
                if member.is_attribute:
                    names.append(f"`{member.name}`")
        paragraphs = [_title(cls), cls.docstring.value if cls.docstring else "", ", ".join(names)]
        if text := "\n\n".join(filter(None, paragraphs)):
            cls.docstring = Docstring(text, parent=cls)

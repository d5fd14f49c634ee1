"""The columns that the names of headers and fields stand for."""

from collections.abc import Iterable

from ibwire.codec import registry
from ibwire.codec.spec import Spec


def expand_column_names(names: Iterable[str]) -> list[str]:
    """Expand header and field names to column names, without repeats."""
    return list(
        dict.fromkeys(
            column for name in ([names] if isinstance(names, str) else names) for column in _expand_name(name)
        )
    )


def _expand_name(name: str) -> list[str]:
    """Return the columns for one name: all fields of a header or of `icrc`, or both sides of `ip.addr`."""
    if facts := [
        fact.name for fact in registry.GENERATED_FIELDS.values() if fact.group == name and name not in registry.SPECS
    ]:
        return facts
    named = registry.lookup(name)
    if specs := [entry for entry in named if isinstance(entry, Spec)]:
        return [member.name for spec in specs for member in spec.fields.values()]
    headers = {entry.name.partition(".")[0] for entry in named}
    return [entry.name for entry in named] if len(headers) < len(named) else [name]

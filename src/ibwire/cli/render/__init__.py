"""Formatters that turn results into text, JSON, pictures and export files. Nothing here prints."""

# The value of "schema" in all JSON output.
SCHEMA_VERSION = 1

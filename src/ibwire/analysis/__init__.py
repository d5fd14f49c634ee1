"""Checks, diagnoses and compares whole captures: `check`, `analyze` and `diff`."""

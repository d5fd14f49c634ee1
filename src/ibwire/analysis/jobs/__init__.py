"""Finds the jobs in a capture, their steps, and the rank that the others wait for."""

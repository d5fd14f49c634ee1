"""Captures as batches of frames, for NumPy.

The modules named after formats take the ordinary records of a buffer all at once. Whatever is rare or
damaged they leave to the record readers, which alone have the words for an error.
"""

from ibwire.capture.batch.frames import LINKS, Batch

__all__ = ["LINKS", "Batch"]

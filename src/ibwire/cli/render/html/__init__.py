"""Reports as pages that stand alone: one file, which asks nothing of the network."""

from ibwire.cli.render.html.analysis import analysis_page

__all__ = ["analysis_page"]

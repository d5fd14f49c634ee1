"""Turns the tracker's output into the connections and findings of a report.

`collector` runs the tracker, and hands its output to `ends`, `figures`, `symptoms`, `charts` and `ladders`. While
the capture is read, those know a sender by its flow's id. At the end, each id is mapped to a *direction*: twice the
connection's index, plus the end (0 or 1) that sends the requests.
"""

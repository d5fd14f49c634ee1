"""The `rdma.*` and `finding.*` fields of each frame.

A first pass runs `analyze`, which writes the tracker's row for each frame to a `log`. In the second, `fields` reads
those rows and asks `evidence` for the findings. `passes` starts the first pass when a field needs it.
"""

"""The column decoder: batches of frames to typed, nullable columns.

It has no knowledge of its own. Frames that agree in the bytes that decide something are alike in that
thing, so one of them is put to the packet decoder and the answer is spread over the rest.
"""

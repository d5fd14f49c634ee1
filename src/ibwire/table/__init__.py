"""The column decoder, which turns batches of frames into typed, nullable columns.

It holds no protocol logic. Frames that agree in the bytes that decide a result share that result, so the packet
decoder is run on one of them and its result is copied to the rest.
"""

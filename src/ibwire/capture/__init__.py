"""Reading and writing captures: pcap, pcapng, ERF and pasted hex.

`reader` and `writer` deal in records, and decode no packet; `files` and `frames` add the decoder. Only the subpackage
`batch` imports NumPy, and only when `Reader.batches` is called.
"""

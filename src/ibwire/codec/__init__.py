"""Turns bytes into packets and back, for any declared header. It knows no protocol, and does no I/O.

Each module imports only from the lines above its own:

    forms, fields       the types and options of a field
    spec, registry      one header's declaration, and the index of all of them
    graph               which header may follow which
    compiler            generated code that packs and unpacks one header
    checksums           computes CRCs (the ICRC included), Internet checksums and the FCS
    stack, walk         decoding: where the headers, the payload and the CRCs lie in a frame
    encoder, editor     field values to bytes, for a built packet and for a decoded one
    packet, decoder     `Header`, `Packet`, `DecodedPacket`, `encode` and `decode`
    patcher             repairs checksums after bytes were changed in place

The protocols are in `ibwire.headers`. To add a header, start at `ibwire/declare.py`.
"""

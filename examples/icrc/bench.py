"""A cocotb test bench for append_icrc.v. `run.py` runs it under Icarus Verilog."""

import random

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge

import ibwire
from ibwire.craft import Connection, End
from ibwire.rtl import AxiStream


@cocotb.test(timeout_time=1, timeout_unit="ms")
async def every_icrc_is_good(dut):
    bus = AxiStream(64)
    connection = Connection(End("192.0.2.1", qpn=0x99), End("192.0.2.2", qpn=0x11), mtu=256)
    packets = [packet for size in (0, 1, 8, 600) for packet in connection.send(random.randbytes(size))]
    beats = [beat for packet in packets for beat in bus.to_beats(bytes(packet)[:-4])]

    sent = list(bus.from_beats(await exchange(dut, beats, len(packets))))

    report = ibwire.check(sent)
    assert report.ok, report.findings[0].message
    assert list(map(bytes, sent)) == list(map(bytes, packets))


async def exchange(dut, beats, frame_count):
    """Reset the design, drive the beats in, and return those of the frames that come out."""
    Clock(dut.clk, 4, "ns").start()
    dut.rst.value, dut.s_tvalid.value = 1, 0
    await ClockCycles(dut.clk, 2)
    dut.rst.value = 0
    cocotb.start_soon(drive(dut, beats))
    received = []
    while frame_count:
        dut.m_tready.value = random.random() < 0.7
        await RisingEdge(dut.clk)
        if dut.m_tvalid.value and dut.m_tready.value:
            received.append((dut.m_tdata.value, dut.m_tkeep.value, dut.m_tlast.value))
            frame_count -= int(dut.m_tlast.value)
    return received


async def drive(dut, beats):
    for beat in beats:
        dut.s_tdata.value, dut.s_tkeep.value, dut.s_tlast.value = beat
        dut.s_tvalid.value = 1
        await RisingEdge(dut.clk)
        while not dut.s_tready.value:
            await RisingEdge(dut.clk)
    dut.s_tvalid.value = 0

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.contrib.mac_control import MACControlClassBasedFlowControl, MACControlPause
from scapy.layers.l2 import Ether

import ibwire
from ibwire import flow_control as fc
from ibwire.units import parse_rate


def test_blocks_round_up():
    assert [fc.blocks(size) for size in (30, 64, 65, 4122)] == [1, 1, 2, 65]


def test_credit_wraps():
    assert fc.credit_limit(4000, 5000) == (4000 + 2048) % 4096
    assert (fc.credit_on_hand(10, 4090), fc.credit_on_hand(4090, 10), fc.credit_on_hand(2048, 0)) == (16, -16, 2048)
    assert (fc.may_send(10, 4090, 1024), fc.may_send(10, 4090, 1025)) == (True, False)


@given(st.integers(0, 10**6), st.integers(0, 5000), st.lists(st.integers(1, 4200), max_size=80))
def test_twelve_bits_behave_as_counters_that_never_wrap(sent, free, sizes):
    limit, fctbs, fccl = sent + min(free, 2048), sent % 4096, fc.credit_limit(sent % 4096, free)
    for size in sizes:
        assert fc.credit_on_hand(fccl, fctbs) == limit - sent
        assert fc.may_send(fccl, fctbs, size) == (64 * (limit - sent) >= size)
        if fc.may_send(fccl, fctbs, size):
            sent, fctbs = sent + fc.blocks(size), fc.blocks_sent(fctbs, size)


def test_quanta_as_time():
    assert fc.pause_ns(0xFFFF, 100e9) == pytest.approx(335_539.2)
    assert (fc.pause_quanta(5120, 100e9), fc.pause_quanta(5121, 100e9)) == (1000, 1001)


def test_pause_and_pfc_frames_match_scapy():
    ether = Ether(dst="01:80:c2:00:00:01", src="02:00:00:00:00:01")
    assert bytes(fc.pause_frame(77)) == bytes(ether / MACControlPause(pause_time=77))
    theirs = ether / MACControlClassBasedFlowControl(c3_enabled=1, c3_pause_time=9, c7_enabled=1)
    assert bytes(fc.pfc_frame({3: 9, 7: 0})) == bytes(theirs)
    assert ibwire.decode(bytes(theirs)).pfc.pauses == {3: 9, 7: 0}
    with pytest.raises(ibwire.EncodeError, match="0 to 7"):
        fc.pfc_frame({8: 1})


@pytest.mark.parametrize("text", ["400G", "400g", "400 Gb/s", "400Gbps", "400GbE", "4e11", "0.4T", "400 Gbit/s"])
def test_link_rates_are_parsed(text):
    assert parse_rate(text) == 400 * 10**9


@pytest.mark.parametrize("text", ["", "400", "fast", "-1G", "50GB/s", "1e999"])
def test_text_that_is_no_rate_is_refused(text):
    with pytest.raises(ValueError, match="400G"):
        parse_rate(text)

"""Wireshark's names that ibwire lacks. test_tshark.py checks that the table is complete."""

import re

import pytest

from ibwire.codec import registry

from support import PCAPS
from support.in_process import ibwire_in_process

NATIVE = PCAPS / "native.pcap"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        # It is also the start of infiniband.vendordiag's names, which `fields` would find.
        ("infiniband.vendor", "Use `cnp`"),
        ("infiniband.cm.req.ip_cm.private", "Use `payload.data`"),
    ],
)
@pytest.mark.parametrize("words", [["dissect", NATIVE, "-Y"], ["dissect", NATIVE, "-T", "fields", "-e"], ["fields"]])
def test_typing_one_gives_its_reason(words, name, advice):
    done = ibwire_in_process(*words, name)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"ibwire lacks Wireshark's '{name}'" in done.stderr
    assert advice in done.stderr


def test_the_advice_names_fields_that_exist():
    code = " ".join(re.findall("`(.*?)`", " ".join(registry.UNSUPPORTED_NAMES.values())))
    for word in set(code.split()) - {"and"}:
        assert not word[0].isalpha() or registry.lookup(word)


def test_the_manual_has_the_same_table():
    page = (PCAPS.parent / "docs/reference/wireshark.md").read_text()
    section = page.partition("## Names that ibwire lacks")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", section, re.MULTILINE)
    assert {re.sub("[`,]", "", names): reason for names, reason in rows} == registry.UNSUPPORTED_NAMES

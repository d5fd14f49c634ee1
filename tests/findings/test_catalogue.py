"""The catalogue of findings is sound, agrees with the code, and is loaded only when it is needed."""

import ast
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest
from jinja2 import meta

import ibwire
from ibwire.findings import Detection, Severity, catalogue
from ibwire.findings.catalogue import Formatter, list_entries
from ibwire.findings.evidence import Tally

SOURCE = Path(ibwire.__file__).parent
FILES = [tomllib.loads(path.read_text(encoding="utf-8")) for path in sorted(SOURCE.glob("findings/*.toml"))]
PHRASES = {name: text for each in FILES for name, text in each.get("phrases", {}).items()}


def list_templates():
    yield from PHRASES.values()
    for entry in list_entries().values():
        yield from (entry.message, entry.advice, *entry.messages.values())


def test_every_template_compiles_and_includes_only_known_phrases():
    environment = catalogue._make_environment()
    for template in list_templates():
        environment.from_string(template)
        assert set(meta.find_referenced_templates(environment.parse(template))) <= PHRASES.keys(), template


def test_every_entry_has_a_severity_a_meaning_and_a_message():
    for entry in list_entries().values():
        assert entry.severities[0], entry.code
        assert set(entry.severities) <= set(get_args(Severity)), entry.code
        assert entry.meaning, entry.code
        assert entry.message or entry.messages, entry.code


def test_no_code_or_phrase_is_in_two_files():
    codes = Counter(code for each in FILES for code in each if code != "phrases")
    phrases = Counter(name for each in FILES for name in each.get("phrases", {}))
    assert [name for counts in (codes, phrases) for name, count in counts.items() if count > 1] == []


def test_every_code_and_variant_is_named_in_the_source():
    nodes = (node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes())))
    literals = {node.value for node in nodes if isinstance(node, ast.Constant)}
    names = [(code, name) for code, entry in list_entries().items() for name in (code, *entry.messages)]
    assert [(code, name) for code, name in names if name not in literals] == []


@pytest.mark.parametrize(
    ("has_many_files", "opening"), [(False, "In frame 107: "), (True, "In frame 7 of frame 2.pcap: ")]
)
def test_a_frame_in_a_message_has_its_file_only_if_there_are_several(has_many_files, opening):
    detection = Tally.of([107, 108]).detect_first(Detection("mad.version", {"version": 3}))
    finding = Formatter(lambda number: ("frame 2.pcap", number - 100), has_many_files).make_finding(detection)
    assert finding.message == opening + "mad.base_version is 3, not 1."
    assert (finding.frames, finding.files) == ((7, 8), ("frame 2.pcap",) * 2)


def test_spaces_within_a_fact_stay():
    detection = Detection("capture.no_management", {"file": "two  spaces.pcap"})
    assert Formatter().format_message(detection).startswith("two  spaces.pcap has no")


def test_a_clean_packet_loads_no_catalogue_and_a_severity_loads_no_jinja():
    script = """
import sys, ibwire
from ibwire.headers import BTH, UDP, Ethernet, IPv4, Opcode
from ibwire.headers.rules import validate
data = bytes(Ethernet() / IPv4() / UDP() / BTH(Opcode.RC_SEND_ONLY))
assert validate(ibwire.decode(data)) == () and "ibwire.findings.catalogue" not in sys.modules
(problem,) = validate(ibwire.decode(data[:-2]))
assert problem.severity == "info" and "jinja2" not in sys.modules
assert problem.message.startswith("Already short")
"""
    subprocess.run([sys.executable, "-c", script], check=True)

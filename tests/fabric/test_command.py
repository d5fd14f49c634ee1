"""`ibwire topology`, as a user runs it."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ibwire
from ibwire.cli.render.topology import (
    format_fabric,
    format_fabric_json,
    format_ibnetdiscover,
    format_ibroute,
    format_route,
)
from ibwire.cli.render.topology_diagram import format_dot, format_svg
from ibwire.style import Style

from support import PCAPS, ibwire_command, needs_program, run
from support.fabrics import IRREGULAR, capture_of, fabric_of, packets_in, parse_ibnetdiscover, rename_node
from support.in_process import ibwire_in_process

HOSTILE = ["<script>alert(1)</script>", "=1+1", 'a" ]; x -- y [z="', "\x1b[2J\n\u202e", "\\N&lt;{0}\\"]
SHOWN = [*HOSTILE[:3], r"\x1b[2J\n\u202e", HOSTILE[4]]


def topology(*words, **options):
    return ibwire_in_process("topology", *words, **options)


def test_json_has_the_promised_keys():
    done = topology(IRREGULAR.sweep, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, report["schema"]) == (0, "", 1)
    assert {"guid": "0x0200000003000c00", "name": "west", "type": "switch"}.items() <= report["vertices"][4].items()
    links = {}
    for edge in report["edges"]:
        assert edge["vertices"] == [report["vertices"][index]["guid"] for index in edge["indexes"]]
        for link in edge["links"]:
            ends = zip((int(guid, 16) for guid in link["subvertices"]), link["ports"], strict=True)
            links[frozenset(ends)] = f"{link['width']}x{link['speed']}"
    assert links == parse_ibnetdiscover(Path(IRREGULAR.text("ibnetdiscover")).read_text())[1]


def test_text_on_a_pipe_names_a_captures_nodes():
    done = topology(IRREGULAR.capture("link-down"), "-", input=Path(IRREGULAR.text("ibnetdiscover")).read_text())
    assert "The link east[7] - west[3] went down." in done.stdout


def test_a_capture_on_a_pipe_and_a_route_as_json():
    done = ibwire_command("topology", "-", "--route", 20, "0x9", "--json", input=Path(IRREGULAR.sweep).read_bytes())
    route = json.loads(done.stdout)
    assert (route["outcome"], [hop["to"]["name"] for hop in route["hops"]]) == ("arrives", ["tail"])


def test_a_capture_without_management_traffic_says_where_to_capture():
    done = topology(PCAPS / "rxe-rping-ipv4.pcap")
    assert done.returncode == 0
    assert "capture.no_management" in done.stdout
    assert "ibdump" in done.stdout


def test_a_cut_capture_gives_what_came_before(tmp_path):
    (tmp_path / "cut.pcap").write_bytes(capture_of(packets_in(IRREGULAR.sweep)).read()[:100_000])
    done = topology(tmp_path / "cut.pcap")
    assert (done.returncode, "switch core-a" in done.stdout, "cut short" in done.stderr) == (0, True, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.pcap"], "missing.pcap: cannot read"),
        ([PCAPS / "README.md"], "README.md: neither a capture nor ibnetdiscover's default output"),
        ([IRREGULAR.text("ibroute")], "ibroute.txt: neither a capture nor ibnetdiscover's default output"),
        ([IRREGULAR.sweep, "-o", "fabric.jpg"], "or give --format"),
        ([IRREGULAR.sweep, "--route", "2", "0xc000"], "unicast"),
        ([IRREGULAR.text("ibnetdiscover"), "-o", "fabric.png"], "needs Graphviz"),
        ([IRREGULAR.text("ibnetdiscover"), "--format", "ibroute"], "no forwarding table"),
    ],
)
def test_a_usage_mistake_exits_2_with_a_message(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = topology(*words, env={"PATH": ""})
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr


def test_the_input_is_never_replaced(tmp_path):
    (file := tmp_path / "fabric.topo").write_text(text := Path(IRREGULAR.text("ibnetdiscover")).read_text())
    assert topology(file, "-o", file).returncode == 2
    assert file.read_text() == text


@needs_program("dot")
def test_graphviz_draws_a_png(tmp_path):
    assert topology(IRREGULAR.text("ibnetdiscover"), "-o", tmp_path / "fabric.png").returncode == 0
    assert (tmp_path / "fabric.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def hostile():
    names = dict(zip(["east", "west", "tail", "relic", "sm1"], HOSTILE, strict=True))
    return fabric_of(rename_node(packet, names) for packet in packets_in(IRREGULAR.sweep))


def texts_in(svg):
    tree = ElementTree.fromstring(svg)
    assert not [element for element in tree.iter() if element.tag.endswith("script")]
    return [element.text for element in tree.iter("{http://www.w3.org/2000/svg}text")]


def test_hostile_names_stay_text(hostile, tmp_path):
    assert set(HOSTILE) <= {vertex["name"] for vertex in json.loads(format_fabric_json(hostile))["vertices"]}
    assert set(SHOWN) <= set(texts_in("\n".join(format_svg(hostile, everything=False))))
    report = format_fabric(hostile, Style(), names_files=False, everything=False)
    for lines in map(list, (report, format_ibnetdiscover(hostile), format_ibroute(hostile))):
        assert all(line.replace("\t", " ").isprintable() for line in lines)
        assert all(name in "\n".join(lines) for name in SHOWN)
    assert all(line.isprintable() for line in format_route(hostile.route(22, 20), Style()))
    (tmp_path / "fabric").write_text("\n".join(format_ibnetdiscover(hostile)))
    again = ibwire.topology(tmp_path / "fabric")
    assert set(SHOWN) <= {node.name for node in again.subvertices}
    assert len(again.links) == len(hostile.links)


@needs_program("dot")
def test_hostile_names_stay_text_for_graphviz(hostile):
    dot = "\n".join(format_dot(hostile))
    assert set(SHOWN) <= set(texts_in(run("dot", "-Tsvg", input=dot)))
    assert len(json.loads(run("dot", "-Tdot_json", input=dot))["edges"]) == len(hostile.edges)

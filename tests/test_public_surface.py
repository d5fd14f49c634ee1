"""What docs/reference/stability.md promises, held against the snapshot in tests/released.

`python tests/test_public_surface.py` adds what is new to the snapshot. It drops or changes nothing without `--force`.
"""

import re
import sys
from functools import cache

import pytest
from released import HERE, outputs, snapshot, words
from released.json_keys import json_keys, leaves, printed
from released.python_names import MODULES, UNPROMISED, python_names

import ibwire

from support import ROOT
from support.in_process import ibwire_in_process

PARTS = {
    "python": cache(python_names),
    "commands": cache(words.commands),
    "fields": cache(words.fields),
    "findings": cache(words.finding_codes),
    "json": cache(json_keys),
}


def listed(heading, lines):
    return "\n  ".join([heading, *lines[:40], *[f"and {len(lines) - 40} more"] * (len(lines) > 40)])


def changes_in(part, store=HERE):
    return snapshot.compare(snapshot.load(store / "surface" / f"{part}.txt"), PARTS[part]())


def regenerate(store=HERE, *, force=False):
    """Returns what was added, or with `force` changed. A refusal leaves every file as it was."""
    changes = [changes_in(part, store) for part in PARTS]
    broken = [line for each in changes for line in each.broken]
    paths = [store / name for name in outputs.OUTPUTS]
    broken += [line for path in paths if path.exists() for line in outputs.mismatches_with(path)]
    if broken and not force:
        sys.exit(listed("Nothing was written, since this breaks what was released (--force overrides):", broken))
    for path in paths:
        made = outputs.made(path.name)
        # Two versions of Polars write one table as different bytes.
        if not path.exists() or outputs.content(path.name, path.read_bytes()) != outputs.content(path.name, made):
            path.write_bytes(made)
    for part, gather in PARTS.items():
        snapshot.save(store / "surface" / f"{part}.txt", gather())
    return [f"+ {line}" for each in changes for line in each.added] + [f"! {line}" for line in broken]


@pytest.mark.parametrize("part", PARTS)
def test_the_surface_is_as_released(part):
    broken, added = changes_in(part)
    if broken:
        pytest.fail(listed("This breaks what was released; see docs/reference/stability.md:", broken), pytrace=False)
    if added:
        advice = "If this is to be promised for ever, add it to the snapshot: python tests/test_public_surface.py"
        pytest.fail(listed(advice, added), pytrace=False)


@pytest.mark.parametrize("name", outputs.OUTPUTS)
def test_the_stored_capture_gives_what_it_gave(name):
    if found := outputs.mismatches_with(HERE / name):
        pytest.fail(listed("This breaks what was released; see docs/reference/stability.md:", found), pytrace=False)


def test_scan_gives_the_stored_table():
    stored = outputs.content("export.parquet", (HERE / "export.parquet").read_bytes())
    assert ibwire.scan(HERE / "capture.pcapng").select(list(stored["types"])).collect().to_dicts() == stored["rows"]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("check pcaps/rxe-rnr-nak.pcap", 0),
        ("analyze pcaps/rxe-rnr-nak.pcap", 0),
        ("diff pcaps/native.pcap pcaps/native.pcap", 0),
        ("diff pcaps/native.pcap pcaps/pauses.pcap", 1),
        ("check --no-such-flag pcaps/native.pcap", 2),
        ("check pcaps/README.md", 2),
    ],
)
def test_exit_statuses(line, status, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert ibwire_in_process(*line.split()).returncode == status


def test_every_command_that_prints_json_has_a_run():
    offered = {re.fullmatch("ibwire (.*) --json", name)[1] for name in PARTS["commands"]() if name.endswith("--json")}
    assert offered - {command for command, _ in printed()} == set(), "add a run to tests/released/json_keys.py"


def test_no_code_that_is_printed_or_documented_escapes_the_snapshot():
    shown = {value for _, each in printed() for path, value in leaves("", each) if path.endswith("[].code")}
    pages = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").rglob("*.md"))
    documented = set(re.findall(r"^\| `(\w+\.\w+)` \| (?:error|warning|info)", pages, re.M))
    assert shown
    assert documented
    assert (shown | documented) - PARTS["findings"]().keys() == set(), "see finding_codes in tests/released/words.py"


def test_the_page_names_the_same_modules_and_exceptions():
    page = (ROOT / "docs/reference/stability.md").read_text(encoding="utf-8")
    (row,) = (line for line in page.splitlines() if line.startswith("| Modules"))
    assert sorted(re.findall(r"`(ibwire[\w.]*)`", row)) == MODULES
    assert [name for names in UNPROMISED.values() for name in names if f"{name}`" not in page] == []


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("(a, b=1)", "(a)", "argument b is gone"),
        ("(a, *, b=1)", "(a, *, c=1)", "argument b is gone"),
        ("(a=0)", "(a=0, /)", "argument a is gone"),
        ("(a, **more)", "(a)", "argument ** is gone"),
        ("(a, b=1)", "(a, *, b=1)", "argument b is no longer in place 2"),
        ("(a, b=1)", "(a, c=0, b=1)", "argument b is no longer in place 2"),
        ("(a=1)", "(a=2)", "the default of a was 1, and is now 2"),
        ("(a=1)", "(a)", "the default of a was 1, and is now gone"),
        ("(a)", "(a, *, b)", "the new argument b has no default"),
        ("(*all)", "(a=0, *all)", "the new argument a takes the first of the starred ones"),
        ("(a)", "", "was (a), and is now unstated"),
        ("uint24; or psn", "uint32; or psn", "was uint24, and is now uint32; or psn"),
        ("needs <1>", "needs <1> -o", "was needs <1>, and is now needs <1> -o"),
        ("(a)", "(a, b=1, *, c=2, **more)", None),
        ("(a, *, b=1)", "(a=0, b=1)", None),
        ("(a, /)", "(b)", None),
        ("value; may be a", "value; repeats; may be b; may be a", None),
        ("", "number", None),
    ],
)
def test_a_change_is_told_from_an_addition(old, new, fault):
    expected = ([f"name: {fault}"], []) if fault else ([], [f"name: {new}"])
    assert snapshot.compare({"name": old}, {"name": new}) == expected


def test_a_report_may_gain_keys_and_findings_and_new_words_but_nothing_else():
    finding = {"code": "a.b", "message": "So.", "frames": [1]}
    old = {"frames": 1, "findings": [finding]}

    def against(**new):
        return list(outputs.mismatches("", old, new))

    assert against(frames=1, files=[], findings=[{"code": "c.d"}, finding | {"message": "Thus.", "more": 1}]) == []
    assert against(findings=[]) == [".frames is gone", ".findings had 1 items, and now has 0"]
    assert against(frames=1, findings=[finding | {"frames": [2]}]) == [".findings[0].frames[0] was 1, and is now 2"]


def test_regenerating_adds_freely_and_drops_only_by_force(tmp_path):
    (tmp_path / "surface").mkdir()
    codes = tmp_path / "surface/findings.txt"
    codes.write_text("icrc.bad\nonce.released\n")
    (tmp_path / "check.json").write_text('{"frames": 0}')
    with pytest.raises(SystemExit, match=r"once.released is gone\s+check.json.frames was 0"):
        regenerate(tmp_path)
    assert (codes.read_text(), list(codes.parent.iterdir())) == ("icrc.bad\nonce.released\n", [codes])
    assert {"! once.released is gone", "+ loss.nak"} <= set(regenerate(tmp_path, force=True))
    codes.write_text(codes.read_text().replace("loss.nak\n", ""))
    assert regenerate(tmp_path) == ["+ loss.nak"]


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--force"]):
        sys.exit(__doc__)
    sys.stdout.writelines(f"{line}\n" for line in regenerate(force="--force" in sys.argv))

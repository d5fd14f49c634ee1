"""Splits a capture into files, and makes the report of those files comparable with that of the whole."""

import io
import json
import re
from itertools import pairwise

import ibwire
from ibwire.analysis.analyze import Analyzer
from ibwire.capture.file_sets import FileSet, find_input_files, find_tap_files
from ibwire.capture.reader import read_records
from ibwire.capture.writer import write_records
from ibwire.cli.render.analysis import format_analysis_json
from ibwire.errors import CaptureError
from ibwire.table.cluster import Cluster
from ibwire.table.dataframes import build_schema, to_data_frame
from ibwire.table.pipeline import read_tables

from support import PCAPS


def mixture():
    """Return records of one link type with loss, a handshake, RNR NAKs, pauses, bad CRCs and a mirror that rewrites."""
    names = ["rxe-loss.pcap.gz", "rxe-rping-ipv4.pcap", "rxe-rnr-nak.pcap", "pauses.pcap", "rxe-injected-faults.pcap"]
    records, end = [], 1_700_000_000 * 10**9
    for name in [*names, "mirror.pcap"]:
        own = list(read_records(PCAPS / name))
        records += [each._replace(time_ns=each.time_ns - own[0].time_ns + end + 10**6) for each in own]
        end = records[-1].time_ns
    return records


def split(records, folder, cuts, suffixes=(".pcap", ".pcapng", ".pcap.gz")):
    """Write the records into files, cut at these indexes. As in a wrapped ring, the names are not in time order."""
    folder.mkdir(exist_ok=True)
    edges = list(pairwise([0, *sorted(cuts), len(records)]))
    paths = [folder / f"ring{(at + 2) % len(edges)}{suffixes[at % len(suffixes)]}" for at in range(len(edges))]
    for path, (start, stop) in zip(paths, edges, strict=True):
        write_records(path, records[start:stop])
    return paths


def as_file(records):
    write_records(file := io.BytesIO(), records, format="pcapng")
    return io.BytesIO(file.getvalue())


def read_each_file(files, tap, *, numbered):
    return files.map_files(read_tables, tap, numbered=numbered)


def describe_reading(inputs, read=read_each_file, *, numbered=False):
    """Return what depends on how files are read: some columns of each frame, each file's summary, and the damage."""
    facts = ["file", "number", "time_relative", "time_delta", "interface", "comment", "drop_count", "protocols"]
    schema, rows, damage = build_schema([*(f"frame.{name}" for name in facts), "bth.psn", "icrc.status"]), [], []
    files = FileSet(inputs, on_damage=damage.append)
    try:
        for table in (table for tap in files.taps for table in read(files, tap, numbered=numbered)):
            rows += to_data_frame(table, schema).rows()
    except CaptureError as error:
        damage.append(error)
    return rows, files.files, [(type(each), str(each)) for each in damage]


def as_json(report):
    return json.loads("".join(format_analysis_json(report)))


def as_if_whole(report):
    """Return a JSON report with each frame numbered through the files, and the files' names gone."""
    before, count = {}, 0
    for file in report["files"]:
        before[file["name"]], count = count, count + file["frames"]

    def renumbered(thing):
        if isinstance(thing, list):
            return list(map(renumbered, thing))
        if isinstance(thing, str):
            return re.sub(r"frame (\d+) of (\S+\w)", lambda at: f"frame {int(at[1]) + before[at[2]]}", thing)
        if not isinstance(thing, dict):
            return thing
        thing = dict(thing)
        for key in [key for key in thing if key.endswith(("file", "files"))]:
            files, frames = thing.pop(key), key.replace("file", "frame")
            if key == "files":
                thing[frames] = [before[file] + frame for file, frame in zip(files, thing[frames], strict=True)]
            else:
                thing[frames] += before[files]
        return {key: renumbered(value) for key, value in thing.items()}

    return renumbered({key: value for key, value in report.items() if key != "files"})


def analyze_within(limits, source=None, *, taps=None, scheduler=None):
    """Return what `ibwire.analyze` does, with these `Limits` in place of the usual ones."""
    files = FileSet(find_tap_files(taps) if taps else find_input_files(source))
    with Analyzer(files, cluster=Cluster(None, scheduler), limits=limits) as analyzer:
        analyzer.read()
        return analyzer.report()


def analysed(source, limits=None, **options):
    """Return the JSON report of a source, as if its files were one."""
    report = analyze_within(limits, source, **options) if limits else ibwire.analyze(source, **options)
    return as_if_whole(as_json(report))

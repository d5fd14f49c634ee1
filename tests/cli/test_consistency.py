"""What holds for every command: its flags, its help, its errors and its completion."""

import re
import shlex
import shutil
import sys
from collections import defaultdict

import click
import pytest

from ibwire import cli
from ibwire.capture import following, sniffer
from ibwire.cli import simulate

from support import PCAPS, ibwire_command, needs_program, run
from support.in_process import ibwire_in_process, output_of

CAPTURE = PCAPS / "rxe-rnr-nak.pcap"


def walk_commands(command, words=()):
    yield words, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from walk_commands(command.get_command(context, name), (*words, name))


COMMANDS = dict(walk_commands(cli.command))
every_command = pytest.mark.parametrize("words", COMMANDS, ids=lambda words: " ".join(("ibwire", *words)))
READERS = [
    "dissect {}",
    "check {}",
    "analyze {}",
    "export {} -o out.csv",
    "topology {}",
    "rewrite {} out.pcap",
    f"diff {{}} {CAPTURE}",
    "fuzz --from {} -o out.pcapng",
]
WRITERS = [
    f"export {CAPTURE} --format csv -o",
    f"topology {CAPTURE} --format text -o",
    f"rewrite {CAPTURE}",
    f"analyze {CAPTURE} --html",
    "simulate credits --duration 1us -o",
    "simulate credits --duration 1us --html",
]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def group_options_by_flag():
    found = defaultdict(list)
    for command in COMMANDS.values():
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                found[option.opts[0]].append(option)
    return found


def test_a_flag_has_one_metavar_everywhere():
    context = click.Context(cli.command)
    metavars = {
        flag: {"" if option.is_flag else option.make_metavar(context) for option in options}
        for flag, options in group_options_by_flag().items()
    }
    # A list of choices is not a name, and may differ.
    named = {flag: {each for each in found if not each.startswith("[")} for flag, found in metavars.items()}
    # A model has a number of hosts, and a report has their names.
    assert {flag: found for flag, found in named.items() if len(found) > 1} == {"--hosts": {"N", "FILE"}}
    assert not {"TEXT", "PATH", "INTEGER", "VALUE"} & set().union(*named.values())


@pytest.mark.parametrize("flag", ["-Y", "-c", "-e", "-x", "--color", "--html", "--plugin", "--udp-port"])
def test_a_shared_flag_has_one_help(flag):
    options = group_options_by_flag()[flag]
    assert len(options) > 1
    assert len({option.help for option in options}) == 1


@every_command
def test_help_is_whole_and_in_one_style(words):
    shown = output_of(*words, "--help")
    assert shown == output_of(*words, "-h")
    assert not re.search(r"\w\.\.\.$|x>=|<=x|\[default", shown.partition("\n")[2], re.MULTILINE)
    assert "--plugin" in shown
    for option in COMMANDS[words].params:
        if isinstance(option, click.Option):
            assert option.help.endswith(".")
            assert ("Repeat it" in option.help) == option.multiple, option.opts


class StartedError(Exception):
    pass


@every_command
def test_the_examples_work(words, tmp_path, monkeypatch):
    lines = re.search(r"Examples?:\n((?:    .*\n)+)", output_of(*words, "--help"))[1].splitlines()
    examples = [shlex.split(line.rpartition("| ")[2]) for line in lines if "eval" not in line]
    assert any(example[1 : len(words) + 1] == list(words) for example in examples)

    def start(*_):
        raise StartedError

    # A simulation is taken as far as its settings being accepted.
    monkeypatch.setattr(simulate, "progress_bar", start)
    # So is a capture, which would be of this machine's own interface; and following files, which has no end.
    monkeypatch.setattr(sniffer, "_start", start)
    monkeypatch.setattr(shutil, "which", lambda name, which=shutil.which, **_: which(name) or name)
    monkeypatch.setattr(following, "Follower", start)
    (tmp_path / "my_parser.py").write_text("def parse(frame): pass")
    (tmp_path / "parser").symlink_to(shutil.which("true"))
    source = {"topology": "ibsim-irregular-diags.pcap.gz", "analyze": "rxe-remote-access-error.pcap"}
    for _, name, *rest in examples:
        for word in rest[:1] if name == "rewrite" else rest:
            if word.endswith(".pcap"):
                shutil.copy(PCAPS / source.get(name, CAPTURE.name), word.rpartition("=")[2])
        if name == "simulate" or "-i" in rest or (name == "watch" and "-" not in rest):
            with pytest.raises(StartedError):
                ibwire_in_process(name, *rest)
        elif name == "view":
            assert "view needs a terminal" in ibwire_in_process(name, *rest).stderr
        else:
            piped = "0x0000:  010d 521b f9c9" if name == "decode" else CAPTURE.read_bytes()
            # A target runs in a fork, which is not safe among the threads of this process.
            ibwire = ibwire_command if "--target" in rest else ibwire_in_process
            done = ibwire(name, *rest, *["--cases", "3"] * (name == "fuzz"), input=piped)
            assert done.returncode == 0 or (done.returncode, name) == (1, "analyze"), (rest, done.stderr)


@pytest.mark.parametrize("line", READERS)
def test_input_that_cannot_be_read_is_named(line):
    done = ibwire_in_process(*line.format("gone.pcap").split())
    assert (done.returncode, done.stderr) == (2, "ibwire: gone.pcap: cannot read: No such file or directory\n")
    done = ibwire_in_process(*line.format("-").split(), input="This is no capture, nor is it hex.")
    assert done.returncode == 2
    assert re.fullmatch(r"ibwire: standard input: .*\n", done.stderr)


@pytest.mark.parametrize("line", WRITERS)
@pytest.mark.parametrize(("name", "cause"), [("no/out", "No such file or directory"), (".", "Is a directory")])
def test_output_that_cannot_be_written_is_named(line, name, cause):
    done = ibwire_in_process(*line.split(), name)
    assert (done.returncode, done.stderr) == (2, f"ibwire: {name}: cannot write: {cause}\n")


@every_command
def test_every_command_refuses_a_flag_in_the_same_words(words):
    done = ibwire_in_process(*words, "--hlep")
    advice = f"Try '{' '.join(('ibwire', *words))} --help'."
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"ibwire: no option is called '--hlep'; did you mean --help?\n{advice}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("analyse", "no command is called 'analyse'; did you mean analyze?"),
        ("simulate credit", "no scenario is called 'credit'; did you mean credits?"),
        ("diff a", "B is missing"),
        ("topology", "FILE is missing"),
        ("export a", "-o is missing"),
        ("export a -o b", "-o: the name must end in .parquet, .csv or .jsonl, or give --format"),
        ("dissect -c", "option '-c' requires an argument"),
        ("dissect -c 0 a", "-c: '0' is below 1"),
        ("dissect -c x a", "-c: 'x' is not a whole number"),
        ("diff a a b\x07", r"got unexpected extra argument (b\x07)"),
        ("decode --udp-port 65536", "--udp-port: '65536' is not between 0 and 65535"),
        ("decode --link-rate x", "--link-rate: 'x' is not a link rate; write it like 400G or 2.5Gb/s"),
        ("simulate pfc --link-rate x", "--link-rate: 'x' is not a link rate; write it like 400G or 2.5Gb/s"),
        ("fuzz --timeout 5", "--timeout: '5' is not a time; write it like 500us or 2ms"),
        ("simulate pfc --timeout 5", "--timeout: '5' is not a time; write it like 500us or 2ms"),
        ("simulate pfc --html -", "--html: this cannot go to standard output; name a file"),
        ("fuzz -o -", "-o: this cannot go to standard output; name a file"),
        ("fields --json --markdown", "choose one of --json and --markdown"),
    ],
)
def test_wrong_usage_has_the_form_of_other_errors(line, message, tmp_path):
    done = ibwire_in_process(*line.split())
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert re.fullmatch(rf"ibwire: {re.escape(message)}\nTry 'ibwire[a-z ]* --help'\.\n", done.stderr)


@pytest.mark.parametrize(
    "line", [f"rewrite {CAPTURE} -", "simulate pfc -o -", f"topology {CAPTURE} --format png"], ids=lambda line: line[:7]
)
def test_bytes_are_kept_off_a_terminal(line, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ibwire", *line.split()])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli._run() == 2
    assert "is not text: redirect it, or name a file\n" in capsys.readouterr().err


def complete(line):
    """Return the words that bash is offered for a Tab at the end of the line."""
    place = len(line.split(" "))
    asked = {"_IBWIRE_COMPLETE": "bash_complete", "COMP_WORDS": f"ibwire {line}", "COMP_CWORD": str(place)}
    done = ibwire_in_process(env=asked)
    assert (done.returncode, done.stderr) == (0, "")
    return ["FILE" if each.startswith("file,") else each.removeprefix("plain,") for each in done.stdout.split()]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("d", "dissect decode diff"),
        ("--v", "--version"),
        ("simulate c", "credits compare"),
        ("simulate pfc --x", "--xoff --xon"),
        ("simulate reservation --protocol l", "lossless"),
        ("check --color a", "auto always"),
        ("dissect ", "FILE"),
        ("topology a.pcap -o ", "FILE"),
        ("simulate pfc --html ", "FILE"),
        ("dissect -e bth.ps", "bth.psn"),
        ("export a.pcap -e reth.r", "reth.r_key"),
        ("dissect -e infiniband.bth.destq", "infiniband.bth.destqp"),
        ("rewrite --set bth.ps", "bth.psn="),
        ("diff --ignore ru", "run"),
        ("fields xrcet", "xrceth xrceth.reserved xrceth.srq"),
        ("decode --link infini", "infiniband"),
        ("fuzz --list --mutator bad-cr", "bad-crc"),
        ("nothing x", ""),
    ],
)
def test_tab_completes_commands_flags_and_values(line, words):
    assert complete(line) == words.split()


def test_completion_runs_no_plugin(tmp_path):
    (tmp_path / "mine.py").write_text("open('ran', 'w').close()")
    assert complete("dissect --plugin mine.py --js") == ["--json"]
    assert not (tmp_path / "ran").exists()


def test_completion_for_an_unknown_shell_says_which_there_are():
    done = ibwire_in_process(env={"_IBWIRE_COMPLETE": "csh_source"})
    assert (done.returncode, "bash_source, zsh_source, fish_source" in done.stderr) == (2, True)


@needs_program("bash")
def test_completion_in_bash(tmp_path):
    (tmp_path / "ibwire").write_text(f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -m ibwire\n")
    (tmp_path / "ibwire").chmod(0o755)
    script = ibwire_in_process(env={"_IBWIRE_COMPLETE": "bash_source"}).stdout
    script += 'COMP_WORDS=(ibwire dissect -e bth.ps) COMP_CWORD=3; _ibwire_completion ./ibwire; echo "${COMPREPLY[@]}"'
    assert run("bash", "-c", script) == "bth.psn\n"


def test_listing_the_commands_imports_none():
    script = "import sys; from ibwire import cli; cli._run(); print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", script, "--help").split())
    assert "ibwire.cli" in loaded
    assert not loaded & {"numpy", "click.shell_completion", *(f"ibwire.cli.{name}" for name in cli._COMMANDS)}

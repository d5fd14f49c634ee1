"""Run bench.py under Icarus Verilog, and print each test's result. The arguments are Verilog macros to define."""

import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from cocotb_tools.runner import get_runner

with TemporaryDirectory() as folder:
    runner, log, results = get_runner("icarus"), Path(folder, "log"), Path(folder, "results.xml")
    common = {"hdl_toplevel": "append_icrc", "build_dir": folder}
    runner.build(sources=[Path(__file__).with_name("append_icrc.v")], defines=dict.fromkeys(sys.argv[1:], 1), **common)
    runner.log.disabled = True
    with suppress(SystemExit, RuntimeError):  # the results say what failed
        runner.test("bench", seed=1, results_xml=str(results), log_file=log, **common)
    tests = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    if not tests:
        sys.exit(log.read_text())

failures = [test.find("failure") if test.find("error") is None else test.find("error") for test in tests]
for test, failure in zip(tests, failures, strict=True):
    print("PASS" if failure is None else "FAIL", test.get("name"))
    if failure is not None:
        print(textwrap.fill(failure.get("message", "").partition("\n")[0], 100))
sys.exit(any(failure is not None for failure in failures))

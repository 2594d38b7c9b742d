"""JUnit XML, which most CI systems show as test results."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from samebits.inputs.protection import write_report
from samebits.reports.checks import Checked, checks, model_of
from samebits.reports.failing import FailOn

_ELEMENTS = {"failed": "failure", "unknown": "error", "skipped": "skipped"}


def write_junit(result: Checked, file: Path | str, fail_on: FailOn = None) -> None:
    """One test case for each check. One that could not be made is an error, and never a pass."""
    found, model = checks(result, fail_on), model_of(result)
    counts = Counter(each.outcome for each in found)
    totals = {"tests": len(found), "failures": counts["failed"], "errors": counts["unknown"]}
    root = ElementTree.Element("testsuites", {"name": "samebits", **{key: str(each) for key, each in totals.items()}})
    suite = ElementTree.SubElement(root, "testsuite", root.attrib, name=model, skipped=str(counts["skipped"]))
    for check in found:
        case = ElementTree.SubElement(suite, "testcase", classname=model, name=f"{check.rule}: {check.subject}")
        if element := _ELEMENTS.get(check.outcome):
            ElementTree.SubElement(case, element, message=check.message).text = check.message
        else:
            ElementTree.SubElement(case, "system-out").text = check.message
    ElementTree.indent(root)
    write_report(file, ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")

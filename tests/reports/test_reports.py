import json
import re
from pathlib import Path

import jsonschema
import pytest
import torch

import samebits as sb
from samebits import reports
from samebits.reports.terminal import Terminal

SCHEMA = json.loads((Path(reports.__file__).parent / "report.schema.json").read_text())
HOSTILE = "<script>alert(1)</script> [red]$\\bad$ \x1b[2J"


@pytest.fixture(scope="module")
def audit(classifier, images):
    served = sb.Backend.from_callable(lambda x: classifier(x.repeat(16, 1, 1, 1))[: len(x)], HOSTILE)
    return sb.audit(classifier, images[:3], ["openblas", served])


def test_json_is_strict_and_follows_its_schema(audit, mlp, x, tmp_path):
    broken = sb.compare(mlp, x, ["eager", sb.Backend.from_callable(lambda x: mlp(x) * torch.nan)])
    for result in (audit, audit.comparison, audit.comparison.pairs[0], audit.searches[0], broken):
        sb.write_json(result, tmp_path / "r.json")
        written = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
        jsonschema.validate(written, SCHEMA)
        assert written == result.to_dict()
    sb.write_html(broken, tmp_path / "r.html")
    assert "NaN or infinity" in (tmp_path / "r.html").read_text()


def test_the_page_is_self_contained_and_names_stay_text(audit, tmp_path):
    sb.write_html(audit, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert ("<script" in page, "&lt;script&gt;" in page) == (False, True)
    plots, pictures = 3, 3 * len(audit.chimeras)
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * (plots + pictures)


def test_the_terminal_shows_names_as_text(audit, capsys):
    Terminal().comparison(audit.comparison)
    printed = capsys.readouterr().out
    assert ("\x1b" in printed, "[red]" in printed) == (False, True)

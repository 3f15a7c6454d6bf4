"""The manual's code runs, and it documents all that is exported."""

import inspect
import os
import re
from pathlib import Path

import pytest
import torch
import transformers

import spectp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, tmp_path):
    text = page.read_text()
    code = compile(
        "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), str(page), "exec"
    )
    assert spectp.hf.Trainer and transformers.GPT2LMHeadModel  # imported once, before the forks

    def run():
        os.chdir(tmp_path)
        torch.manual_seed(torch.distributed.get_rank())  # under torchrun, the seeds differ
        with spectp.record_collectives() as records:
            exec(code, {"__name__": "manual"})
        return len(records)

    counts = spectp.spawn(run, 4 if "<!-- ranks: 4 -->" in text else 2, timeout=300)
    assert len(set(counts)) == 1


def test_every_export_has_a_docstring_and_a_row_in_the_reference():
    rows = [line for line in (ROOT / "docs" / "api.md").read_text().splitlines() if line[:1] == "|"]
    words = set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", " ".join(rows)))))
    packages = [getattr(spectp, name) for name in spectp.__all__]
    for package in (spectp, *filter(inspect.ismodule, packages)):
        assert set(package.__all__) <= words
        for name in package.__all__:
            text = (value := getattr(package, name)).__doc__  # a class inherits none
            assert text and not text.startswith(f"{name}("), value  # as a dataclass makes up


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
            target = page.parent / (file or page.name)
            assert target.exists() and (not heading or heading in headings(target)), (page, file)

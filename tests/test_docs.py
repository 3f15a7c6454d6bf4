"""The manual's code runs, and it documents all that is exported."""

import os
import re
from pathlib import Path

import pytest
import transformers

import spectp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
        with spectp.record_collectives() as records:
            exec(code, {"__name__": "manual"})
        return len(records)

    counts = spectp.spawn(run, 4 if "<!-- ranks: 4 -->" in text else 2, timeout=300)
    assert len(set(counts)) == 1


def test_every_export_is_in_the_reference():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    for package in (
        spectp,
        spectp.zero,
        spectp.checkpoint,
        spectp.hf,
        spectp.layers,
        spectp.lightning,
        spectp.testing,
    ):
        assert set(package.__all__) <= words


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\(([^)#:]+)[)#]", prose):
            assert (page.parent / target).exists(), f"{page.name}: {target}"

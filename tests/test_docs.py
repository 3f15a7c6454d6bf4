"""The manual's code runs, and every public name has a docstring in torch's form."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import spectp
from spectp.checkpoint.saving import PendingSave
from spectp.launcher.remote import Remote

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TUTORIALS = {
    "large-model": ["holds 179 MB", "The sky is blue", "ok: on 2 ranks"],
    "fine-tuning": ["\nMy name is Shard.\n"],
    "long-context": ["holds 25%", "step 10: loss 3.", "1024 of the tokens", "Qwen3MoeForCausalLM"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    code = compile("\n".join(blocks(page, "python")), str(page), "exec")
    assert spectp.hf.Trainer and transformers.GPT2LMHeadModel  # imported once, before the forks

    def run():
        os.chdir(tmp_path)
        torch.manual_seed(torch.distributed.get_rank())  # under torchrun, the seeds differ
        with spectp.record_collectives() as records:
            exec(code, {"__name__": "manual"})
        return len(records)

    ranks = 4 if re.search("<!-- ranks: 4 -->|--nproc-per-node 4", page.read_text()) else 2
    assert len(set(spectp.spawn(run, ranks, timeout=300))) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_runs_from_start_to_end(name, tmp_path):
    page = ROOT / "docs" / "tutorials" / f"{name}.md"
    script = re.search(r"Save \w+ as `(.*?)`", page.read_text())[1]
    (tmp_path / script).write_text("\n".join(blocks(page, "python")))
    done = subprocess.run(
        ["bash", "-ec", "\n".join(blocks(page, "sh"))],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(expected in done.stdout for expected in TUTORIALS[name]), done.stdout


def is_ours(kind):
    return kind.__module__.startswith("spectp.")


def own_members(kind):
    """Its public methods and properties, less those that override another library's."""
    for name in dir(kind):
        holders = [base for base in kind.__mro__ if name in vars(base)]
        if not name.startswith("_") and holders and all(map(is_ours, holders)):
            member = getattr(kind, name)
            if inspect.isroutine(member) or isinstance(member, property):
                yield f"{kind.__name__}.{name}", member


def public_objects():
    packages = [spectp, *filter(inspect.ismodule, map(vars(spectp).get, spectp.__all__))]
    exports = {name: getattr(one, name) for one in packages for name in one.__all__}
    for name, value in exports.items():
        if not inspect.ismodule(value):
            yield name, value
    for kind in (*filter(inspect.isclass, exports.values()), Remote, PendingSave):
        yield from own_members(kind)


def documented_signature(value):
    """A class without a constructor of its own refers to its base class for the arguments."""
    if not inspect.isclass(value):
        return inspect.signature(value) if inspect.isroutine(value) else inspect.Signature()
    own = [vars(value).get(name) for name in ("__new__", "__init__")]
    constructor = next(filter(inspect.isroutine, own), None)
    is_ours = constructor is not None and not hasattr(value, "__members__")  # not an enum's
    return inspect.signature(constructor if is_ours else lambda: None)


def problems_of(name, value):
    text = inspect.cleandoc(value.__doc__ or "")  # a class inherits none
    if ":meta private:" in text:
        return
    summary = text.partition("\n\n")[0]
    if not summary.endswith(".") or "\n" in summary:
        yield f"{name} does not begin with a summary of one line"
    signature = documented_signature(value)
    wanted = signature.parameters.keys() - {"self", "cls"}
    section = re.search(r"^Args:\n((?: .*\n?)*)", text, re.MULTILINE)
    listed = set(re.findall(r"^    (\w+):", section[1] if section else "", re.MULTILINE))
    if listed != wanted and (wanted or not inspect.isclass(value)):
        yield f"{name} lists the arguments {sorted(listed)}, but has {sorted(wanted)}"
    has_result = signature.return_annotation not in (None, "None", signature.empty)
    is_described = re.search(r"\A(Returns) |^(Returns|Yields):", text, re.MULTILINE)
    if inspect.isroutine(value) and has_result and not is_described:
        yield f"{name} does not say what it returns"


def test_every_public_name_has_a_docstring_with_its_arguments_and_result():
    found = dict(public_objects())
    assert {"init_module", "ProcessGroup.rank", "ShardedModel.no_sync", "Strategy"} <= found.keys()
    assert [problem for pair in found.items() for problem in problems_of(*pair)] == []


def test_an_incomplete_docstring_is_noticed():
    def scale(x: int, factor: int) -> int:
        """Scales a number.

        Args:
            x: The number.
        """

    assert len(list(problems_of("scale", scale))) == 2


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_links_outside_the_site_lead_somewhere():
    """`make docs` checks those of the manual."""
    for page in ROOT.glob("*.md"):
        for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists() and (not heading or heading in headings(target)), (page, file)


def test_the_architecture_page_names_only_files_that_exist():
    named = re.findall(r"`(\w+(?:/\w+)*(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    homes = ROOT / "spectp", ROOT / "spectp" / "comm"
    assert len(named) > 50
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []

"""`make install-check`: installs spectp outside the checkout, and uses it with each extra alone."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote

ROOT = Path(__file__).parents[1].resolve()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATE = f"spectp generate {MODEL} --max-new-tokens 3"
TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
# For each extra: what needs it, and so must name it while it is missing.
USES = {
    "transformers": [GENERATE.split(), ["python", "-c", "import spectp; spectp.hf.Trainer"]],
    "lightning": [["python", "-c", "import spectp; spectp.lightning.Strategy(tp_degree=1)"]],
    "torchao": [f"{GENERATE} --quantize int8".split()],
    "bitsandbytes": [f"{GENERATE} --quantize nf4".split()],
    "trl": [f"spectp plan {MODEL} --lora 4".split()],
    "diffusers": ["spectp plan unet".split()],
}
UNET = '{"_class_name": "UNet2DModel", "_diffusers_version": "0.40.0", "sample_size": 8}'


def main(folder, torch):
    os.chdir(folder)
    environment = os.environ | {"PATH": f"{folder}/env/bin:{os.environ['PATH']}", "PYTHONPATH": ""}

    def run(*words, fails=False):
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        assert bool(done.returncode) == fails, f"{words}:\n{done.stdout}\n{done.stderr}"
        return done.stdout + done.stderr * fails

    def script(page):
        code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
        Path("script.py").write_text(code)
        run(*TORCHRUN.split(), "script.py")

    Path("unet").mkdir(), Path("unet/config.json").write_text(UNET)
    run(sys.executable, "-m", "venv", "env")
    run("git", "clone", "--quiet", ROOT, "source")
    run("pip", "wheel", "--no-deps", "./source")
    run("pip", "install", torch, *Path().glob("spectp-*.whl"))
    script("docs/any-model.md")
    print("ok: the wheel, with no extra", flush=True)
    for extra, uses in USES.items():
        before = set(run("pip", "freeze").splitlines())
        (line,) = {re.search(r"pip install '(.*?)'", run(*use, fails=True))[1] for use in uses}
        assert line == f"spectp[{extra}]"
        run("pip", "install", torch, line)
        for use in uses:
            run(*use)
        if extra == "transformers":  # which the others' uses need too
            script("README.md")
        else:
            added = set(run("pip", "freeze").splitlines()) - before
            run("pip", "uninstall", "--yes", *(re.split("[= ]", one)[0] for one in added))
            run("pip", "install", *(one for one in before if "==" in one and "+" not in one))
        print(f"ok: {extra}", flush=True)
    run("pip", "uninstall", "--yes", "spectp")
    run("pip", "install", torch, f"spectp[transformers] @ git+file://localhost{quote(str(ROOT))}")
    script("README.md"), run(*GENERATE.split())
    print("ok: from a git URL")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(name, sys.argv[1])

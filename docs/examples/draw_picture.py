"""Makes a picture with a diffusion pipeline on 2 ranks, and the same one in one process.

Without --model, the pipeline is a tiny one with random weights, so its picture is noise.
"""

import argparse
import tempfile
from pathlib import Path

import diffusers
import numpy
import torch

import spectp


def save_tiny_pipeline(folder):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2}
    transformer = diffusers.DiTTransformer2DModel(sample_size=32, out_channels=4, **sizes)
    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler()).save_pretrained(folder)


def draw(load, name, wish, steps):
    pipeline = load(name)
    options = {"num_inference_steps": steps, "output_type": "np"}
    return pipeline(wish, generator=torch.Generator().manual_seed(0), **options).images


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    parser.add_argument("--model", help="a text-to-image pipeline: a hub name or a folder")
    parser.add_argument("--prompt", default="a lighthouse at dawn")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            save_tiny_pipeline(folder)
        job = options.model or folder, options.prompt if options.model else [7], options.steps
        split = spectp.spawn(draw, 2, spectp.hf.from_pretrained, *job)[0]
        whole = draw(diffusers.DiffusionPipeline.from_pretrained, *job)
    diffusers.DiffusionPipeline.numpy_to_pil(split)[0].save(options.picture)
    difference = numpy.abs(split - whole).max()
    print(f"wrote {options.picture}; it is within {difference:.1e} of one process's")


if __name__ == "__main__":
    main()

"""Runs the code of plots.md, and saves each block's figure under the name of the image that follows it."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

docs = Path(__file__).parents[1]
page, namespace = (docs / "plots.md").read_text(encoding="utf-8"), {}
for code, image in re.findall(r"```python\n(.*?)```\s*(?:!\[[^]]*\]\(([^)]*)\))?", page, re.DOTALL):
    exec(code, namespace)
    if image:
        plt.savefig(docs / image, dpi=90)
        plt.close()
        # A palette makes the file several times smaller.
        Image.open(docs / image).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
            docs / image, optimize=True
        )

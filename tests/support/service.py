"""A base directory, small workflows and an HTTP caller for the tests of `warm-up` and `serve`."""

import base64
import io
import json
import urllib.error
import urllib.request

from PIL import Image

from qwen_fast.tools.checkout import ROOT
from qwen_fast.tools.seeded import write_vae_file
from qwen_fast.tools.server.workflow import Workflow

ENDLESS = 10_000  # steps
# The stock loader takes only full-width files. Without a card nothing of ours compiles, so a node stands in for that.
NODES = f"""
__path__ = [{str(ROOT)!r}]
import triton
import triton.language as tl

from .tools.seeded import seeded_conditioning, seeded_model


@triton.jit
def fill(out):
    tl.store(out, 1.0)


class NarrowModel:
    INPUT_TYPES = classmethod(lambda _: {{"required": {{"unet_name": ("STRING",)}}}})
    RETURN_TYPES, FUNCTION = ("MODEL", "CONDITIONING"), "load"

    def load(self, unet_name):
        source = triton.compiler.ASTSource(fill, {{"out": "*fp32"}})
        triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 89, 32))
        return seeded_model(1, 1, context_dim=64), seeded_conditioning(6, context_dim=64)


NODE_CLASS_MAPPINGS = {{"NarrowModel": NarrowModel}}
"""


def lay_out(base):
    """Returns a workflow's file, which has its picture beside it."""
    (base / "custom_nodes" / "narrow").mkdir(parents=True)
    (base / "custom_nodes" / "narrow" / "__init__.py").write_text(NODES, encoding="utf-8")
    (base / "custom_nodes" / "ComfyUI-Qwen-Fast").symlink_to(ROOT)
    write_vae_file(base / "models" / "vae" / "vae.safetensors", width=16)
    (base / "photo.png").write_bytes(picture(0))
    (base / "edit.json").write_text(json.dumps(edit()), encoding="utf-16")
    return base / "edit.json"


def picture(red):
    file = io.BytesIO()
    Image.new("RGB", (32, 32), (red, 90, 200)).save(file, "PNG")
    return file.getvalue()


def edit(steps=2, model="narrow"):
    """It saves `photo.png` as it came, and as sampled."""
    flow = Workflow()
    photo = flow.add("photo", "LoadImage", image="photo.png")
    vae = flow.add("vae", "VAELoader", vae_name="vae.safetensors")
    start = flow.add("encode", "VAEEncode", pixels=photo, vae=vae)
    text = dict.fromkeys(("positive", "negative"), ("model", 1))
    latent = flow.sample(
        flow.add("model", "NarrowModel", unet_name=model), latent_image=start, steps=steps, denoise=0.5, **text
    )
    flow.add(
        "sampled", "SaveImage", images=flow.add("decode", "VAEDecode", samples=latent, vae=vae), filename_prefix="a"
    )
    flow.add("copy", "PreviewImage", images=photo)
    return flow


def request(workflow, red=0):
    return {"prompt": workflow, "images": {"photo.png": base64.b64encode(picture(red)).decode()}}


def call(url, body=None, kind="application/json"):
    """The answer's code and JSON."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(urllib.request.Request(url, data, {"Content-Type": kind}), timeout=240) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as refusal:
        return refusal.code, json.load(refusal)


def pixels(answer, node):
    (image,) = answer["outputs"][node]["images"]
    return Image.open(io.BytesIO(base64.b64decode(image["data"]))).tobytes()

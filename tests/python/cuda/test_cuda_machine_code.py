"""No compiled kernel touches its sums before the tensor cores have finished them, whatever its epilogue.

The source waits first, but NVIDIA's assembler can move an instruction up past the wait (see codegen/common.cuh).
"""

import json

import numpy as np
import onnx
import pytest

import ingot
import machine_code
from small_models import model_bytes
from tactics import prefer

pytestmark = pytest.mark.skipif(not machine_code.find_disassembler(), reason="needs Triton's nvdisasm")

CONV = ("[1, 48, 40, 72]", (45, 48, 3, 3), "p = Conv<pads=[1,1,1,1]>(x, w)")
CLIP_CONV = (
    "[1, 96, 3, 40, 72]",
    (45, 96, 3, 3, 3),
    "c = Conv<pads=[0,1,1,0,1,1]>(x, w)  time = Constant<value_ints=[2]>()  p = Squeeze(c, time)",
)
MATMUL = ("[1, 1, 200, 136]", (136, 45), "p = MatMul(x, w)")
ATTENTION = ("[1, 1, 200, 256]", (1,), "p = Attention(x, x, x)")
TILED = "cuda.hopper_product"
KERNELS = {
    f"{TILED} height=8 width=16 columns=64 cooperative=1 halo=1 resident=1": CONV,
    f"{TILED} height=8 width=16 columns=64 halo=1 cluster=2": CONV,
    f"{TILED} height=16 width=8 columns=64 halo=1": CLIP_CONV,
    f"{TILED} width=128 columns=64": MATMUL,
    f"{TILED} width=64 columns=64 consumers=1 splits=2": MATMUL,
    "cuda.hopper_narrow_conv slice=48 workers=2": CONV,
    "cuda.hopper_few_rows columns=48 splits=1 groups=1": MATMUL,
    "cuda.hopper_few_rows columns=64 splits=2 groups=2": MATMUL,
    "cuda.hopper_attention workers=3 keys=128": ("[1, 1, 200, 64]", *ATTENTION[1:]),
    "cuda.hopper_attention workers=2 keys=112": ("[1, 1, 200, 104]", *ATTENTION[1:]),
    "cuda.hopper_attention workers=4 keys=64": ("[1, 1, 200, 40]", *ATTENTION[1:]),
    "cuda.hopper_wide_attention cluster=1": ATTENTION,
}
# The first operation on each sum. With 45 columns, or transposed, they are stored one by one.
EPILOGUES = {
    "store": "y = Identity(p)",
    "transpose": "y = Transpose<perm=[0,3,1,2]>(p)",
    "round": "h = Cast<to=NARROW>(p)  f = Cast<to=1>(h)  y = Sin(f)",
    "relu": "y = Relu(p)",
    "negate": "y = Neg(p)",
    "square": "y = Mul(p, p)",
    "floor": "y = Floor(p)",
    "silu": "s = Sigmoid(p)  y = Mul(p, s)",
}


def each_case():
    for choice in KERNELS:
        for name in EPILOGUES:
            for precision in ("fp16", "bf16"):
                quick = precision == "fp16" and name == "store"
                yield pytest.param(choice, name, precision, marks=() if quick else pytest.mark.full)


def test_the_search_follows_loops_and_waits():
    listing = """
    .L_x_0:
    /*0000*/ HGMMA.64x8x16.F32 R24, gdesc[UR4], R24, gsb0 ;
    /*0010*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
    /*0020*/ @P0 BRA `(.L_x_0) ;
    /*0030*/ FADD R0, R27, R28 ;
    /*0040*/ FADD R1, R23, R28 ;
    /*0050*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
    /*0060*/ FADD R2, R24, R25 ;
    /*0070*/ EXIT ;"""
    assert machine_code.early_uses(listing) == ["FADD R0, R27, R28"]


@pytest.mark.parametrize(("choice", "epilogue", "precision"), list(each_case()))
def test_sums_are_read_only_after_the_wait(choice, epilogue, precision, monkeypatch):
    declared, weights_shape, product = KERNELS[choice]
    finish = EPILOGUES[epilogue].replace("NARROW", "10" if precision == "fp16" else "16")
    if epilogue in ("round", "floor") and "Attention" not in product:
        # A model's first product stays in fp32 if it feeds a sine or a rounding, so a layer comes before this one.
        product = "e = MatMul(x, v)  a = Relu(e)  " + product.replace("(x, w)", "(a, w)")
    model = onnx.load_from_string(model_bytes(f"(float{declared} x) => (float[] y) {{ {product}  {finish} }}"))
    model.opset_import[0].version = 23
    for name, shape in ("w", weights_shape), ("v", json.loads(declared)[-1:] * 2):
        weights = np.random.default_rng(0).standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    prefer(choice, monkeypatch)
    options = {"device": "cuda", "arch": "sm_90", "precision": precision, "io_type": precision}
    engine = ingot.build(model.SerializeToString(), **options)
    products = [step for step in engine.describe()["steps"] if step["primitive"] in ("conv", "matmul", "attention")]
    assert products[-1]["tactic"] == choice.split()[0]
    listings = [machine_code.disassemble(code) for code in machine_code.modules(engine.to_bytes()) if b"sm90_" in code]
    assert listings and all("HGMMA" in listing for listing in listings)
    assert not [use for listing in listings for use in machine_code.early_uses(listing)]

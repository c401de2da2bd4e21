import numpy as np
import pytest

from planner.ir.dtypes import BITS, canonical_dtype
from planner.support.errors import InputError


@pytest.mark.parametrize(
    ("bits", "spellings"),
    [
        (1, "jnp.int1 uint1 torch.bit s1"),
        (2, "INT2 u2 torch.quint2x4"),
        (3, "torch.uint3 torch.int3"),
        (6, "FLOAT6E2M3 FLOAT6E3M2 tensor(float6e2m3) f6E3M2FN"),
        (8, "float8_e5m3fnu f8E4M3B11FNUZ float8_e2m5 torch.bits4x2 torch.bits1x8 torch.float4_e2m1fn_x2"),
        (32, "ml_dtypes.bcomplex32 jnp.uint"),
        (4, "int4 UINT4 torch.int4 s4 FLOAT4E2M1 jnp.float4_e2m1fn nf4"),
        (8, "bool bool_ BOOL pred torch.uint8 paddle.int8 FLOAT8E4M3FN float8_e5m2 torch.float8_e4m3fnuz"),
        (16, "half FP16 torch.bfloat16 BF16 tensor(float16) TensorProto.BFLOAT16 VarDesc.VarType.FP16 short"),
        (32, "float FLOAT f32 np.float32 paddle.float32 DataType.FLOAT32 tensor(float) jax.numpy.int32"),
        (64, "double DOUBLE torch.long Int64 complex64 torch.cfloat"),
        (128, "complex128 torch.cdouble"),
    ],
)
def test_every_frameworks_spelling_has_its_width(bits, spellings):
    assert {name: BITS[canonical_dtype(name)] for name in spellings.split()} == dict.fromkeys(spellings.split(), bits)


def test_widths_agree_with_numpy():
    dtypes = [np.dtype(code) for code in np.typecodes["AllInteger"] + "?efdFD"]
    assert [BITS[canonical_dtype(dtype.name)] for dtype in dtypes] == [8 * dtype.itemsize for dtype in dtypes]


def test_widths_agree_with_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    kinds = [kind for kind in vars(ml_dtypes).values() if isinstance(kind, type) and issubclass(kind, np.generic)]
    assert len(kinds) > 10
    for kind in kinds:
        name = kind.__name__
        info = ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo
        assert BITS[canonical_dtype(name)] == (8 * np.dtype(kind).itemsize if "complex" in name else info(kind).bits)


def test_widths_round_up_to_those_of_pytorch():
    torch = pytest.importorskip("torch")
    sizes = {name: dtype.itemsize for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
    assert {name: -(-BITS[canonical_dtype(f"torch.{name}")] // 8) for name in sizes} == sizes


def test_onnx_types_are_those_that_onnx_makes_arrays_of():
    onnx = pytest.importorskip("onnx", minversion="1.19")
    elements = {name: code for name, code in onnx.TensorProto.DataType.items() if name not in ("UNDEFINED", "STRING")}
    expected = {name: onnx.helper.tensor_dtype_to_np_dtype(code).name for name, code in elements.items()}
    assert {name: canonical_dtype(name) for name in elements} == expected


@pytest.mark.parametrize("name", ["float8_e4m4fn", "int33", "float23"])
def test_name_whose_bits_do_not_add_up_is_refused(name):
    with pytest.raises(InputError, match="unknown dtype"):
        canonical_dtype(name)


@pytest.mark.parametrize(("name", "hint"), [("flaot32", 'Did you mean "float32"'), ("zzz", 'size with "bytes"')])
def test_unknown_dtype_gets_a_suggestion(name, hint):
    with pytest.raises(InputError, match=hint):
        canonical_dtype(name)

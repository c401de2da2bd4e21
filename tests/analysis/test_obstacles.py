import planner
from tests.builders import document


def remedies(dtype, **options):
    values = dict.fromkeys(("w", "dw"), f"{dtype}[100, 100]")
    graph = document(["y = matmul x w"], ["dw = matmul x dy"]) | {"parameters": ["w"], "gradients": ["dw"]}
    graph["values"] |= values
    found = planner.explain(planner.load(graph), **options).to_json()["obstacles"]
    return {obstacle["kind"]: obstacle["remedy"] for obstacle in found}


def test_advice_that_is_already_followed_is_left_out():
    plain, lean = remedies("float32", optimizer="adamw"), remedies("bfloat16", optimizer="adamw-8bit")
    assert plain["parameters"] == "Keep them in bfloat16, quantize frozen ones, or shard them (FSDP)."
    assert lean["parameters"] == "Quantize frozen ones, or shard them (FSDP)."
    assert "8-bit" in plain["optimizer state"]
    assert "8-bit" not in lean["optimizer state"]

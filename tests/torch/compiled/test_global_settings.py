"""A rerun gives what the first run gave, whatever has been set between forward and backward."""

import contextlib
import shutil

import pytest

import planner
from tests.torch.training import assert_identical, nn, quick, torch, unplanned

needs_compiler = pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="needs a C++ compiler")
plain = contextlib.nullcontext


@contextlib.contextmanager
def setting(write, inside, outside):
    write(inside)
    try:
        yield
    finally:
        write(outside)


def default_dtype(dtype):
    return lambda: setting(torch.set_default_dtype, dtype, torch.float32)


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


def without_mkldnn():
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


class Positional(nn.Module):
    """Its noise, its quotients and its comparison are in the default dtype."""

    def __init__(self, depth=3, noise_dtype=None):
        super().__init__()
        self.noise_dtype = noise_dtype
        self.layers = nn.ModuleList(nn.Conv1d(16, 16, 3, padding=1) for _ in range(depth))

    def features(self, x):
        for at, layer in enumerate(self.layers):
            positions = torch.arange(x.numel()).view(x.shape) + at
            noise = torch.randn(x.shape, dtype=self.noise_dtype)
            x = (layer(x) * (positions / 7).sin() + noise * (positions > 1000.5)).sin()
        return x

    def forward(self, x):
        return self.features(x).square().mean()


class WithFeatures(Positional):
    def forward(self, x):
        features = self.features(x)
        return features.square().mean(), features


def gradients(backend, in_forward, in_backward, dtype=torch.float32, make=Positional):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, x = make().to(dtype), torch.randn(8, 16, 64, dtype=dtype)
    with in_forward():
        outputs = torch.compile(model, backend=backend)(x)
    loss = outputs if torch.is_tensor(outputs) else outputs[0] + outputs[1].mean()
    with in_backward():
        loss.backward()
    return [weight.grad for weight in model.parameters()]


CASES = {
    "float64 in forward": (default_dtype(torch.float64), plain, torch.float64),
    "bfloat16 in forward": (default_dtype(torch.bfloat16), plain, torch.bfloat16),
    "float64 in backward": (plain, default_dtype(torch.float64)),
    "autocast in backward": (plain, autocast),
    "another device in backward": (plain, lambda: torch.device("meta")),
    "other kernels in forward": (without_mkldnn, plain),
    "other kernels in backward": (plain, without_mkldnn),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_those_of_the_unplanned_graph(case):
    backend = quick("min")
    assert_identical(gradients(backend, *CASES[case]), gradients(unplanned, *CASES[case]))
    assert {"convolution", "randn"} <= {name.partition("_")[0] for name in backend.last_plan.recomputed}


def test_forward_that_starts_over_in_backward_has_its_own_settings():
    case = (*CASES["float64 in forward"], WithFeatures)
    assert_identical(gradients(quick("min"), *case), gradients(unplanned, *case))


@needs_compiler
@pytest.mark.parametrize("as_partitioner", [False, True])
def test_fused_reruns_keep_forwards_default_dtype(as_partitioner):
    def fused(in_backward):
        patches = {"custom_partitioner_fn": planner.torch.partitioner("min", effort=0)} if as_partitioner else {}
        backend = "inductor" if as_partitioner else quick("min", inductor=True)
        with torch._inductor.config.patch(compile_threads=1, **patches):
            return gradients(backend, bfloat16, in_backward, torch.bfloat16, lambda: Positional(2, noise_dtype))

    bfloat16 = default_dtype(torch.bfloat16)
    noise_dtype = torch.bfloat16 if as_partitioner else None  # left to itself, Inductor would draw in float32
    assert_identical(fused(plain), fused(bfloat16))


@needs_compiler
def test_fused_reruns_are_not_autocast_by_backward():
    with torch._inductor.config.patch(compile_threads=1):
        found, expected = (gradients(quick("min", inductor=True), plain, each) for each in (autocast, plain))
    assert_identical(found, expected)


@contextlib.contextmanager
def medium_precision():
    card, host = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = card.fp32_precision, host.fp32_precision  # which the older switch overwrites
    with setting(torch.set_float32_matmul_precision, "medium", "highest"):
        yield
    card.fp32_precision, host.fp32_precision = before


SWITCHES = {
    "matmul precision": medium_precision,
    "precision of all backends": lambda: torch.backends.flags(fp32_precision="tf32"),
    "precision of mkldnn": lambda: torch.backends.mkldnn.flags(True, allow_tf32=None, fp32_precision="bf16"),
    "cudnn": lambda: torch.backends.cudnn.flags(enabled=False, benchmark=True, allow_tf32=False),
    "nnpack": lambda: torch.backends.nnpack.flags(enabled=False),
    "determinism": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "threads": lambda: setting(torch.set_num_threads, torch.get_num_threads() + 1, torch.get_num_threads()),
    "denormals": lambda: setting(torch.set_flush_denormal, True, False),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_settings_are_restored_and_then_left_as_found(switch):
    from planner.torch.global_settings import GlobalSettings

    usual = GlobalSettings.now()
    with SWITCHES[switch]():
        switched = GlobalSettings.now()
        assert switched != usual
        assert usual.call(GlobalSettings.now) == usual
        assert GlobalSettings.now() == switched
    assert GlobalSettings.now() == usual
    assert switched.call(GlobalSettings.now) == switched
    assert GlobalSettings.now() == usual

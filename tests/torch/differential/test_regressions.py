"""Failures that seeds have found, shrunk. They stand here since a new feature changes what every seed means."""

import pytest

pytest.importorskip("torch")

from tests.torch.differential.judge import Judge, Outcome, Trial
from tests.torch.differential.program import Program, Use


def uses(*names, when=""):
    return tuple(Use(name, when=when) for name in names)


def around(name, inner):
    return (Use(name, uses(inner)),)


EXACT, SPLIT = Trial("min", False), Trial("min", True)
MLP, WIDE, HEAD = (uses("mlp"),) * 2, (uses("wide_mlp"),), {"blocks": (), "classes": 2048}
RIGHT = {
    "a norm under inference_mode": (
        Program(blocks=(uses("instance_norm"),), events=uses("inference_input_reused")),
        EXACT,
    ),
    "a product of strided rows under inference_mode": (
        Program(blocks=(uses("instance_norm"), uses("adapted_mlp")), events=uses("inference_input_reused")),
        Trial("ample", False),
    ),
    "a checksum that is compared while room is being made": (
        Program(blocks=MLP, forward=uses("weights_written_between_calls", when=">= 1")),
        EXACT,
    ),
    "labels that pick scores": (Program(**HEAD, loss=uses("indexed"), events=uses("labels_data_written")), SPLIT),
    "the bias of a split layer": (Program(blocks=WIDE, events=uses("biases_written")), SPLIT),
    "a bias written twice": (Program(blocks=MLP, events=uses("biases_written", "biases_written_by_numpy")), EXACT),
    "a weight that eager does not save": (Program(**HEAD, events=uses("weights_written")), SPLIT),
    "a bias before a second-order pass": (
        Program(**HEAD, backward=uses("gradient_penalty"), events=uses("biases_data_written")),
        SPLIT,
    ),
    "a bias under autocast": (
        Program(**HEAD, forward=around("autocast", "one_call"), events=uses("biases_updated_fused")),
        SPLIT,
    ),
    "a backward formula that writes over what it saved": (
        Program(
            blocks=((Use("attention", uses("function_writes_in_backward")),),) * 3,
            structure="functional",
            backward=uses("backward_retained"),
        ),
        EXACT,
    ),
    "a new head after an interrupted backward pass": (
        Program(
            blocks=(uses("mlp_no_residual"),),
            forward=around("autocast_uncached", "one_call"),
            backward=uses("backward_interrupted"),
            events=uses("biases_written", "head_replaced"),
        ),
        Trial("share", True, 0.9),
    ),
    "an update between two steps of one autocast block": (
        Program(blocks=WIDE, forward=around("autocast", "micro_batches"), update=uses("in_backward_fused")),
        EXACT,
    ),
    "a large buffer": (Program(blocks=(uses("streamed_weights", "mlp"),) * 2, events=uses("buffers_written")), EXACT),
    "other data for a shared tensor": (
        Program(blocks=((Use("wide_mlp", uses("write_dlpack", "assign_data_later")),),)),
        EXACT,
    ),
    "columns assigned": (Program(**HEAD, on_logits=uses("write_slice")), SPLIT),
    "a cast that autocast keeps": (
        Program(blocks=(uses("bias_written_after_use"),) * 2, forward=around("autocast", "two_calls")),
        EXACT,
    ),
    "a cast from a call that ran as eager": (
        Program(blocks=MLP, forward=(Use("autocast", uses("biases_written_between_calls", when=">= 1")),)),
        Trial("first", False, 1.5),
    ),
    "a cast that chunks made for themselves": (
        Program(blocks=(uses("wide_mlp", "mlp"),), forward=around("autocast", "biases_written_between_calls")),
        SPLIT,
    ),
    "a bias of a deferred tensor that TorchScript read": (
        Program(blocks=(around("wide_mlp_activated", "torchscript"),), forward=uses("biases_written_between_calls")),
        SPLIT,
    ),
    "scratch memory of a backward pass that runs twice": (
        Program(blocks=(around("mlp", "function_writes_in_backward"),), backward=uses("backward_retained")),
        EXACT,
    ),
    **{
        f"{action} over a root that was made again, in {backward}": (
            Program(blocks=(around("adapted_mlp_acted_on", action),) * 2, backward=uses(backward)),
            EXACT,
        )
        for action, backward in (
            ("function_writes_in_backward", "backward_retained"),
            ("function_kernel_writes_in_backward", "backward"),
        )
    },
    **{
        f"{first} on a deferred tensor, and then {then}": (
            Program(blocks=((Use("wide_mlp", uses(first, then)),),)),
            SPLIT,
        )
        for first, then in (
            ("hook_watches", "torchscript"),
            ("hook_watches", "vmap"),
            ("write_foreach", "vmap"),
            ("write_through_view", "torchscript"),
        )
    },
    "an activation that NumPy shares, wrapped as a weight": (
        Program(blocks=((Use("mlp", uses("write_numpy_later", "odd_calls")),),)),
        EXACT,
    ),
    "an interrupted first step": (Program(blocks=MLP, forward=uses("interrupted_forward", when="< 1")), EXACT),
}
REFUSED = {
    "the weight of a norm in chunks": (
        Program(blocks=(uses("wide_own_norm"),) * 2, events=uses("weights_data_assigned")),
        SPLIT,
    ),
    "a source that a backward kernel writes over, past the room for copies": (
        Program(
            blocks=(around("adapted_mlp_acted_on", "function_kernel_writes_in_backward"),) * 2,
            backward=uses("backward_retained"),
        ),
        EXACT,
    ),
    "labels in a planned step": (Program(**HEAD, events=uses("labels_data_written", when="== 3")), SPLIT),
    "a weight thawed for a second-order pass": (
        Program(blocks=(uses("lstm"),), backward=uses("gradient_penalty"), events=uses("thawed_before_backward")),
        EXACT,
    ),
}
TIGHT = {
    "two losses, one after the other": (Program(blocks=(), forward=uses("backward_in_order_of_calls")), 0.95),
    "a mean squared error": (Program(blocks=WIDE, classes=1088, loss=uses("squared_error")), 0.85),
    "a call that passes us by": (
        Program(blocks=(), structure="functional", forward=uses("forward_called_directly")),
        0.7,
    ),
    "a call that passes us by, beside one without gradients": (
        Program(
            blocks=(),
            structure="functional",
            forward=uses("forward_called_directly"),
            events=uses("inference_before_backward"),
        ),
        0.7,
    ),
    "more ops in a checkpoint of a step that was to fit": (
        Program(blocks=((Use("checkpoint", uses("mlp", when=">= 3")),),)),
        0.55,
    ),
    "a call that passes us by, with an update by hand": (
        Program(blocks=(), structure="functional", forward=uses("forward_called_directly"), update=uses("by_hand")),
        0.7,
    ),
    "a checkpoint that begins at a layer's result": (
        Program(blocks=(uses("adapted_mlp_acted_on"), around("checkpoint", "adapted_mlp_that_mixes_rows"))),
        0.85,
    ),
    "a loss of several kernels": (
        Program(blocks=WIDE, classes=1088, structure="returns_loss", loss=uses("binary")),
        0.7,
    ),
    "a second call that begins late": (
        Program(
            blocks=(around("math_attention", "attention"),) * 5, classes=1088, forward=uses("two_calls", when=">= 3")
        ),
        0.7,
    ),
    "a copy before a write in a second-order pass": (
        Program(blocks=(uses("adapted_mlp"),) * 2, backward=uses("gradient_penalty")),
        0.7,
    ),
    "optimizer state that comes late": (
        Program(
            blocks=(uses("adapted_mlp_acted_on", "wide_mlp_halves"), uses("adapted_mlp_that_keeps", when=">= 1")),
            backward=uses("gradient_penalty"),
            update=uses("adam"),
        ),
        0.7,
    ),
    "layers that first run late": (Program(blocks=(uses("adapted_mlp_acted_on", when="== 3"),) * 2), 0.95),
    "logits that a hook scales": (
        Program(blocks=(), classes=1088, loss=uses("binary"), events=uses("forward_hooks_write")),
        0.95,
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_it_gives_eagers_results(name):
    program, trial = RIGHT[name]
    verdict = Judge(program).verdict(trial)
    assert verdict.outcome in (Outcome.SAME, Outcome.ROUNDING), verdict.detail


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_since_eagers_results_cannot_be_had(name):
    program, trial = REFUSED[name]
    verdict = Judge(program).verdict(trial)
    assert verdict.outcome is Outcome.UNOBTAINABLE, verdict.detail


@pytest.mark.parametrize("name", TIGHT)
def test_its_budget_is_met_or_the_miss_is_told(name):
    program, share = TIGHT[name]
    verdict = Judge(program).verdict(Trial("bytes", True, share))
    assert verdict.outcome in (Outcome.SAME, Outcome.BUDGET_ERROR), verdict.detail


def test_casts_stay_stale_when_a_step_stops_being_eager_inside_a_call():
    forward = Use("math_attention", around("autocast", "weights_written_between_calls"), when="== 3")
    verdict = Judge(Program(blocks=(uses("attention"),) * 2, forward=(forward,)), on_card=True).verdict(
        Trial("first", False, 1.5)
    )
    assert verdict.outcome is Outcome.SAME, verdict.detail

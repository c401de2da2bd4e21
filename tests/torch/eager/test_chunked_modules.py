"""An MLP or a norm that runs in chunks as a whole, with the real peft and bitsandbytes."""

import pytest

from tests.torch.eager.steps import assert_close, assert_identical, backward, planner, torch, train

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

IDS = torch.arange(1024).view(1, -1) % 64


def adapted_llama(is_quantized=False, dropout=0.0, intermediate_size=1024):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": intermediate_size, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))
    if is_quantized:
        layers = pytest.importorskip("bitsandbytes").nn
        for mlp in (layer.mlp for layer in model.model.layers):
            for name in ("gate_proj", "up_proj", "down_proj"):
                packed = layers.Linear4bit(*getattr(mlp, name).weight.shape[::-1], False, torch.float32, False, "nf4")
                packed.weight = layers.Params4bit(getattr(mlp, name).weight.data, False, quant_type="nf4").to("cpu")
                setattr(mlp, name, packed)
        model.is_loaded_in_4bit = True
    lora = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def step(model, _):
    loss = backward(model(input_ids=IDS, labels=IDS).loss)
    for weight in (each for each in model.parameters() if not each.is_floating_point()):
        weight.mul_ = lambda _: None  # `train` shrinks every weight after a step
    return loss


@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_adapted_mlp_gets_below_what_one_whole_layer_needs(is_quantized):
    model = adapted_llama(is_quantized)
    expected, whole = train(model, step, steps=3), train(model, step, "min", steps=3, split=False)
    ours = train(model, step, budget := int(0.45 * whole.peak), steps=3)
    assert_close(ours, expected)
    report = planner.torch.report(ours.model)
    assert ours.peak <= budget and report.steps["planned"] == 2
    assert any(path.endswith("layers.*.mlp") for path in report.split)


def test_an_mlp_with_dropout_stays_whole_and_draws_eagers_masks():
    model = adapted_llama(dropout=0.1)
    ours = train(model, step, "min", steps=2)
    assert_close(ours, train(model, step, steps=2))
    assert not any(path.endswith("mlp") for path in planner.torch.report(ours.model).split)


def test_a_weight_that_is_written_unseen_before_backward_is_refused():
    model = planner.torch.apply(adapted_llama(), "min")
    loss = model(input_ids=IDS, labels=IDS).loss
    model.get_base_model().model.layers[-1].mlp.up_proj.base_layer.weight.data.mul_(0.5)
    with pytest.raises(planner.PlannerError, match="mlp was used in chunks"):
        loss.backward()


def test_without_split_nothing_runs_in_chunks():
    model = adapted_llama()
    assert_identical(train(model, step, "min", steps=2, split=False), train(model, step, steps=2))


@pytest.mark.parametrize("is_second_order", [False, True])
def test_a_norm_runs_in_chunks_and_its_input_may_be_written_afterwards(is_second_order):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = transformers.models.llama.modeling_llama.LlamaRMSNorm(512).bfloat16()

        def forward(self, x):
            x = x * 1
            x += self.norm(x)
            return x

    def step(model, _):
        loss = model(x).float().square().mean()
        if is_second_order:
            loss = sum(
                each.float().square().sum() for each in torch.autograd.grad(loss, model.parameters(), None, True, True)
            )
        return backward(loss)

    model, x = torch.nn.Sequential(Layer(), Layer(), Layer()), torch.randn(1024, 512).bfloat16()
    ours = train(model, step, "min", steps=3)
    assert_close(ours, train(model, step, steps=3), share=0.03)
    assert any(path.endswith("norm") for path in planner.torch.report(ours.model).split)

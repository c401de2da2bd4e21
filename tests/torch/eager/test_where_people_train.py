import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.torch.eager.steps import Stack, assert_fits_the_same, assert_identical, backward, planner, torch, train  # isort: skip
from tests.torch.eager.families import FAMILIES, loss_of

X = torch.randn(512, 32, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error::planner.torch.BudgetWarning")


def step(model, _=0):
    return backward(model(X).square().mean())


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)


def test_trainer_with_peft_accumulates_evaluates_saves_and_generates(tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    model, inputs = FAMILIES["lora"].build(scale=8)
    data, runs = [{"input_ids": row, "labels": row} for row in inputs["input_ids"]], []
    for each in (copy.deepcopy(model), planner.torch.apply(model, "2500KiB")):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=1,
            gradient_accumulation_steps=2,
            max_steps=4,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            optim="sgd",
            learning_rate=0.1,
            report_to=[],
            use_cpu=True,
        )
        trainer = transformers.Trainer(each, arguments, train_dataset=data, eval_dataset=data[:2])
        trainer.train()
        runs.append(
            (each, trainer.evaluate()["eval_loss"], each.generate(inputs["input_ids"][:1, :4], max_new_tokens=4))
        )
    assert_same_weights(runs[1][0], runs[0][0])
    assert runs[1][1] == pytest.approx(runs[0][1], rel=1e-5)
    assert torch.equal(runs[1][2], runs[0][2])
    assert (tmp_path / "checkpoint-4" / "adapter_model.safetensors").exists()
    assert planner.torch.report(model).split


def test_accelerate_casts_the_logits_without_making_them():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model, inputs = FAMILIES["llama"].build()
    model, optimizer = accelerator.prepare(
        planner.torch.apply(model, "2500KiB"), torch.optim.SGD(model.parameters(), 0.1)
    )
    losses = []
    for _ in range(4):
        accelerator.backward(loss := model(**inputs).loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    accelerate.state.AcceleratorState._reset_state(True)
    assert losses == sorted(losses, reverse=True)
    assert planner.torch.report(model).highest_peak_bytes <= 2500 * 1024


def test_lightning_logs_and_trains():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Stack()

        def training_step(self, x):
            self.log("loss", loss := self.net(x).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    plain = Task()
    ours = planner.torch.apply(copy.deepcopy(plain), "70%")
    for task in (plain, ours):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(
            task, torch.utils.data.DataLoader([X] * 4, None)
        )
    assert_same_weights(ours, plain)
    assert planner.torch.report(ours).recomputed


def test_lightnings_batch_size_finder_stops_at_the_budget(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.batch_size = Stack(), 1

        def training_step(self, x):
            return self.net(x).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader([X[:256]] * 1024, self.batch_size)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    task, quiet = planner.torch.apply(Task(), "4MiB"), {"logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=3, default_root_dir=tmp_path, **quiet)
    with pytest.warns(planner.torch.BudgetWarning):
        found = lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(task, max_trials=7)
    assert 4 <= found < 16
    trainer.fit(task)
    assert planner.torch.report(task).peak_bytes <= 4 * 2**20


def left_in_place(tensor):
    return "kept", tensor.detach()


@pytest.mark.parametrize("hooks", ["save_on_cpu", "own"])
def test_hooks_that_leave_saved_tensors_in_place_do_not_stop_the_plan(hooks):
    def hooked_step(model, _):
        own = torch.autograd.graph.saved_tensors_hooks(left_in_place, lambda packed: packed[1].half().float())
        with own if hooks == "own" else torch.autograd.graph.save_on_cpu():
            loss = model(X).square().mean()
        return backward(loss)

    assert planner.torch.report(assert_fits_the_same(Stack(), hooked_step, 0.5).model).recomputed


def test_hooks_that_move_saved_tensors_away_keep_their_own_peak():
    def hooked_step(model, _):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().numpy().copy(), torch.tensor):
            loss = model(X).square().mean()
        return backward(loss)

    ours = assert_fits_the_same(Stack(), hooked_step, 1.1, given_bytes=X.nbytes)
    assert not planner.torch.report(ours.model).recomputed


class Streamed(torch.nn.Module):
    """NumPy's memory stands for the host's."""

    def __init__(self, slot, staging):
        super().__init__()
        self.slot, self.staging, self.own = slot, staging, (torch.randn(slot.shape) / 16).numpy().copy()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def fetch(self, *_):
        if self.staging is not None:
            self.staging[:] = self.own
        self.slot.data.copy_(torch.from_numpy(self.own if self.staging is None else self.staging))

    def forward(self, x):
        self.fetch()
        y = torch.nn.functional.linear(self.scale * x, self.slot)
        y.register_hook(self.fetch)
        return y.tanh().sin().cos()


@pytest.mark.parametrize("is_staged", [False, True])
def test_weights_that_are_streamed_through_one_buffer_are_not_piled_up(is_staged):
    slot, x = (
        torch.nn.Parameter(torch.zeros(256, 256), requires_grad=False),
        torch.randn(256 * (1 + 3 * is_staged), 256),
    )
    staging = slot.numpy().copy() if is_staged else None
    model = Stack(12, lambda: Streamed(slot, staging))
    ours = assert_fits_the_same(
        model, lambda model, _: backward(model(x).square().mean()), 0.55 if is_staged else 0.4, given_bytes=x.nbytes
    )
    assert planner.torch.report(ours.model).recomputed


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_librarys_checkpointing_gives_way_until_the_budget_is_removed(is_reentrant):
    pytest.importorskip("transformers")
    model, inputs = FAMILIES["gpt2"].build()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    calls = []
    model.transformer.h[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))

    def step(model, _):
        calls.clear()
        return backward(loss_of(model, inputs))

    expected, ours = train(model, step), train(model, step, "min", split=False)
    assert_identical(ours, expected)
    assert len(calls) == 1 and ours.peak <= 1.01 * expected.peak
    step(planner.torch.remove(ours.model), 0)
    assert len(calls) == 2


class Native(torch.autograd.Function):
    """It is given an object that may do anything, so we cannot run it again."""

    @staticmethod
    def forward(context, x, _):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class NativeLayer(torch.nn.Linear):
    def forward(self, x):
        for _ in range(8):
            x = Native.apply(super().forward(x), self).sin()
        return x


def test_a_librarys_checkpointing_stays_on_where_only_it_can_run_a_layer_again():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Stack(8, lambda: checkpoint_wrapper(NativeLayer(32, 32), preserve_rng_state=False))
    expected = train(model, step, given_bytes=X.nbytes)
    ours = train(model, step, int(1.5 * expected.peak), given_bytes=X.nbytes)
    assert_identical(ours, expected)
    assert ours.peak <= 1.5 * expected.peak and ours.peaks[-1] <= 1.01 * expected.peak


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Stack(1).layers[0]

    def forward(self, x):
        return self.inner(x)


def test_compiled_blocks_are_run_again_whole():
    def compiled_step(model, number):
        for layer in () if number else model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
        return step(model)

    ours = assert_fits_the_same(Stack(block=Block), compiled_step, 0.65)
    assert planner.torch.report(ours.model).recomputed.keys() >= {"layers.*"}


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_model_that_is_compiled_whole_keeps_its_budget_with_its_blocks_compiled(is_in_place):
    graphs = []
    torch.compiler.reset()

    def noting(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compiled_step(model, number):
        if is_in_place and not number:
            planner.torch.remove(model).compile(backend=noting)
            planner.torch.apply(model, budget, split=False)
        return step(model if is_in_place else torch.compile(model, backend=noting))

    model = Stack(block=Block)
    expected = train(model, step)
    ours = train(model, compiled_step, budget := int(0.65 * expected.peak), split=False)
    assert_identical(ours, expected)
    assert ours.peak <= 1.01 * budget
    assert [graph.count(torch.nn.functional.gelu) for graph in graphs] in ([1], [1, 1])  # its input may need a gradient


def test_two_models_share_one_budget_and_both_heads_are_split():
    models, labels = [Stack(2, head=torch.nn.Linear(32, 2000)) for _ in range(2)], torch.arange(len(X))

    def gradients(policy, reference):
        for _ in range(3):
            policy.zero_grad()
            own, others = (each(X).log_softmax(-1).gather(1, labels[:, None]) for each in (policy, reference))
            (own - others).sigmoid().mean().backward()
        return [weight.grad for weight in policy.parameters()]

    models[1].requires_grad_(False)
    expected = gradients(*copy.deepcopy(models))
    torch.testing.assert_close(gradients(*planner.torch.apply(models, "3MiB")), expected)
    assert planner.torch.report(models[1]).split.keys() == {"0.head", "1.head"}


def test_optimizer_steps_in_gradient_hooks():
    def hooked_step(model, number):
        for weight in () if number else model.parameters():
            optimizer = torch.optim.SGD([weight], 0.1)
            weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
        return step(model)

    assert_fits_the_same(Stack(), hooked_step)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp-head"])
def test_two_processes_with_different_lengths_get_eagers_gradients(tmp_path, wrapper):
    command = [sys.executable, "-m", "tests.torch.eager.two_processes", wrapper, str(tmp_path / "store")]
    how = {
        "cwd": Path(__file__).parents[3],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        "stdout": subprocess.PIPE,
    }
    ranks = [subprocess.Popen([*command, str(rank)], text=True, **how) for rank in range(2)]
    try:
        for found in [json.loads(rank.communicate(timeout=240)[0].splitlines()[-1]) for rank in ranks]:
            assert found["difference"] < 1e-4
            assert found["peak_bytes"] <= found["budget_bytes"] < found["eager_peak_bytes"] / 2
            assert found["split"] and found["overlaps"]
    finally:
        for rank in ranks:
            rank.kill()

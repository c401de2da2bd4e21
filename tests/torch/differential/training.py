"""The tables of features around the model. Where a program needs one of a table, the first is the plain one."""

from .features import FIXED, REFUSED, ROUGH, Feature, Trait, within

UNOBTAINABLE, UNMEASURED, BRIEF = Trait.UNOBTAINABLE, Trait.UNMEASURED, Trait.BRIEF

# How an input is handed to the model, and how the model takes it out.
FORMS = {
    "tensor": ("x", ""),
    "dataclass": ("Batch(x)", "x = x.values"),
    "nested": ('{"inputs": [x, None]}', 'x = x["inputs"][0]'),
    "closure": ("lambda: x", "x = x()"),
}


def cross_entropy(options="", targets="y.flatten()", then="", weight=1):
    return Feature(f"loss = F.cross_entropy(h.flatten(0, 1), {targets}{options}){then}", weight=weight)


def each_token(code, total="h.mean()", weight=1):
    return Feature(f"logits, h = h, {code}\n...\nloss = {total}", weight=weight)


IGNORING = "y.flatten().masked_fill(y.flatten() % 3 == 0, -100)"
# Each turns the logits `h` and the labels `y` into `loss`. A hole is for actions on the loss of each token.
LOSSES = {
    "cross_entropy": cross_entropy(weight=5),
    "cross_entropy_sum": cross_entropy(', reduction="sum"', then=" / y.numel()", weight=2),
    "cross_entropy_ignoring": cross_entropy(targets=IGNORING),
    "cross_entropy_ignoring_class": cross_entropy(", ignore_index=1", "y.flatten() % 4"),
    "cross_entropy_ignoring_most": cross_entropy(targets="y.flatten().index_fill(0, torch.arange(3, y.numel()), -100)"),
    "cross_entropy_smoothed": cross_entropy(", label_smoothing=0.05 * S.step", IGNORING),
    "cross_entropy_weighted": cross_entropy(", torch.linspace(0.5, 2, CLASSES).to(h.dtype), label_smoothing=0.1"),
    "cross_entropy_bytes": cross_entropy(", torch.ones(CLASSES, dtype=h.dtype)", "y.flatten().byte()", weight=0.5),
    "cross_entropy_soft": cross_entropy(targets="torch.rand_like(h.flatten(0, 1)).softmax(-1)"),
    "cross_entropy_legacy": cross_entropy(", size_average=False", then=" / y.numel()", weight=0.5),
    "cross_entropy_bad_label": Feature("loss = F.cross_entropy(h.flatten(0, 1), y.flatten() + CLASSES)", REFUSED),
    "cross_entropy_module": Feature("loss = nn.CrossEntropyLoss()(input=h.mT, target=y)"),
    "cross_entropy_shifted": Feature(
        "loss = F.cross_entropy(h[:, :-1].float().contiguous().view(-1, CLASSES), y[:, 1:].reshape(-1))", weight=2
    ),
    "cross_entropy_chosen_rows": Feature("loss = F.cross_entropy(h[y % 4 <= S.step], y[y % 4 <= S.step])"),
    "cross_entropy_some_classes": Feature("loss = F.cross_entropy(h[..., 3:11].flatten(0, 1), y.flatten() % 8)"),
    "cross_entropy_twice": Feature("loss = F.cross_entropy(h.mT, y) * F.cross_entropy(h.flatten(0, 1), y.flatten())"),
    "cross_entropy_labels_reused": Feature(
        "labels = y.flatten().clone()\nloss = F.cross_entropy(h.flatten(0, 1), labels)\nlabels.data.zero_()",
        UNOBTAINABLE,
        weight=0.5,
    ),
    "cross_entropy_written": Feature("loss = F.cross_entropy(h.flatten(0, 1), y.flatten())\nloss /= 3\nloss += 1"),
    "z_loss": cross_entropy(then=" + 0.01 * h.logsumexp(-1).square().mean()"),
    "with_accuracy": cross_entropy(then='\nsee("best", h.max(-1).values)\nsee("hits", (h.argmax(-1) == y).sum())'),
    "banned_class": Feature(
        "h = h.masked_fill(torch.arange(CLASSES) == 0, -torch.inf)\nloss = F.cross_entropy(h.mT, y.clamp(min=1))"
    ),
    "nll": Feature("loss = F.nll_loss(h.log_softmax(-1).flatten(0, 1), y.flatten())"),
    "each_cross_entropy": each_token(
        'F.cross_entropy(h.flatten(0, 1), y.flatten(), reduction="none").view(y.shape)', weight=5
    ),
    "each_weighted": each_token('F.cross_entropy(h.mT, y, reduction="none")', "(h * (y % 3)).sum() / (y % 3).sum()"),
    "each_gathered": each_token("-h.log_softmax(-1).gather(-1, y[..., None]).squeeze(-1)", weight=3),
    "each_by_hand": each_token("h.logsumexp(-1) - h.take_along_dim(y[..., None], -1)[..., 0]"),
    "each_preference": each_token(
        "h.log_softmax(-1).gather(2, y[..., None]).sum(2)", "-F.logsigmoid(h[0].mean() - h[1:].mean())"
    ),
    "each_entropy": each_token("(h.softmax(-1) * h.log_softmax(-1)).sum(-1)"),
    "each_reduced": each_token("h.sum(-1) / CLASSES + h.var(-1) + h.norm(dim=-1) / 9"),
    "indexed": Feature("loss = -h.flatten(0, 1).log_softmax(1)[torch.arange(y.numel()), y.flatten()].mean()"),
    "top_k": Feature("loss = h.topk(3).values.square().mean() + h.amax(-1).mean()"),
    "sampled": Feature(
        """
        chosen = torch.multinomial(torch.ones(y.numel(), 8), 1).view(y.shape)
        loss = -torch.distributions.Categorical(logits=h.float()).log_prob(chosen).mean()
        """
    ),
    "distilled": Feature(
        """
        wanted = (h.detach().roll(1, 0) / 2).log_softmax(-1)
        loss = F.kl_div(h.log_softmax(-1), wanted, reduction="batchmean", log_target=True) / y.shape[1]
        """
    ),
    "squared_error": Feature("loss = F.mse_loss(h, torch.ones_like(h))"),
    "binary": Feature("loss = F.binary_cross_entropy_with_logits(h, (y % 2)[..., None].to(h.dtype).expand_as(h))"),
    "mean_square": Feature("loss = h.square().mean()", weight=2),
    "last_token": Feature("loss = F.cross_entropy(h[:, -1], y[:, -1])"),
    "pooled": Feature("loss = F.cross_entropy(h.mean(1), y[:, 0])"),
    "across_rows": Feature("loss = h.flatten(0, 1).log_softmax(0)[:, 0].mean() + h.cumsum(1).square().mean() / 99"),
}


def two_calls(between="", traits=Trait.NONE, weight=1, then=""):
    """The losses are taken only after both passes."""
    lines = ["first = predict(model, x)", between, "second = predict(model, x.flip(1))"]
    lines += ["loss = loss_of(first, y) + loss_of(second, y) / 2", "del first, second", then]
    return Feature("\n".join(filter(None, lines)), traits, weight=weight)


# Each makes `loss` from `model`, `x` and `y`.
FORWARDS = {
    "one_call": Feature("loss = score(model, x, y)", weight=16),
    "two_calls": Feature("loss = score(model, x, y) - score(model, x.flip(0), y) / 2", weight=3),
    "two_calls_then_losses": two_calls(weight=2),
    "two_lengths": Feature("loss = score(model, x[:, :24], y[:, :24]) + score(model, x, y)"),
    "switched_adapters": two_calls(
        "switched = trainable(model)[-2::-2]\nfor weight in switched:\n    weight.requires_grad_(False)",
        Trait.THAW,
        then="for weight in switched:\n    weight.requires_grad_()",
        weight=2,
    ),
    "biases_written_between_calls": two_calls("for bias in biases(model):\n    bias.data.add_(0.05)"),
    "weights_written_between_calls": two_calls(
        "for weight in matrices(model):\n    weight.data.mul_(0.9)", UNOBTAINABLE
    ),
    "input_written_between_calls": two_calls("x.data.copy_(x.data.flip(0))", UNOBTAINABLE),
    "own_teacher": Feature(
        """
        with torch.no_grad():
            wanted = predict(model, x.flip(0))
        loss = F.kl_div(predict(model, x).log_softmax(-1), wanted.softmax(-1), reduction="sum") / y.numel()
        del wanted
        """
    ),
    "dropped_call": Feature("predict(model, x)\nloss = score(model, x, y)"),
    "micro_batches": Feature("score(model, x[:2], y[:2]).backward()\nloss = score(model, x[2:], y[2:])"),
    "backward_in_order_of_calls": Feature(
        "first, loss = score(model, x, y), score(model, x.flip(0), y)\nfirst.backward()"
    ),
    "gradient_cache": Feature(
        """
        def again(gradient):
            with torch.enable_grad():
                score(model, x, y).backward(gradient)
        with torch.no_grad():
            loss = score(model, x, y).clone()
        loss.requires_grad_().register_hook(again)
        """
    ),
    "functional_call": Feature(
        """
        scaled = {name: weight * 0.9 for name, weight in model.named_parameters()}
        loss = loss_of(predict(lambda x: torch.func.functional_call(model, scaled, (x,)), x), y)
        """
    ),
    "forward_called_directly": Feature("loss = loss_of(predict(model.forward, x), y)"),
    "interrupted_forward": Feature(
        """
        with model.head.register_forward_pre_hook(interrupt), contextlib.suppress(Interrupt):
            predict(model, x)
        loss = score(model, x, y)
        """
    ),
    "no_grad_around": Feature("with torch.no_grad():\n    loss = score(model, x, y)", REFUSED, weight=0.3),
}

BACKWARDS = {
    "backward": Feature("loss.backward()", weight=14),
    "backward_scaled": Feature("loss.backward(torch.full_like(loss, 0.5 + S.step))"),
    "backward_retained": Feature("loss.backward(retain_graph=True)\n(loss * 0.5).backward()", weight=2),
    "backward_twice": Feature("loss.backward()\nloss.backward()", REFUSED, weight=0.5),
    "backward_skipped": Feature("pass", BRIEF, weight=2),
    "backward_partial": Feature("loss.backward(inputs=trainable(model)[-3:])"),
    "backward_in_two_parts": Feature(
        "loss.backward(inputs=trainable(model)[-1:], retain_graph=True)\nloss.backward(inputs=trainable(model)[:1])"
    ),
    "backward_on_a_thread": Feature(
        "with ThreadPoolExecutor(1) as pool:\n    pool.submit(loss.backward).result()", UNMEASURED
    ),
    "backward_interrupted": Feature(
        """
        with trainable(model)[-1].register_hook(interrupt), contextlib.suppress(Interrupt):
            loss.backward()
        model.zero_grad()  # how far it had come is not promised
        """,
        BRIEF,
    ),
    "gradients_returned": Feature(
        """
        for weight, gradient in zip(trainable(model), torch.autograd.grad(loss, trainable(model), allow_unused=True)):
            weight.grad = None if gradient is None else torch.empty_like(weight).copy_(gradient)
        """,
        weight=2,
    ),
    "gradient_penalty": Feature(
        """
        gradients = torch.autograd.grad(loss, trainable(model), create_graph=True, allow_unused=True)
        (loss + 0.1 * sum(gradient.square().sum() for gradient in gradients if gradient is not None)).backward()
        """,
        Trait.SECOND_ORDER,
        weight=2,
    ),
}
AROUND_BACKWARD = {
    "default_device_meta": within('torch.device("meta")'),
    "no_grad_in_backward": within("torch.no_grad()"),
}


def optimizer(made, code="optimizer.step()\noptimizer.zero_grad()", weight=1):
    return Feature(code, FIXED, setup=f"optimizer = torch.optim.{made}", weight=weight)


def in_backward(update, traits=Trait.NONE):
    hooks = f"for weight in trainable(model):\n    weight.register_post_accumulate_grad_hook({update})"
    return Feature("model.zero_grad()", FIXED | traits, setup=f"optimizer = None\n{hooks}")


SGD = "SGD(model.parameters(), lr=0.02)"
# Adam's usual epsilon would turn the rounding noise of a zero gradient into a full step.
UPDATES = {
    "sgd": optimizer(SGD, weight=6),
    "sgd_fused": optimizer("SGD(model.parameters(), lr=0.02, fused=True)"),
    "sgd_momentum": optimizer("SGD(model.parameters(), lr=0.02, momentum=0.9, foreach=True)"),
    "adam": optimizer("AdamW(model.parameters(), lr=0.003, eps=1e-3)"),
    "adam_fused": optimizer("AdamW(model.parameters(), lr=0.003, eps=1e-3, fused=True)", weight=2),
    "gradients_zeroed": optimizer(SGD, "optimizer.step()\noptimizer.zero_grad(set_to_none=False)"),
    "accumulated": optimizer(SGD, "if S.step % 2:\n    optimizer.step()\n    optimizer.zero_grad()", 2),
    "clipped": optimizer(SGD, "nn.utils.clip_grad_norm_(model.parameters(), 0.1)\noptimizer.step()\nmodel.zero_grad()"),
    "by_hand": Feature(
        "for weight in model.parameters():\n    update_data(weight)",
        FIXED,
        setup="optimizer = None",
    ),
    "in_backward": in_backward("optimizer_step(weight)"),
    "in_backward_fused": in_backward("optimizer_step(weight, fused=True)", UNOBTAINABLE),
    "in_backward_by_hand": in_backward("update_data", UNOBTAINABLE),
}


def for_each(items, line):
    return f"for item in {items}:\n    {line}"


def evaluation(mode, inputs="x"):
    return f'with torch.{mode}():\n    see("evaluation", predict(model, {inputs}).logsumexp(-1))'


def hooked(register):
    return Feature(setup=for_each("linears(model)", f"item.{register}"), traits=FIXED | Trait.EFFECT)


# Any number of these happen in the training loop.
EVENTS = {
    # Inputs
    "longer": Feature(size="length += 32", traits=BRIEF, weight=2),
    "growing": Feature(size="length += 12 * S.step - 24"),
    "lengths_vary": Feature(size="length = (64, 40, 72, 33, 64, 80, 17)[S.step % 7]", weight=2),
    "short_batch": Feature(size="rows = 3", traits=BRIEF),
    "input_requires_grad": Feature(start="x.requires_grad_(x.is_floating_point())", end='see("of the input", x.grad)'),
    "input_transposed": Feature(start="x = x.transpose(0, 1).contiguous().transpose(0, 1)"),
    "input_sliced": Feature(start="x = torch.cat([x, x], 1)[:, 16 : 16 + length]"),
    "input_from_numpy": Feature(start="x = torch.from_numpy(numpy_copy(x))"),
    "input_buffer_reused": Feature(
        start="""
        if not S.kept[x.shape]:
            S.kept[x.shape].append(numpy_copy(x))
        S.kept[x.shape][0][...] = array_of(x)
        x = torch.from_numpy(S.kept[x.shape][0])
        """
    ),
    # Writes between forward and backward
    "input_refilled_by_numpy": Feature(
        start="source = numpy_copy(x)\nx = torch.from_numpy(source)", between="source[0] = 1", traits=UNOBTAINABLE
    ),
    "input_data_written": Feature(between="x.data[0] = 1", traits=UNOBTAINABLE),
    "input_written": Feature(between="x.detach()[0] = 1", traits=UNOBTAINABLE | REFUSED, weight=0.5),
    "input_data_assigned": Feature(between="x.data = x.data.flip(0)"),
    "labels_data_written": Feature(between="y.data[0] = 1", traits=UNOBTAINABLE, weight=0.5),
    "labels_written": Feature(between="y[0] = 1", traits=UNOBTAINABLE | REFUSED, weight=0.5),
    "biases_written": Feature(between=for_each("biases(model)", "item.detach().add_(0.05)")),
    "biases_data_written": Feature(between=for_each("biases(model)", "item.data.add_(0.05)")),
    "biases_written_by_numpy": Feature(between=for_each("biases(model)", "array_of(item)[:] += 0.05")),
    "biases_updated_fused": Feature(between="fused_update(biases(model))"),
    "buffers_written": Feature(between=for_each("model.buffers()", "item.data.add_(1)")),
    "weights_written": Feature(
        between=for_each("matrices(model)", "item.detach().mul_(0.9)"), traits=UNOBTAINABLE | REFUSED, weight=0.5
    ),
    "weights_data_written": Feature(between=for_each("matrices(model)", "item.data.mul_(0.9)"), traits=UNOBTAINABLE),
    "weights_written_by_pointer": Feature(
        between=for_each("matrices(model)", "zero_first_row(item)"), traits=UNOBTAINABLE
    ),
    "weights_updated_fused": Feature(between="fused_update(matrices(model))", traits=UNOBTAINABLE),
    "weights_data_assigned": Feature(between=for_each("model.parameters()", "item.data = item.data * 0.9")),
    # Changes between steps
    "weights_decayed": Feature(after=for_each("model.parameters()", "item.data.mul_(0.9)")),
    "weights_moved": Feature(after=for_each("model.parameters()", "item.data = item.data * 0.9")),
    "weights_shared_with_numpy": Feature(
        setup=for_each("model.parameters()", "item.data = torch.from_numpy(numpy_copy(item))"),
        after=for_each("model.parameters()", "array_of(item)[...] *= 0.9"),
    ),
    "state_reloaded": Feature(
        after="model.load_state_dict({name: item.clone() for name, item in model.state_dict().items()})",
        traits=UNMEASURED,
    ),
    "head_replaced": Feature(after="model.head = nn.Linear(D, CLASSES)", traits=UNMEASURED | BRIEF),
    "reseeded": Feature(start="torch.manual_seed(7)"),
    "draw_before_backward": Feature(between='see("draw", torch.rand(2) + torch.rand(2, generator=S.own))'),
    # Modes, and which weights train
    "frozen_first_half": Feature(start=for_each("list(model.parameters())[:-2][:6]", "item.requires_grad_(False)")),
    "frozen_head": Feature(start="model.head.weight.requires_grad_(False)"),
    "frozen_in_turns": Feature(
        start="for at, item in enumerate(model.parameters()):\n    item.requires_grad_((at + S.step) % 3 > 0)"
    ),
    "frozen_before_backward": Feature(
        between="frozen = [item.requires_grad_(False) for item in trainable(model)[-2::-2]]",
        end=for_each("frozen", "item.requires_grad_()"),
    ),
    "thawed_before_backward": Feature(
        start="thawed = [item.requires_grad_(False) for item in trainable(model)[-2::-2]]",
        between=for_each("thawed", "item.requires_grad_()"),
        traits=Trait.THAW,
    ),
    "eval_mode": Feature(start="model.eval()", last="model.train()"),
    "eval_mode_before_backward": Feature(between="model.eval()", last="model.train()", traits=Trait.EFFECT),
    "evaluated_first": Feature(start=evaluation("no_grad")),
    "evaluated_before_backward": Feature(between=evaluation("no_grad")),
    "inference_before_backward": Feature(between=evaluation("inference_mode")),
    "inference_last": Feature(last=f"model.eval()\n{evaluation('inference_mode')}\nmodel.train()", weight=2),
    "evaluated_longer": Feature(last=evaluation("no_grad", "x.flatten(0, 1)[None]")),
    "inference_input_reused": Feature(
        last="""
        with torch.inference_mode():
            given = x.clone()
            h = predict(model, given)
            given.zero_()
            see("inference", h.mean(-1))
        """,
        traits=UNOBTAINABLE,
    ),
    # Hooks and ties
    "forward_hooks": hooked("register_forward_hook(scale_output)"),
    "forward_hooks_write": hooked("register_forward_hook(write_output)"),
    "forward_pre_hooks": hooked("register_forward_pre_hook(shift_input)"),
    "backward_hooks": hooked("register_full_backward_hook(scale_input_gradient)"),
    "hooks_added_later": Feature(
        start="handles = [item.register_forward_hook(scale_output) for item in linears(model)]",
        between=for_each("handles", "item.remove()"),
        traits=Trait.EFFECT,
    ),
    "hooks_on_all_modules": Feature(
        start="handle = nn.modules.module.register_module_forward_hook(count_call)",
        between="handle.remove()",
        traits=Trait.EFFECT,
    ),
    "hook_on_the_model": Feature(setup="model.register_forward_hook(count_call)", traits=FIXED),
    "weight_hooks": Feature(
        setup=for_each("trainable(model)", "item.register_hook(lambda g: None if g is None else g.tanh() / 2)"),
        traits=FIXED,
    ),
    "weight_hooks_counted": Feature(
        setup=for_each("trainable(model)", "item.register_post_accumulate_grad_hook(count_call)"), traits=FIXED
    ),
    "weights_tied": Feature(setup="tie_alike(model)", traits=FIXED, weight=2),
    "head_without_bias": Feature(setup="model.head.bias = None", traits=FIXED, weight=3),
    "loss_scaled": Feature(between="loss = loss * 0.25"),
    "loss_rounded": Feature(between="loss = loss.bfloat16().float()", traits=ROUGH, weight=0.5),
    "weight_penalty": Feature(between="loss = loss + 0.01 * sum(item.square().sum() for item in trainable(model))"),
    # Copies, and the budget's own life
    "deep_copied": Feature(
        after="model, optimizer = copy.deepcopy((model, optimizer))", traits=UNMEASURED | BRIEF, weight=2
    ),
    "pickled": Feature(
        after="model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))", traits=UNMEASURED | BRIEF, weight=2
    ),
    "copy_trained_beside": Feature(
        between="""
        twin = copy.deepcopy(model)
        score(twin, x.detach(), y).backward()
        see("twin", {name: item.grad for name, item in twin.named_parameters()})
        """,
        traits=UNMEASURED | BRIEF,
        weight=2,
    ),
    "budget_removed": Feature(after="remove(model)", traits=UNMEASURED | BRIEF, weight=0.5),
    "budget_applied_again": Feature(after="apply(remove(model))", traits=UNMEASURED | BRIEF, weight=0.5),
    "optimizer_named": Feature(setup="apply = functools.partial(apply, optimizer=optimizer)", traits=FIXED),
}

"""What a feature is, and the tables of those inside the model. `training.py` has those around it.

A feature is a few pieces of source. A line `...` in its code is a hole for other features: actions in a layer, or a
layer in a wrapper. Names that it does not define come from `library.py`.
"""

from dataclasses import dataclass
from enum import Flag, auto


class Trait(Flag):
    NONE = 0
    EFFECT = auto()  # running it twice shows, so the program's own checkpoint never holds it
    ROUGH = auto()  # it rounds to 16 bits
    REFUSED = auto()  # eager raises
    UNOBTAINABLE = auto()  # it writes a large weight or an input after forward, unseen, so a PlannerError is fair
    AFTER_CHUNKS = auto()  # the same with `split`: it comes back to a value that may have been used in chunks
    THAW = auto()  # likewise fair, together with SECOND_ORDER: it thaws a weight that a forward pass saved while frozen
    SECOND_ORDER = auto()
    UNMEASURED = auto()  # it holds memory that no budget covers, such as a second model
    HIDDEN = auto()  # its own hooks make copies, which only a card's allocator shows
    FIXED = auto()  # it is on in every step
    BRIEF = auto()  # it is on in some steps only


@dataclass(frozen=True)
class Feature:
    code: str = ""
    traits: Trait = Trait.NONE
    init: str = ""  # in the module's __init__, where W is the width of `h`
    later: str = ""  # once the layer or the loss has used `h`
    width: str = "D"  # of `h` in its hole
    weight: float = 1  # how often it is drawn
    # The rest are places in the training loop, in their order.
    setup: str = ""  # before `apply`
    size: str = ""  # before the batch is drawn
    start: str = ""  # before forward
    between: str = ""  # between forward and backward
    end: str = ""  # after backward
    last: str = ""  # after the update
    after: str = ""  # between steps, where `model` and `optimizer` may be replaced


EFFECT, ROUGH, REFUSED, FIXED = Trait.EFFECT, Trait.ROUGH, Trait.REFUSED, Trait.FIXED


def mlp(width, first, last, weight=1, traits=Trait.NONE):
    init = f"self.up = nn.Linear(D, {width})\nself.down = nn.Linear({width}, D)"
    return Feature(f"{first}\n...\n{last}", traits, init, width=width, weight=weight)


def normed(wrap, traits=Trait.NONE):
    init = f"self.up = {wrap}(nn.Linear(D, D))\nself.down = nn.Linear(D, D)"
    return Feature("h = self.up(x)\n...\nx = x + self.down(h.tanh())", traits, init)


# Each takes and gives `x`, of shape (batch, length, D).
LAYERS = {
    "mlp": mlp("D", "h = self.up(x)", "x = x + self.down(h.tanh().sin())", 8),
    "mlp_activated": mlp("D", "h = F.gelu(self.up(x))", "x = x + self.down(h)", 3),
    "mlp_saved_output": mlp("D", "h = self.up(x).tanh()", "x = x + self.down(h * 2)"),
    "mlp_read_twice": mlp("D", "h = self.up(x)\nearly = (h * 2).sin()", "x = x + self.down(h.cos() + early)", 3),
    "mlp_no_residual": mlp("D", "h = self.up(x)", "x = self.down(F.silu(h)).mul_(3)"),
    "mlp_relu_in_place": mlp("D", "h = self.up(x)", "x = self.down(F.relu(h + 0.1, inplace=True)).add_(x)"),
    "wide_mlp": mlp("WIDE", "h = self.up(x)", "x = x + self.down(F.gelu(h))", 4),
    "wide_mlp_activated": mlp("WIDE", "h = F.silu(self.up(x))", "x = x + self.down(h)", 2),
    "wide_mlp_halves": mlp("WIDE", "h = self.up(x)", "x = x + self.down(torch.cat(h.chunk(2, -1)[::-1], -1))", 0.5),
    "wide_mlp_input_written": mlp(
        "WIDE",
        "x = x.clone()\nh = self.up(x)\n(x.data if torch.is_grad_enabled() else x).mul_(0.5)",
        "x = x + self.down(F.gelu(h))",
    ),
    "wide_gated": Feature(
        "h = self.up(x)\n...\nx = x + self.down(F.silu(self.gate(x)) * h)",
        init="self.up = nn.Linear(D, WIDE)\nself.gate = nn.Linear(D, WIDE)\nself.down = nn.Linear(WIDE, D)",
        width="WIDE",
    ),
    "wide_streamed_weights": Feature(
        """
        with torch.no_grad():
            self.slot.data.copy_(torch.from_numpy(self.host[0]))
            h = F.silu(F.linear(x, self.slot))
            self.slot.data.copy_(torch.from_numpy(self.host[1]))
            h = h @ self.slot
        x = x + h / 8
        """,
        EFFECT,
        "self.slot = nn.Buffer(torch.zeros(WIDE, D))\nself.host = numpy_copy(torch.randn(2, WIDE, D) / 8)",
        weight=0.7,
    ),
    "streamed_weights": Feature(
        "for host in self.host:\n    self.slot.data.copy_(torch.from_numpy(host))\n    x = x + (x @ self.slot).tanh()",
        EFFECT,
        "self.slot = nn.Buffer(torch.zeros(D, D))\nself.host = numpy_copy(torch.randn(2, D, D) / 8)",
    ),
    "streamed_both_ways": Feature(
        """
        for host in self.host:
            def fetch(_=None, host=host):
                self.staging[:] = host
                self.slot.data.copy_(torch.from_numpy(self.staging if S.step == 3 else host))
            fetch()
            h = F.linear(x, self.slot)
            if h.requires_grad:
                h.register_hook(fetch)
            x = x + h.tanh().sin()
        """,
        EFFECT,
        "self.slot = nn.Parameter(torch.zeros(D, D), requires_grad=False)\n"
        "self.staging, *self.host = numpy_copy(torch.randn(3, D, D) / 8)",
    ),
    **{
        f"adapted_mlp{suffix}": Feature(
            "x = x * 1\nh = self.mlp(x)\n...\nx = x + h" if oddity else "x = x * 1\nx += self.mlp(x * 1)",
            EFFECT if oddity == "keeps" else Trait.NONE,
            f"self.mlp = AdaptedMLP(D, WIDE, {oddity!r})",
            weight=weight,
        )
        for suffix, oddity, weight in (
            ("", None, 1),
            ("_acted_on", "none", 3),
            ("_that_keeps", "keeps", 0.5),
            ("_that_mixes_rows", "mixes rows", 0.5),
        )
    },
    **{
        f"wide_own_norm{'_that_writes' * writes}": Feature(
            "wide = x.repeat(1, 1, WIDE // D)\nh = self.norm(wide)\n...\nx = x + h[..., :D] + wide[..., -D:]",
            init=f"self.norm = OwnNorm(WIDE, {writes})",
            width="WIDE",
            weight=0.5 if writes else 1.5,
        )
        for writes in (False, True)
    },
    "on_the_stream": Feature("h = x * 1\n...\nx = h.sin() + x"),
    "layer_norm": Feature("h = self.norm(x)\n...\nx = h * 1", init="self.norm = nn.LayerNorm(D)", weight=2),
    "batch_norm": Feature("x = self.norm(x.mT).mT", EFFECT, "self.norm = nn.BatchNorm1d(D)", weight=2),
    "batch_norm_cumulative": Feature(
        "x = self.norm(x.flatten(0, 1)).view(x.shape)", EFFECT, "self.norm = nn.BatchNorm1d(D, momentum=None)"
    ),
    "instance_norm": Feature(
        "x = self.norm(x.mT).mT", EFFECT, "self.norm = nn.InstanceNorm1d(D, track_running_stats=True)", weight=0.5
    ),
    "spectral_norm": normed("nn.utils.parametrizations.spectral_norm", EFFECT),
    "spectral_norm_by_hook": normed("nn.utils.spectral_norm", EFFECT),
    "weight_norm": normed("nn.utils.parametrizations.weight_norm"),
    "convolution": Feature(
        "h = self.conv(x.mT).mT\n...\nx = x + h.tanh()", init="self.conv = nn.Conv1d(D, D, 3, padding=1)"
    ),
    # These two run along the short first axis, since unrolled over the length they are thousands of ops.
    "lstm": Feature("x = x + self.rnn(x.float())[0]", init="self.rnn = nn.LSTM(D, D)", weight=1.5),
    "gru": Feature("x = x + self.rnn(x.float())[0]", init="self.rnn = nn.GRU(D, D)", weight=0.5),
    "attention": Feature(
        """
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) * 1
        ...
        x = x + self.out(h)
        """,
        init="self.qkv = nn.Linear(D, 3 * D)\nself.out = nn.Linear(D, D)",
        weight=3,
    ),
    "multihead_attention": Feature(
        "x = x + self.attention(x, x, x, need_weights=S.step % 2 == 0)[0]",
        init="self.attention = nn.MultiheadAttention(D, 2, dropout=0.1, batch_first=True)",
    ),
    "encoder_layer": Feature(
        "x = self.encoder(x)", init="self.encoder = nn.TransformerEncoderLayer(D, 2, D, batch_first=True)", weight=0.5
    ),
    "tied_transposed": Feature(
        "h = self.both(x)\n...\nx = x + h.tanh() @ self.both.weight", init="self.both = nn.Linear(D, D)"
    ),
    "lora": Feature(
        "h = self.base(x) + x @ self.a @ self.b\n...\nx = x + h.tanh()",
        init="""
        self.base = nn.Linear(D, D).requires_grad_(False)
        self.a = nn.Parameter(torch.randn(D, 4))
        self.b = nn.Parameter(torch.zeros(4, D))
        """,
    ),
    "weight_clamped_in_forward": Feature(
        "self.up.weight.data.mul_(0.9).clamp_(-0.15, 0.15)\nx = x + self.up(x).tanh()",
        EFFECT,
        "self.up = nn.Linear(D, D)",
    ),
    "bias_written_after_use": Feature(
        "x = x + self.up(x).tanh()\nwith torch.no_grad():\n    self.up.bias.add_(0.05)",
        EFFECT,
        "self.up = nn.Linear(D, D)",
    ),
    "weight_swapped_in_forward": Feature(
        """
        whole = self.up.weight.data
        self.up.weight.data = whole * 0.5
        x = x + self.up(x).tanh()
        self.up.weight.data = whole
        """,
        init="self.up = nn.Linear(D, D)",
    ),
    "routed_rows": Feature(
        """
        rows = x.flatten(0, 1)
        [chosen] = torch.where(rows[:, 0] > rows[:, 0].mean() + 0.5 - 0.3 * S.step)
        x = rows.index_add(0, chosen, self.expert(rows[chosen]).tanh().to(x.dtype)).view(x.shape)
        """,
        init="self.expert = nn.Linear(D, D)",
        weight=1.5,
    ),
    "branch_on_data": Feature(
        "x = x + (self.one(x).tanh() if x[0, 0, 0] > 0 else self.two(self.one(x).sin()).cos())",
        init="self.one = nn.Linear(D, D)\nself.two = nn.Linear(D, D)",
    ),
    "gradient_in_forward": Feature(
        """
        if torch.is_grad_enabled() and x.requires_grad:
            x = x + torch.autograd.grad(self.energy(x).tanh().sum(), x, create_graph=True)[0]
        """,
        EFFECT,
        "self.energy = nn.Linear(D, D)",
        weight=0.5,
    ),
}


def on_gradient(line, traits=EFFECT, **places):
    return Feature(f"if h.requires_grad:\n    {line}", traits, **places)


def kept_for(name, place, line, traits=Trait.NONE):
    """The program holds on to `h`, and comes back to it at a place in the training loop."""
    again = f'for h in S.kept.pop("{name}", ()):\n    {line}'
    return Feature(f'if torch.is_grad_enabled():\n    S.kept["{name}"].append(h)', traits | EFFECT, **{place: again})


# Each takes and gives `h`: a layer's inner value, the logits, or a loss for each token.
ACTIONS = {
    # Views and plain ops
    "scale": Feature("h = h / 2"),
    "soft_cap": Feature("h = 3 * torch.tanh(h / 3)"),
    "cast_up": Feature("h = h.double().to(h.dtype)"),
    "cast_down": Feature("h = h.bfloat16().to(h.dtype)", ROUGH),
    "flatten_and_back": Feature("h = (h.reshape(-1, h.shape[-1]) * 2).view(h.shape)"),
    "transposed_memory": Feature("h = h.mT.contiguous().mT"),
    "split_and_join": Feature("h = torch.cat(torch.chunk(input=h, chunks=2, dim=-1)[::-1], -1)"),
    "odd_indexes": Feature("h = h[()][...][None][0]"),
    "as_strided": Feature("h = h.as_strided(h.shape, h.stride(), h.storage_offset()) * 1"),
    "centre_rows": Feature("h = h - h.mean(-1, keepdim=True) / 2"),
    "centre_columns": Feature("h = h - h.mean(0, keepdim=True) / 2"),
    "softmax": Feature("h = h.softmax(-1) * 8"),
    "straight_through": Feature("h = h + (h.tanh() - h).detach()"),
    "where": Feature("h = torch.where(h > 0, h, h * 0.1)"),
    "scale_by_item": Feature("h = h / (1 + h.detach().abs().mean().item())"),
    "ask_metadata": Feature('see("metadata", str((h.shape, h.stride(), h.dtype, h.requires_grad, h.is_leaf)))', EFFECT),
    "odd_calls": Feature(
        'see("odd", torch.where(h > -99)[0][:1] + nn.Parameter(h.detach()).sum() * 0 + len(h.tolist()[0]))',
        EFFECT,
        weight=0.5,
    ),
    "print": Feature("repr(h)", weight=0.5),
    "copy": Feature("h = h + copy.deepcopy(h.detach()) + pickle.loads(pickle.dumps(h.detach()))", weight=0.5),
    # Writes that autograd sees
    "write": Feature("h.mul_(0.5)"),
    "write_slice": Feature("h[..., :8] = -1"),
    "write_through_view": Feature("h.transpose(0, 1)[:16].zero_()", weight=2),
    "write_masked": Feature("h.masked_fill_(torch.arange(h.shape[-1]) % 3 == 0, -2)"),
    "write_after_read": Feature("read = h[:] * 2\nh[..., :8] = -1\nh = h + read", weight=2),
    "write_base_of_view": Feature("view = h[:]\nh.add_(1)\nh = view"),
    "write_into_empty": Feature("whole = torch.empty_like(h)\nwhole[:1], whole[1:] = h[:1], h[1:] * 2\nh = whole"),
    "write_by_out": Feature("shift = torch.empty_like(h)\ntorch.sin(h.detach(), out=shift)\nh = h + shift"),
    "write_foreach": Feature("torch._foreach_mul_([h], 0.5)"),
    "write_without_grad": Feature("with torch.no_grad():\n    h.clamp_(-0.3, 0.3)"),
    "write_detached": Feature("h.detach().mul_(0.5)"),
    "write_operand_later": Feature("offset = torch.ones_like(h[0, 0])\nh = h + offset", later="offset.mul_(3)"),
    "write_saved": Feature("h = h.tanh()\nh.mul_(2)", REFUSED, weight=0.5),
    "write_saved_later": Feature(
        "saved = h * 1\nh = saved.sin()", REFUSED | Trait.AFTER_CHUNKS, later="saved.add_(1)", weight=0.5
    ),
    # Writes that it does not
    "write_data": Feature("h.data.mul_(0.5)"),
    "write_data_later": Feature(later="h.data.mul_(0.5)", traits=Trait.AFTER_CHUNKS),
    "write_data_of_saved": Feature("h = h.tanh()\nh.data.mul_(0.5)\nh = h * 1"),
    "write_numpy": Feature("array_of(h)[..., :8] = 0"),
    "write_numpy_later": Feature("array = array_of(h)", later="array[..., :8] = 0"),
    "write_pointer": Feature("zero_first_row(h)"),
    "write_pointer_later": Feature(later="zero_first_row(h)", traits=Trait.AFTER_CHUNKS),
    "write_dlpack": Feature("torch.from_dlpack(h.detach()).mul_(0.5)"),
    "numpy_operand_refilled": Feature(
        "refilled = numpy_copy(torch.ones(h.shape[-1]))\nh = h + torch.from_numpy(refilled).to(h.dtype)",
        later="refilled[:] = -1",
    ),
    "write_data_before_backward": kept_for("written", "between", "h.data.mul_(0.5)", Trait.AFTER_CHUNKS),
    "write_numpy_before_backward": kept_for("shared", "between", "array_of(h)[..., :8] = 0", Trait.AFTER_CHUNKS),
    # Changes of metadata
    "transpose_in_place": Feature("h = h * 1\nh.transpose_(0, 1)\nh = h.sin().transpose(0, 1)"),
    "t_in_place": Feature("flat = h.flatten(0, -2) * 1\nflat.t_()\nh = flat.sin().t().reshape(h.shape)"),
    "unsqueeze_in_place": Feature("h.unsqueeze_(0)\nh = h[0] * 2"),
    "set_storage": Feature("alias = h.new_empty(0).set_(h.detach() * 2)\nh = h + alias.sin()"),
    "resize": Feature("grown = h.new_zeros(1).resize_(h.shape[-1]).fill_(0.5)\nh = h * grown"),
    "assign_data": Feature("h.data = h.data * 0.5"),
    "assign_data_later": Feature(later="h.data = h.data * 0.5", traits=Trait.AFTER_CHUNKS),
    "detach_in_place": Feature("cut = h * 2\ncut.detach_()\nh = h + cut.sin()"),
    "new_leaf": Feature(
        'leaf = h.detach().requires_grad_()\nS.kept["leaves"].append(leaf)\nh = h + leaf.sin()',
        EFFECT,
        end='for h in S.kept.pop("leaves", ()):\n    see("gradient of a leaf", h.grad)',
    ),
    # Hooks, and values that the program keeps
    "hook": on_gradient("h.register_hook(lambda gradient: None if gradient is None else gradient * 0.5)"),
    "hook_watches": on_gradient('h.register_hook(watcher("hook"))'),
    "hook_on_node": Feature("if h.grad_fn:\n    h.grad_fn.register_prehook(count_call)", EFFECT),
    "hook_after_use": Feature(
        'used, h = h, h / 2\nif used.requires_grad:\n    used.register_hook(watcher("used"))', EFFECT
    ),
    "hook_later": Feature(
        traits=EFFECT | Trait.AFTER_CHUNKS, later='if h.requires_grad:\n    h.register_hook(watcher("late"))'
    ),
    "retain_grad": on_gradient(
        'h.retain_grad()\n    S.kept["retained"].append(h)',
        end='for h in S.kept.pop("retained", ()):\n    see("retained gradient", h.grad)',
    ),
    "autograd_grad": on_gradient(
        'S.kept["asked"].append(h)',
        EFFECT | Trait.AFTER_CHUNKS,
        between="""
        for h in S.kept.pop("asked", ()):
            see("asked gradient", torch.autograd.grad(loss, h, retain_graph=True, allow_unused=True)[0])
        """,
    ),
    "side_loss": kept_for("side", "between", "loss = loss + 0.1 * h.float().square().mean()"),
    "read_later": Feature(traits=EFFECT, later='see("read later", h.detach().amax(-1))'),
    "read_after_backward": kept_for("read", "end", 'see("read after backward", h)'),
    "read_after_update": kept_for("logged", "last", 'see("read after the update", h.mean(-1))', Trait.AFTER_CHUNKS),
    # Randomness, and Python's own state
    "dropout": Feature("h = F.dropout(h, 0.2)", weight=2),
    "dropout_in_place": Feature("h = F.dropout(h, 0.2, inplace=True)"),
    "noise": Feature("h = (h + 0.1 * torch.randn(h.shape)).to(h.dtype)", weight=2),
    "constant_of_default_dtype": Feature("h = (h * (torch.arange(h.shape[-1]) / 7).cos()).to(h.dtype)"),
    "rrelu": Feature("h = F.rrelu(h.float(), training=True).to(h.dtype) * 1"),
    "own_generator": Feature("h = h * torch.empty_like(h).bernoulli_(0.8, generator=S.own)", EFFECT),
    "fresh_generator": Feature(
        "h = h + torch.rand_like(h[0]).normal_(generator=torch.Generator().manual_seed(S.step))"
    ),
    "forked_generator": Feature(
        "with torch.random.fork_rng(devices=()):\n    torch.manual_seed(S.step)\n    h = F.dropout(h, 0.2)"
    ),
    "unused_draw": Feature("torch.rand(3)"),
    "python_random": Feature("h = h * random.uniform(0.5, 1)", EFFECT),
    "numpy_random": Feature("h = h + torch.from_numpy(np.random.rand(h.shape[-1])).to(h.dtype)", EFFECT),
    "scalar_of_step": Feature("h = h * (1 - 0.1 * S.step) + S.step / 9", weight=2),
    "index_of_step": Feature("h = h.roll(S.step, -1) + h[..., S.step, None]"),
    "scalar_changed_before_backward": Feature("h = h * S.scale", EFFECT, between="S.scale *= 0.9"),
    "counted_call": Feature('h = h + 0.1 * (count("calls") % 3)', EFFECT),
    # Buffers
    "buffer_written": Feature(
        "self.centre.lerp_(h.detach().float().mean((0, 1)) + 1, 0.5)\nh = h - self.centre.to(h.dtype)",
        EFFECT,
        "self.centre = nn.Buffer(torch.zeros(W))",
    ),
    "buffer_data_written": Feature(
        "self.centre.data.lerp_(h.detach().float().mean((0, 1)) + 1, 0.5)\nh = h - self.centre.to(h.dtype)",
        EFFECT,
        "self.centre = nn.Buffer(torch.zeros(W))",
        weight=2,
    ),
    "buffer_written_after_read": Feature(
        "h = h + self.drift.to(h.dtype)\nself.drift.add_(0.1)", EFFECT, "self.drift = nn.Buffer(torch.zeros(W))"
    ),
    "buffer_replaced": Feature(
        "self.mean = (self.mean + h.detach().float().mean((0, 1)) + 1) / 2\nh = h - self.mean.to(h.dtype)",
        EFFECT,
        "self.mean = nn.Buffer(torch.zeros(W))",
    ),
    "buffer_shared_with_numpy": Feature(
        "h = h + self.shift.to(h.dtype)\nself.array += 0.1",
        EFFECT,
        "self.array = numpy_copy(torch.zeros(W))\nself.shift = nn.Buffer(torch.from_numpy(self.array))",
    ),
    "learned_scale": Feature("h = h * self.gain.to(h.dtype)", init="self.gain = nn.Parameter(torch.rand(W) + 0.5)"),
    # Code that cannot be seen into
    "function_pure": Feature("h = Swish.apply(h)"),
    "function_two_results": Feature("h = torch.add(*SineAndCosine.apply(h))"),
    "function_returns_view": Feature("h = Reverse.apply(h) * 1"),
    "function_counted": Feature("h = Counted.apply(h)", EFFECT),
    "function_noise": Feature("h = Noise.apply(h)"),
    "function_late_noise": Feature("h = LateNoise.apply(h)", EFFECT),
    "function_numpy_noise": Feature("h = NumpyNoise.apply(h)", EFFECT),
    "function_saves_noise": Feature("h = DropGradient.apply(h)", EFFECT),
    "function_marks_dirty": Feature("h = Dirty.apply(h)"),
    "function_marks_dirty_unseen": Feature("h = DirtyUnseen.apply(h)"),
    "function_writes_input": Feature("h = WritesInput.apply(h) + h"),
    "function_fills_output": Feature("h = FillsOutput.apply(h)"),
    "function_writes_in_backward": Feature("h = h.cos() + WritesSaved.apply(h)", EFFECT),
    "function_kernel_writes_in_backward": Feature(
        "h = h.cos() + KernelWritesSaved.apply(h)", EFFECT | Trait.UNOBTAINABLE
    ),
    "function_stashes": Feature("h = Stashes.apply(h)"),
    "function_inner_graph": Feature("h = InnerGraph.apply(h)"),
    "custom_op": Feature("h = sine_op(h)"),
    "custom_op_counted": Feature("h = counted_op(h)", EFFECT),
    "custom_op_noisy": Feature("h = noisy_op(h)", EFFECT),
    "custom_op_mutates": Feature("halve_op(h.detach())"),
    "torchscript": Feature("h = scripted(h)", EFFECT),
    "torchscript_dropout": Feature("h = scripted_dropout(h)", EFFECT),
    "vmap": Feature("h = torch.vmap(torch.sin)(h)", EFFECT, weight=0.5),
}


def within(context, traits=Trait.NONE, weight=1):
    return Feature(f"with {context}:\n    ...", traits, weight=weight)


# Each goes around a layer, the forward pass or the backward pass.
SETTINGS = {
    "autocast": within('torch.autocast("cpu", torch.bfloat16)', ROUGH, 2),
    "autocast_uncached": within('torch.autocast("cpu", torch.bfloat16, cache_enabled=False)', ROUGH, 0.5),
    "default_float64": within("setting(torch.set_default_dtype, torch.float64, torch.get_default_dtype())", weight=2),
    "default_bfloat16": within("setting(torch.set_default_dtype, torch.bfloat16, torch.get_default_dtype())", ROUGH),
    "default_device": within('torch.device("cpu")'),
    "math_attention": within("nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)", weight=2),
    "matmul_precision": within(
        'setting(torch.set_float32_matmul_precision, "medium", torch.get_float32_matmul_precision())', ROUGH
    ),
    "no_onednn": within("torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)"),
    "save_on_cpu": within("torch.autograd.graph.save_on_cpu()", Trait.HIDDEN),
    "saved_in_place": within(
        "torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept)", Trait.HIDDEN
    ),
    "saved_copies": within(
        "torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().clone()], lambda p: p[0])", Trait.HIDDEN
    ),
    "saved_rounded": within(
        "torch.autograd.graph.saved_tensors_hooks(pack_rounded, lambda packed: packed[0].to(packed[1]))",
        ROUGH | Trait.HIDDEN,
        0.5,
    ),
}


def checkpointed(is_reentrant, weight):
    code = f"def part(x):\n    ...\n    return x\nx = checkpoint(part, x, use_reentrant={is_reentrant})"
    return Feature(code, weight=weight)


CHECKPOINTS = {"checkpoint": checkpointed(False, 3), "checkpoint_reentrant": checkpointed(True, 1.5)}

# Each goes around a layer.
WRAPPERS = CHECKPOINTS | {
    "no_grad_inside": Feature("live = x\nwith torch.no_grad():\n    ...\nx = live + x / 2", weight=2),
    "inference_mode_inside": Feature("normal = x\nwith torch.inference_mode():\n    ...\nx = normal + x / 2", weight=2),
    "autocast_disabled": Feature('with torch.autocast("cpu", enabled=False):\n    x = x.float()\n    ...', weight=2),
    "layer_drop": Feature("if random.random() < 0.6:\n    ...", EFFECT, weight=2),
    "layer_drop_by_torch": Feature("if torch.rand(()) < 0.6:\n    ..."),
    "repeated": Feature("for _ in range(1 + S.step % 2):\n    ..."),
}

# Each turns token ids into `x`. Without one, the model is given floats.
EMBEDDINGS = {
    name: Feature("x = self.embed(x)", FIXED | traits, f"self.embed = nn.Embedding(CLASSES, D{options})", setup=setup)
    for name, options, traits, setup in (
        ("embedding", "", Trait.NONE, ""),
        ("embedding_max_norm", ", max_norm=3.0", EFFECT, ""),
        ("embedding_tied", "", Trait.NONE, "tie_embedding(model)"),
        ("embedding_tied_max_norm", ", max_norm=0.5", EFFECT, "tie_embedding(model)"),
    )
}

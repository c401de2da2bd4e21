"""What an op reads besides its operands, so that a rerun in backward can find it as forward did.

The default device is not here: both runtimes write it into the call.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.utils.deterministic

from . import compat


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _attribute(path: str) -> _Setting:
    owner, _, name = path.rpartition(".")
    holder = attrgetter(owner)(torch)
    return _Setting(partial(getattr, holder, name), partial(setattr, holder, name))


def _unless_mixed(setting: _Setting) -> _Setting:
    """PyTorch refuses to tell an older precision switch once the newer `fp32_precision` contradicts it."""

    def read() -> Any:
        with contextlib.suppress(RuntimeError):
            return setting.read()
        return None

    return _Setting(read, setting.write)


def _reduction(name: str) -> _Setting:
    """Newer versions set a second switch along with it."""
    matmul = torch.backends.cuda.matmul
    if not hasattr(matmul, f"{name}_split_k"):
        return _attribute(f"backends.cuda.matmul.{name}")
    return _Setting(partial(attrgetter(name, f"{name}_split_k"), matmul), partial(setattr, matmul, name))


def _autocast(device_type: str) -> Iterator[_Setting]:
    yield _Setting(partial(torch.is_autocast_enabled, device_type), partial(torch.set_autocast_enabled, device_type))
    yield _Setting(partial(torch.get_autocast_dtype, device_type), partial(torch.set_autocast_dtype, device_type))


def _uses_nnpack() -> bool:
    """Only its setter tells."""
    (is_enabled,) = torch.backends.nnpack.set_flags(True)
    torch.backends.nnpack.set_flags(is_enabled)
    return bool(is_enabled)


_OPS_WITH_A_PRECISION = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
# A switch stands before those that it overwrites, or that inherit from it.
_SETTINGS = (
    _Setting(torch.get_default_dtype, torch.set_default_dtype),
    *(setting for device_type in ("cpu", "cuda", "xpu", "mps") for setting in _autocast(device_type)),
    *(_Setting(*switch) for switch in compat.ATTENTION_SWITCHES),
    _unless_mixed(_Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)),
    _unless_mixed(_attribute("backends.cudnn.allow_tf32")),
    _attribute("backends.fp32_precision"),
    _attribute("backends.cudnn.fp32_precision"),
    # Assigning to this attribute would set that of all backends.
    _Setting(lambda: torch.backends.mkldnn.fp32_precision, partial(torch.backends.mkldnn.set_flags, None, None, None)),
    *(_attribute(f"backends.{op}.fp32_precision") for op in _OPS_WITH_A_PRECISION),
    *(_reduction(f"allow_{dtype}_reduced_precision_reduction") for dtype in ("fp16", "bf16")),
    _attribute("backends.cuda.matmul.allow_fp16_accumulation"),
    *(_attribute(f"backends.cudnn.{name}") for name in ("enabled", "benchmark", "deterministic")),
    *(_attribute(f"backends.mkldnn.{name}") for name in ("enabled", "deterministic")),
    _Setting(_uses_nnpack, torch.backends.nnpack.set_flags),
    _Setting(torch.backends.cuda.preferred_blas_library, torch.backends.cuda.preferred_blas_library),
    _Setting(torch.backends.cuda.preferred_linalg_library, torch.backends.cuda.preferred_linalg_library),
    _Setting(
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
    ),
    _attribute("utils.deterministic.fill_uninitialized_memory"),
    _Setting(torch.get_num_threads, torch.set_num_threads),  # it decides the order of a sum
    _Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),  # it has no getter
)


@dataclass(frozen=True)
class GlobalSettings:
    values: tuple[Any, ...]

    @staticmethod
    def now() -> GlobalSettings:
        return GlobalSettings(tuple([read() for read, _ in _SETTINGS]))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Most of these belong to the whole process, so only those that differ are touched."""
        present = GlobalSettings.now()
        with contextlib.ExitStack() as undo:
            if present != self:
                # Undoing an older precision switch overwrites the newer ones, so all are checked again at the end.
                undo.callback(present._write, self, contextlib.ExitStack())
                self._write(present, undo)
            yield

    def call(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.restored():
            return op(*args, **kwargs)

    def _write(self, replaced: GlobalSettings, undo: contextlib.ExitStack[Any]) -> None:
        for setting, wanted, other in zip(_SETTINGS, self.values, replaced.values, strict=True):
            # What could not be read on either side could not be put back.
            if wanted is not None and other is not None and (found := setting.read()) not in (wanted, None):
                setting.write(wanted)
                undo.callback(setting.write, found)

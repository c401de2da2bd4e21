"""What kind of thing a source names: a script, a sample, a folder, a configuration or a model on the hub."""

from __future__ import annotations

import os
import re
from typing import Any

from ..formats.text import read_json, source_name
from ..support.errors import InputError, no_such_file
from .configurations import check_sizes, library_of
from .options import ImportOptions

_SCRIPT = re.compile(r"(.+?\.py)(?::+([^/\\]*))?", re.IGNORECASE)
_FOLDERS = re.compile(r"""(?<![^\s'"`(=])(?:/|[A-Za-z]:\\|\\)(?:[^\s'"`/\\]+[/\\])*(?=[^\s/\\])""")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ANY_SUFFIX = re.compile(r"\.[a-z]{2,5}$", re.IGNORECASE)
_FILE_SUFFIX = re.compile(r"\.(json|gz|py|onnx|html|txt|ya?ml|pt|pth|pt2|ckpt|bin|gguf|safetensors)$", re.IGNORECASE)
# In a model's folder or repository, the first of these that is there describes it.
CONFIGURATION_FILES = ("config.json", "adapter_config.json", "unet/config.json", "transformer/config.json")


def is_script(source: str) -> bool:
    return bool(_SCRIPT.fullmatch(source))


def split_script(source: str) -> tuple[str, str]:
    """The file and the function of `train.py:build`. The function is `build` unless named."""
    match = _SCRIPT.fullmatch(source)
    assert match is not None
    return match[1], (match[2] or "build").strip().removesuffix("()")


def file_of(source: str) -> str:
    """The file that a source is read from, which need not exist. Every reader finds it by this rule."""
    if source.startswith("sample:") and not os.path.exists(source):
        from .samples import sample_path

        return str(sample_path(source))
    if os.path.isdir(source):
        paths = [os.path.join(source, name) for name in CONFIGURATION_FILES]
        return next(filter(os.path.exists, paths), paths[0])
    return split_script(source)[0] if is_script(source) else source


def locate(source: str, options: ImportOptions, names_need_sizes: bool = True) -> str:
    """The source, or the file it stands for. So that no typo is looked up on the hub, a name needs a size."""
    path = file_of(source)
    if os.path.isdir(source):
        if not os.path.exists(path):
            raise InputError(f"{source}: this is a folder, and has no config.json. Name a graph file or a model.")
        return path
    may_be_name = _could_be_on_hub(path)
    if not (path == "-" or os.path.exists(path) or (may_be_name and (options.sizes or not names_need_sizes))):
        raise no_such_file(path, " For a Hugging Face model of that name, add --batch and --seq." * may_be_name)
    return source if is_script(source) else path


def without_folders(text: str, source: str) -> str:
    """For what goes into a graph, which is made to be shared: each path is cut to its file's name."""
    if os.path.isfile(path := file_of(source)):
        text = text.replace(path, os.path.basename(path))
    # The usual folders go first, since the pattern cannot tell where a path with a space in it ends.
    folders = {os.path.dirname(os.path.realpath(path)), os.getcwd(), os.path.expanduser("~")}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder.rstrip(os.sep) + os.sep, os.sep)
    return _FOLDERS.sub("", text)


def read_source_json(path: str) -> Any:
    """Strict JSON, except that a Hugging Face configuration may hold Infinity, as some on the hub do."""
    content = read_json(path, may_hold_infinity=is_configuration)
    if is_configuration(content):
        check_sizes(content, source_name(path))  # at once, where its builder would first spend seconds on imports
    return content


def is_configuration(content: Any) -> bool:
    return isinstance(content, dict) and "values" not in content and library_of(content) is not None


def _could_be_on_hub(source: str) -> bool:
    """A name with an owner may end like a file, as openai/whisper-small.en does."""
    folder = os.path.dirname(source)
    suffix = _FILE_SUFFIX if folder else _ANY_SUFFIX
    return bool(_HUB_NAME.fullmatch(source)) and not suffix.search(source) and not os.path.isdir(folder)

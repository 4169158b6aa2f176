"""Writes a merged model as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

from pathlib import Path

from sapwood.runs.prompting import Prompting
from sapwood.system.extras import require_extra


def require_gguf(model_name: str) -> None:
    """Refuses a model that can't be written as GGUF, without reading its weights."""
    require_extra("gguf", "gguf")
    from sapwood.commands.gguf.source import read_source

    read_source(model_name)


def write_gguf(merged: Path, out: Path, prompting: Prompting) -> None:
    """Writes `model.gguf` and `Modelfile` into the existing folder `out`, from a whole `transformers` model."""
    require_extra("gguf", "gguf")
    from sapwood.commands.gguf.writer import write

    write(merged, out, prompting)


def write_modelfile(merged: Path, prompting: Prompting) -> None:
    """Adds a Modelfile to a merged folder, if the model is one that `require_gguf` accepts. It needs no extra."""
    from sapwood.commands.gguf.modelfile import add_to_folder

    add_to_folder(merged, prompting)

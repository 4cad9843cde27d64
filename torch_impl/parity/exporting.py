"""Exporting the CPU decoder to ONNX, and saving the graphs only if they match the oracle.

After a change to the model's code, run `python -m torch_impl.parity.exporting` to regenerate the shipped exports. With
the arguments CONFIG_JSON and PATH, it exports that `ModelConfig` to PATH instead.
"""

import json
import sys
from pathlib import Path

from reference.config import ModelConfig
from reference.runtime.model_folder import load_model
from torch_impl.decoding.exported.cache_key import get_export_file_name
from torch_impl.decoding.exported.store import SHIPPED_DIRECTORY, write_export
from torch_impl.export.onnx_tracing import export_graphs
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance
from torch_impl.parity.decoding import compare_exported
from torch_impl.training.presets import PRESETS


def write_verified_export(config: ModelConfig, path: Path) -> None:
    """Export the architecture of `config` to `path`, or raise `ParityError` if the graphs differ from the oracle."""
    graphs = export_graphs(config)
    case = Case(config.with_overrides({"vocab_size": 200}), ((30, 20), (2, 25), (9, 1)))
    assert_within_tolerance(compare_exported(case, graphs))
    write_export(graphs, path)


def regenerate_shipped_exports() -> None:
    """Write the exports of the bundled model and of every preset to `SHIPPED_DIRECTORY`, and delete stale ones."""
    configs = [load_model().config, *(preset.model for preset in PRESETS.values())]
    configs_by_path = {SHIPPED_DIRECTORY / get_export_file_name(config): config for config in configs}
    for path, config in configs_by_path.items():
        write_verified_export(config, path)
    for path in SHIPPED_DIRECTORY.glob("*.zip"):
        if path not in configs_by_path:
            path.unlink()


def main(arguments: list[str]) -> None:
    if not arguments:
        regenerate_shipped_exports()
        return
    config_json, path = arguments
    try:
        write_verified_export(ModelConfig(**json.loads(config_json)), Path(path))
    except Exception as error:  # the exporter raises many types, and the parent process reports only one line
        sys.exit(_format_root_cause(error))


def _format_root_cause(error: BaseException) -> str:
    """Return the first line of the innermost cause of `error`, which torch's exporter wraps in long messages."""
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


if __name__ == "__main__":
    main(sys.argv[1:])

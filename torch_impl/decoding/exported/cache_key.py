"""The file name of an export: a hash of everything that its graphs depend on, so that a stale export is never run."""

import dataclasses
import hashlib
import io
import json
import tokenize
from pathlib import Path

import reference.config
from reference.config import ModelConfig

PACKAGE_DIRECTORY = Path(__file__).parents[2]
# The source files that define the graphs, as glob patterns relative to PACKAGE_DIRECTORY.
TRACED_FILES = ["model/*.py", "decoding/beams.py", "decoding/step.py", "decoding/interface.py", "export/onnx_*.py"]
# The graphs accept any vocabulary size, and apply no dropout.
UNTRACED_OPTIONS = ["vocab_size", "dropout", "inner_dropout"]


def get_export_file_name(config: ModelConfig) -> str:
    """Return "ARCHITECTURE-CODE.zip", from the hashes of `config` and of the traced code and its constants."""
    architecture = dataclasses.asdict(config) | dict.fromkeys(UNTRACED_OPTIONS)
    constants = {}
    for name, value in vars(reference.config).items():
        if name.isupper() and isinstance(value, int | float):
            constants[name] = value
    code = []
    for pattern in TRACED_FILES:
        for path in sorted(PACKAGE_DIRECTORY.glob(pattern)):
            code.append(extract_code_tokens(path.read_text(encoding="utf-8")))
    return f"{_hash_json(architecture)}-{_hash_json([constants, code])}.zip"


def extract_code_tokens(source: str) -> list[str]:
    """Return the tokens of the Python module `source`, without comments, docstrings, blank lines or line wrapping.

    Unlike `ast.dump` and bytecode, the tokens are the same in every supported Python version.
    """
    tokens: list[str] = []
    statement: list[tokenize.TokenInfo] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type in (tokenize.INDENT, tokenize.DEDENT):
            tokens.append(tokenize.tok_name[token.type])
        elif token.type == tokenize.NEWLINE:
            is_docstring = all(member.type == tokenize.STRING for member in statement)
            if not is_docstring:
                tokens += [member.string for member in statement]
                tokens.append("\n")
            statement = []
        elif token.type not in (tokenize.COMMENT, tokenize.NL):
            statement.append(token)
    return tokens


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]

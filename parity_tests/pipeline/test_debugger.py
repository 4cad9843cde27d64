"""`python -m reference`."""

import builtins
import dataclasses
import dis
import functools
import inspect
import io
import re
import shlex
import subprocess
import sys
import typing
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from parity_tests.pipeline.command_line import CommandResult
from reference.__main__ import main
from reference.backward import layers as layers_backward
from reference.backward import options
from reference.backward.training import sample_weights, train
from reference.config import ModelConfig
from reference.debugger.break_names import MATH_MODULES
from reference.debugger.tables import get_display_width
from reference.debugger.toy import TOY_MODEL_SETTINGS, create_toy_session, get_differentiable_config
from reference.runtime.model_folder import load_model, save_model
from reference.runtime.translator import load

WALKTHROUGH = Path(__file__).parents[2] / "docs/walkthrough.md"
SOURCE_TOKENS = ["我", "爱", "你", "</s>", "<pad>"]  # of the third toy pair
TARGET_TOKENS = ["<s>", "i", "love", "you"]
TOY_TRANSLATIONS = "i like you * i hate you * i love you * he like you *"
load_cached = functools.cache(load)


def run_reference(*arguments, stdin=""):
    """Run `python -m reference` in this process, with a terminal width of 80 columns."""
    stdout = io.TextIOWrapper(io.BytesIO(), newline="\n", write_through=True)
    stderr = io.TextIOWrapper(io.BytesIO(), newline="\n", write_through=True)
    status = 0
    with (
        patch.multiple(sys, argv=["reference", *map(str, arguments)], stdin=io.StringIO(stdin)),
        patch.dict("os.environ", COLUMNS="80"),
        patch.object(builtins, "show", None, create=True),
        patch("reference.debugger.command.load", load_cached),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as system_exit:
            status = system_exit.code
    return CommandResult(status, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode())


def get_output(*arguments, stdin=""):
    """Run the command, assert that it succeeds, and return its stdout."""
    status, stdout, stderr = run_reference(*arguments, stdin=stdin)
    assert status == 0
    assert stderr == ""
    return stdout


def find_rows(text, first_cell):
    """Return the lines of `text` that start with the word `first_cell`, split at whitespace."""
    return [line.split() for line in text.splitlines() if line.split()[:1] == [first_cell]]


def parse_negative_number(text):
    return float(re.search("-[0-9.]+", text)[0])


@pytest.fixture(scope="module")
def untrained_model_arguments(tmp_path_factory):
    """The arguments that select greedy search and a tiny random model with the bundled tokenizer."""
    bundled_model = load_model()
    directory = tmp_path_factory.mktemp("untrained")
    settings = TOY_MODEL_SETTINGS | {"vocab_size": len(bundled_model.tokenizer), "dropout": 0.1}
    config = get_differentiable_config().with_overrides(settings)
    weights = sample_weights(config, np.random.default_rng(0))
    save_model(dataclasses.replace(bundled_model, config=config, weights=weights), directory)
    return "--model", directory, "--beam", "1"


def test_default_output_fits_24_lines_and_torch_is_not_imported():
    arguments = [sys.executable, "-X", "importtime", "-m", "reference", "猫が好きです。"]
    result = subprocess.run(arguments, capture_output=True, encoding="utf-8", check=True)
    lines = result.stdout.splitlines()
    assert lines[-1] == "我喜欢猫。"
    assert len(lines) <= 24
    [header] = find_rows(result.stdout, "input")
    [first_step] = find_rows(result.stdout, "<s>")
    assert header[2:] == lines[0].split()[1:]
    assert sum(int(percentage.rstrip("%")) for percentage in first_step[2:]) == pytest.approx(100, abs=3)
    assert find_rows(result.stdout, "after")[0][3] == first_step[1] == lines[1].split()[1]
    assert "numpy" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize("option", ["-h", "--help"])
def test_help_describes_break_names(option):
    assert "decoder.1.cross_attention.d_weights" in get_output(option)


def test_all_lists_tensors_and_gradients(untrained_model_arguments):
    output = get_output(*untrained_model_arguments, "--all", "--target", "猫")
    for name in ("weights", "d_weights"):
        assert find_rows(output, f"decoder.0.cross_attention.{name}")[0][1:3] == ["B=1", "H=2"]


@pytest.mark.parametrize("arguments", [[], ["--search"], ["--all"], ["--show", "encoder.0.self_attention.weights"]])
def test_output_for_long_sentence_fits_80_columns(arguments):
    output = get_output("昨日、駅の近くの店で鰻を食べてから、友達と映画を見ました。", "--beam", "1", *arguments)
    assert max(map(get_display_width, output.splitlines()[:-1])) <= 80


def test_target_prints_consistent_loss_gradients_and_update(untrained_model_arguments):
    output = get_output(*untrained_model_arguments, "--target", "我爱猫。")
    loss_section, gradient_section, update_section = re.split(r"\n[123]\. ", output)[1:]
    [[_, mean_loss]] = find_rows(loss_section, "mean")
    token_losses = [float(match) for match in re.findall(r"% +(\d+\.\d+)", loss_section)]
    assert np.mean(token_losses) == pytest.approx(float(mean_loss), abs=1e-3)

    # The label's logit has the most negative gradient.
    assert find_rows(gradient_section, "<s>")[0][1] == find_rows(loss_section, "<s>")[0][1]
    analytic_derivative = float(find_rows(gradient_section, "backward")[-1][-1])
    complex_step_derivative = float(find_rows(gradient_section, "complex")[-1][-1])
    assert analytic_derivative == pytest.approx(complex_step_derivative)

    [[_, old_loss, new_loss]] = find_rows(update_section, "loss")
    assert float(new_loss) < float(old_loss) == float(mean_loss)
    assert output.splitlines()[-1] == get_output(*untrained_model_arguments).splitlines()[-1]


def test_train_prints_the_training_losses_and_converges():
    output = get_output("--train")
    assert "*" not in find_rows(output, "0")[0]
    assert " ".join(find_rows(output, "60")[0][2:]) == TOY_TRANSLATIONS
    session = create_toy_session({})
    losses = [loss for loss, _ in train(session.weights, session.config, session.recipe, session.batch)]
    for step in (0, 20):
        assert find_rows(output, str(step))[0][1] == f"{losses[step]:.4f}"


def test_search_prints_each_step_and_the_stop_reason():
    output = get_output("--search", "--beam", "3", "--all")
    steps = output.split("\nStep ")[1:]
    assert len(find_rows(steps[0], "live")) == 3
    log_probs = [float(row[1]) for row in find_rows(steps[1], "live") + find_rows(steps[1], "pruned")]
    assert len(log_probs) == 9
    assert log_probs == sorted(log_probs, reverse=True)
    best_row = [row for row in find_rows(output, "finished") if "best" in row][-1]
    assert "".join(best_row[2 : best_row.index("</s>")]) == output.splitlines()[-1] == "我喜欢猫。"
    assert "Search stopped because no" in output


def test_search_reports_reaching_the_length_limit(untrained_model_arguments):
    assert "Search stopped at the limit of " in get_output(*untrained_model_arguments, "--search")


def test_pdb_stops_at_the_embedding_lookup_inside_beam_search():
    output = get_output("--pdb", stdin="next\np rows_BTD.ndim\nup 2\nquit\n")
    assert '-> rows_BTD = params["table"][ids_BT]' in output
    assert "(Pdb) 3" in output
    assert "beam_search()" in output


def test_break_stops_before_the_named_tensor_with_its_inputs_in_scope():
    stdin = "p 'masked_BHTS' in locals(), 'weights_BHTS' in locals()\nup 4\np index\ncontinue\n"
    output = get_output("--break", "decoder.1.cross_attention.weights", stdin=stdin)
    assert "-> weights_BHTS = softmax(masked_BHTS)" in output
    assert "(True, False)" in output
    assert "(Pdb) 1\n" in output


@pytest.mark.parametrize(
    ("name", "source_line"),
    [
        ("loss", "log_probs_BTV = log_softmax(logits_BTV)"),
        ("backward", "require_derivative(config)"),
        ("update", "step = len(history)"),
        ("weight_update", "decay = weight_decay"),
        ("search", "token = int("),
        ("encoder.0.self_attention.d_scores", "d_scores_BHTS = "),
        ("decoder.0.feed_forward.expand.d_weight", "d_weight_FD = "),
    ],
)
def test_break_accepts_a_stage_a_function_or_a_gradient(name, source_line, untrained_model_arguments):
    assert f"-> {source_line}" in get_output(*untrained_model_arguments, "--break", name, stdin="quit\n")


@pytest.mark.parametrize(
    ("arguments", "pdb_input", "expected"),
    [
        ("--search --step 3", "p length, len(live[0][1])", "(3, 2)"),
        ("--step 3 --beam 1", "p len(ids)", "2"),
        ("--step 2 --break decoder.1.cross_attention.weights", "p masked_BHTS.shape[2]", "2"),
        ("--train --step 3 --break update", "p len(history)", "3"),
        ("--train --step 2", "up\np len(history)", "1"),
    ],
)
def test_step_selects_the_loop_iteration(arguments, pdb_input, expected):
    assert f"(Pdb) {expected}\n" in get_output(*arguments.split(), stdin=f"{pdb_input}\nquit\n")


@pytest.mark.parametrize(
    ("arguments", "translation"),
    [
        ("--pdb --beam 1", "我喜欢猫。"),
        ("--break output.logits --beam 1", "我喜欢猫。"),
        ("--train --step 2", TOY_TRANSLATIONS),
    ],
)
def test_continue_prints_the_translation_and_quit_does_not(arguments, translation):
    last_line = get_output(*arguments.split(), stdin="continue\n").splitlines()[-1]
    assert " ".join(last_line.split()).endswith(translation)
    assert get_output(*arguments.split(), stdin="quit\n").splitlines()[-1].strip() == "(Pdb)"


def test_continue_prints_the_result_of_the_debugged_search():
    output = get_output("--step", "2", "--beam", "1", stdin="!log_probs_V[END] = 1.0\ncontinue\n")
    assert output.splitlines()[-1] == find_rows(get_output("--beam", "1"), "target:")[0][1]


@pytest.mark.parametrize("pdb_input", ["help show", "help(show)", "show", "show()"])
def test_show_has_help_in_pdb(pdb_input):
    assert "show(weights_BHTS, B=0, H=1)" in get_output("--train", "--pdb", stdin=f"{pdb_input}\nquit\n")


@pytest.mark.parametrize(
    ("name", "pdb_input", "column_labels", "row_labels"),
    [
        ("encoder.0.self_attention.mixed", "show(weights_BHTS, B=2, H=1)", SOURCE_TOKENS, SOURCE_TOKENS),
        ("decoder.0.self_attention.mixed", "show(masked_BHTS, B=2, H=1)", TARGET_TOKENS, TARGET_TOKENS),
        ("decoder.0.cross_attention.mixed", "show(weights_BHTS, B=2, H=1)", SOURCE_TOKENS, TARGET_TOKENS),
        ("decoder.0.cross_attention.mixed", "show(2 * weights_BHTS, 'BHTS', B=2, H=1)", SOURCE_TOKENS, TARGET_TOKENS),
        ("decoder.0.cross_attention.weights", "step\nshow(scores_NS, B=2, H=1)", SOURCE_TOKENS, TARGET_TOKENS),
        ("decoder.0.cross_attention.d_products", "show(d_scores_BHTS, B=2, H=1)", SOURCE_TOKENS, TARGET_TOKENS),
        ("decoder.0.cross_attention.d_products", "show(tape['scores_BHTS'], B=2, H=1)", SOURCE_TOKENS, TARGET_TOKENS),
        ("decoder.0.self_attention.mixed", "up 3\nshow(memory_BSD, B=2)", list("01234567"), SOURCE_TOKENS),
    ],
)
def test_show_prints_aligned_tables_with_token_labels(name, pdb_input, column_labels, row_labels):
    output = get_output("--train", "--break", name, stdin=f"{pdb_input}\nquit\n")
    table_start = output.index(" \\ ") - 1  # the corner cell, such as "T \ S"
    table_lines = output[table_start:].split("\n(Pdb)")[0].splitlines()
    assert table_lines[0].split()[3:] == column_labels
    assert [line.split()[0] for line in table_lines[1:]] == row_labels
    assert len(set(map(get_display_width, table_lines))) == 1
    assert get_display_width("我a") == 3


def test_show_prints_hypotheses_and_top_tokens():
    stdin = "show(live)\np live[0][0]\nshow(log_probs_V)\np log_probs_V.max()\nquit\n"
    responses = get_output("--step", "2", stdin=stdin).split("(Pdb) ")[1:5]
    hypothesis_table, best_log_prob, top_token_table, max_log_prob = responses
    first_token = find_rows(get_output(), "target:")[0][1]
    assert hypothesis_table.split()[:2] == [f"{parse_negative_number(best_log_prob):.3f}", first_token]
    top_value = float(top_token_table.splitlines()[-1].split()[1])
    assert top_value == pytest.approx(parse_negative_number(max_log_prob), abs=0.01)


def iterate_unsupported_settings():
    """Yield "name=value" for sample values that have no analytic derivative. Only a new model option has any."""
    supported_values = options.get_supported_values()
    for field in dataclasses.fields(ModelConfig):
        sample_values = typing.get_args(field.type) or {bool: [False, True], int: [1, 2], float: [0.1]}[field.type]
        for value in sample_values:
            if value not in supported_values.get(field.name, sample_values):
                yield f"{field.name}={value}"


def collect_math_lines():
    """Return the (file name, line number) of every executable line in the functions of `MATH_MODULES`."""
    lines = set()
    for module_name in MATH_MODULES:
        for _, function in inspect.getmembers(import_module(module_name), inspect.isfunction):
            if function.__module__ != module_name:
                continue
            code = function.__code__
            for _, line_number in dis.findlinestarts(code):
                if line_number not in (None, code.co_firstlineno):
                    lines.add((code.co_filename, line_number))
    return lines


@pytest.mark.skipif(not WALKTHROUGH.exists(), reason="needs a checkout")
def test_documented_commands_execute_every_line_of_the_math_modules():
    unexecuted_lines = collect_math_lines()
    assert len(unexecuted_lines) > 300
    file_names = {file_name for file_name, _ in unexecuted_lines}

    def on_line(frame, event, _):
        unexecuted_lines.discard((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    section = WALKTHROUGH.read_text(encoding="utf-8").split("## Debugging")[1]
    commands = re.findall(r"^\|.*`python -m reference(.*)` \|$", section, re.MULTILINE)
    previous_trace_function = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in file_names else None)
    try:
        for command in commands:
            arguments = shlex.split(command)
            if "--train" in arguments:
                arguments += ["--set", "steps=1"]
            get_output(*arguments)
        for setting in iterate_unsupported_settings():
            run_reference("--train", "--set", setting)  # runs the forward pass, and then exits with an error
    finally:
        sys.settrace(previous_trace_function)
    assert sorted(unexecuted_lines) == []


def test_option_without_derivative_is_reported_and_allows_forward_breakpoints(monkeypatch):
    monkeypatch.setitem(options.CHOICES, "activation", ["relu"])
    swiglu_arguments = ["--train", "--set", "activation=swiglu"]
    for extra_arguments in ([], ["--break", "output.d_logits"]):
        status, _, stderr = run_reference(*swiglu_arguments, *extra_arguments)
        assert status == 2
        assert "no derivative is written for activation=swiglu" in stderr
    output = get_output(*swiglu_arguments, "--break", "encoder.0.feed_forward.gates", stdin="quit\n")
    assert "-> gates_BTF = " in output


def test_incorrect_derivative_fails_the_gradient_check(monkeypatch, untrained_model_arguments):
    monkeypatch.setattr(layers_backward, "rms_norm_backward", lambda tape, d_normed: d_normed)
    for arguments in (["--train"], [*untrained_model_arguments, "--target", "猫"]):
        _, _, stderr = run_reference(*arguments)
        assert "gradient check failed" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train --break decoder.0.cross_atention.weights", "did you mean decoder.0.cross_attention.weights"),
        ("--train --break scores", "decoder.0.cross_attention.scores?"),
        ("--model nowhere", "nowhere"),
        ("''", "one sentence"),
        ("--target ' '", "--target takes 1 to"),
        ("--target 猫 --set width=8", "only --train can set width"),
        ("--set smoothing=0.1", "--set requires"),
        ("--search --step 99", "fewer steps"),
        ("--step 0", "--step must be at least 1, not 0"),
        ("--beam 0", "beam must be"),
        ("--beam x", "--beam"),
        ("--pdb --show output.logits", "--show cannot be combined"),
        ("--train --set steps=1 --break gelu", "breakpoint gelu was not reached"),
        ("--train 猫", "built-in model"),
        ("--train --set widht=4", "did you mean width"),
        ("--train --set width=100000", "use `twinformer train`"),
        ("--train --set steps=100000", "steps must be"),
    ],
)
def test_invalid_arguments_exit_with_status_2_and_a_message(arguments, message):
    status, _, stderr = run_reference(*shlex.split(arguments))
    assert status == 2
    assert message in stderr

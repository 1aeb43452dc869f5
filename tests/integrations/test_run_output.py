"""Unit tests of reward parsing and placeholder substitution."""

import math
import random
import re
import tracemalloc
from types import SimpleNamespace

import pytest

import qomax
from qomax_server.errors import InvalidArgument
from qomax_server.runner.command import build_arguments
from qomax_server.runner.command_checks import check_placeholders
from qomax_server.runner.number_formats import RewardParseError
from qomax_server.runner.output_parser import OutputTail, RewardParser
from qomax_server.runner.terminal import TerminalRenderer


def parse_output(output, pattern=None, chunk_size=2**16, *, is_truncated=False):
    parser = RewardParser(pattern and re.compile(pattern))
    for start in range(0, len(output), chunk_size):
        parser.write(output[start : start + chunk_size])
    return parser.parse_reward(is_truncated=is_truncated)


@pytest.mark.parametrize("chunk_size", [1, 3, 2**16])
@pytest.mark.parametrize(
    ("output", "pattern", "expected_reward"),
    [
        (b"-7.5e-05", None, -7.5e-05),
        (b"1\n2\n  +.5E+3\t\n\n \n", None, 500),
        (b"epoch 1\r\n0.25\r\n\r\n", None, 0.25),
        (b" 10%|#  |\r100%|###|\r\x1b[K0.25\n", None, 0.25),
        (b"\x1b[1;32m0.25\x1b(B\x1b[m\n\x1b[?25h\x1b]0;title 7\x07", None, 0.25),
        (b"\xff\xfe\x00 caf\xe9\n3\n", None, 3),
        ("\ufeff\N{MINUS SIGN}3\n".encode(), None, -3),
        (b"7\x1b[2K\x1b[1G0.93\n", None, 0.93),
        (b"7\b0.93\n", None, 0.93),
        (b"0.90\b\b31\n", None, 0.31),
        (b"0.935\b \b\n", None, 0.93),
        (b"0.93\r\r\n", None, 0.93),
        (b"0.93\n7\r \r", None, 0.93),
        (b"0.123456\r0.93\x1b[K\n", None, 0.93),
        (b"0.123456\r0.93    \n", None, 0.93),
        (b"first line\nlast line\x1b8\n0.93\n", None, 0.93),
        (b"\x1b7\xff\n\xfe\n\xfd\x1b8\x1bM\n0.93\n", None, 0.93),
        (b"77\x1b[2D0.93\n", None, 0.93),
        (b"77\x1b[1K0.93\n", None, 0.93),
        (b"770.93\r\x1b[2P\n", None, 0.93),
        (b"770.93\r\x1b[2X\n", None, 0.93),
        (b"\x1b77\x1b80.93\n", None, 0.93),
        (b"0.93\n\x1b[s7\n8\x1b[u\x1b[J", None, 0.93),
        (b"0.93\n7\n\x1b[A\x1b[2K", None, 0.93),
        (b"log\n" * 300 + b"7\n8\n\x1b[2F\x1b[J0.93\n", None, 0.93),
        (b"a\n0.11\x1b[Ab\n0.93\n", None, 0.93),
        (b"7\x1b[H\x1b[2J0.93\n", None, 0.93),
        (b"\x1b[99999999999999999999C\x1b[999999999B\x1b[999999999C0.93", None, 0.93),
        (b"loss=0.9\b\b\b0.31\n", r"loss=(\S+)", 0.31),
        (b"\r 50% loss=0.52]\r100% loss=0.31]\n", r"loss=([\d.]+)", 0.31),
        (b"-Infinity\n", None, -math.inf),
        (b"loss=1\nloss=2 loss=-7.5e-05 lr=3\nbye 4\n", r"loss=(\S+)", -7.5e-05),
        (b"loss: \x1b[1m3\x1b[0m\r\n", r"^loss: (.*)$", 3),
        (b"took 3 s, scored 4.5.\n", r"\d+(?:\.\d+)?", 4.5),
        (b"los=3\n", r"loss?=(\S+)", 3),
        (b"LOSS=3\n", r"(?i)loss=(\S+)", 3),
        (b"3\n", r"loss|(\d+)", 3),
        (b"7,0.5,9\n", r"^\d+,([\d.]+),", 0.5),
        (b"loss=5, lr=3\n", r"loss=(\d+(\.\d+)?)", 5),
        (b"\r 50% [1.0it/s, loss=0.52]\r100% [1.0it/s, loss=0.31]\n", r"loss=(\S+)", 0.31),
        (b"loss=0.31, lr=3\n", r"loss=(\S+)", 0.31),
        (b"(loss=-3e-2).\n", r"loss=(\S+)", -0.03),
        (b"loss=0.31.\n", r"loss=(\S+)", 0.31),
        (b'loss="0.31",\n', r"loss=(\S+)", 0.31),
        (b"loss=tensor(0.31, device='cuda:0')\n", r"loss=(\S+)", 0.31),
        (b"_objective = 123;\n----------\n", r"_objective = (\S+)", 123),
        (b'{"loss": 0.31}\n', r'"loss": (\S+)', 0.31),
        (b"   1.0D-03\n", None, 0.001),
        (b"tensor(0.9300, grad_fn=<MeanBackward0>)\n", None, 0.93),
        (b"np.float64(0.9)\n", None, 0.9),
        (b"[1] 0.93\n", None, 0.93),
        (b'{"reward": 1}\n {"reward": -2e-3, "cost": "x"}\r\n', None, -0.002),
        ('{"text": "a\u2028b\x85", "reward": "0.5"}'.encode(), None, 0.5),
    ],
)
def test_parses_reward(output, pattern, expected_reward, chunk_size):
    assert parse_output(output, pattern, chunk_size) == expected_reward


@pytest.mark.parametrize(
    ("output", "pattern", "expected_error"),
    [
        (b"\n \n", None, "nothing was printed"),
        (b"0.5\ndone\n", None, "'done', is not one number"),
        (b"score: 0.5\n", None, "--pattern"),
        (b"1 2\n", None, "not one number"),
        (b"0.93\r\x1b[K", None, "nothing was printed"),
        (b"100%|###|\r0.93\n", None, "'0.93|###|', is not one number"),
        (b"0.123456\r0.93\n", None, "overwritten text"),
        (b"1.25e-05\r0.93\n", None, "overwritten text"),
        (b"0.123456\r0.93\n\x1b[A\n", None, "overwritten text"),
        (b"loss=0.123456\rloss=0.93\n", r"loss=(\S+)", "overwritten text"),
        (b"loss=0.123456\rloss=0.93\n", r"loss=([\d.]+)", "overwritten text"),
        (b"loss=0.123456\rloss=0.93\n", r"[\d.]+", "overwritten text"),
        (b"95%\n", None, "not one number"),
        (b"1_000\n", None, "not one number"),
        (b"1\xff2\n", None, "not one number"),
        (b"1,234.5\n", None, "comma"),
        (b"0,95\n", None, "comma"),
        ("0.5\n".encode("utf-16"), None, "not one number"),
        (b"0.5\n", r"loss=(\S+)", "matches no line"),
        (b"loss=1\nloss=oops\n", r"loss=(\S+)", "'oops', is not one number"),
        (b"loss=\n", r"loss=(\d+)?", "not one number"),
        (b"loss=7.5e-05\n", r"loss=([\d.]+)", "only part"),
        (b"loss=7.5e-05\n", r"[\d.]+", "only part"),
        (b"loss=-7.5\n", r"([\d.]+)", "only part"),
        (b"loss=-7.5\n", r"loss.*?([\d.]+)", "only part"),
        (b"loss=7.5\n", r"loss.*(\d+)", "only part"),
        (b"loss=7.5e-05 ok\n", r"loss=([\d.]+).*ok", "only part"),
        (b"loss=0,95\n", r"loss=([\d.]+)", "only part"),
        (b"loss=123\n", r"loss=.*(\d+)", "only part"),
        *(
            (f"loss=1\nloss={text}\n".encode(), r"loss=(\S+)", "comma")
            for text in ["1,234", "0,31", "1,234,", "0,31]", "1,234.5;", "1.234,5"]
        ),
        *(
            (f"loss=1\nloss={text} 2\n".encode(), r"loss=(\S+)", "not one number")
            for text in ["1;2", "95%", "1.5k", "12:30", "1'234", "[0.31,", "(3)", "1/2", "0.3..."]
        ),
        (b"[1] 0.93 0.5\n", None, "not one number"),
        (b"tensor([0.93, 0.5])\n", None, "not one number"),
        (b'{"loss": 0.31, "epoch": 3}\n', None, "one of ['loss', 'epoch'] as --reward-key"),
        (b'{"reward": true}\n', None, "'true', is not one number"),
        (b'{"reward": [1]}\n', None, "not one number"),
        (b'{"reward": 0,31}\n', None, "not valid JSON"),
        (b"{'reward': 1}\n", None, "not valid JSON"),
        (b'{\n  "reward": 1\n}\n', None, "print JSON as one line"),
    ],
)
@pytest.mark.parametrize("chunk_size", [1, 2**16])
def test_rejects_missing_or_ambiguous_reward(output, pattern, expected_error, chunk_size):
    with pytest.raises(RewardParseError, match=re.escape(expected_error)):
        parse_output(output, pattern, chunk_size)


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("value", ["nan", "-nan", "NaN", "inf", "-Infinity"])
@pytest.mark.parametrize(
    ("template", "pattern"),
    [
        ("loss={0}", r"loss=([\d.]+)"),
        ("loss={0}", r"loss=(?P<loss>-?\d+\.\d+)"),
        ("loss={0}", r"(?<=loss=)[\d.]+"),
        ("loss={0}", r"[\d.]+"),
        ("train={0} test={0} step=3", r"train=[\d.]+ test=([\d.]+) step=\d+"),
        ("(loss) {0}", r"(?x) [(] (?:loss) \) \s # (comment)" "\n" r"(0\.\d)"),
    ],
)
def test_non_finite_value_replaces_earlier_match(template, pattern, value, separator):
    output = separator.join([template.format(0.2), template.format(value)]) + "\ndone\n"
    assert str(parse_output(output.encode(), pattern)) == str(float(value))


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("value", ["-0.3", "+0.3", "1e-05", "3", ".5", "   0.3", "None", "*****"])
def test_unmatched_value_invalidates_earlier_match(value, separator):
    output = f"loss=0.2{separator}loss={value}\ndone\n"
    with pytest.raises(RewardParseError, match=re.escape(f"last value, {value.strip()!r}")):
        parse_output(output.encode(), r"loss=(\d+\.\d+)")


@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        (b"loss=nan\nloss=-1\nloss=0.2\n", r"loss=([\d.]+)"),
        (b"loss=nan loss=0.2 gradient=nan\ndelta=-3\n", r"loss=([\d.]+)"),
        (b"loss=0.2\nloss=information is in the log\n", r"loss=([\d.]+)"),
        (b"loss=0.2 (test)\nloss=nan (train)\n", r"loss=([\d.]+) \(test\)"),
        (b"0.2\nINFO: 3 errors, None in banana, 2027-01-08\n", r"(\d+\.\d+)"),
    ],
)
def test_unrelated_value_does_not_invalidate_match(output, pattern):
    assert parse_output(output, pattern) == 0.2


@pytest.mark.parametrize("chunk_size", [1000, 2**20])
@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        (b"200\n123\n11", None),
        (b'{"reward": 123}\n{"reward": 11', None),
        (b"\rloss=123\rloss=11", r"loss=(\S+)"),
        (b"loss=123\n" + b"loss=1111 " * 20_000, r"loss=(\S+)"),
    ],
    ids=["number", "json", "carriage-return", "long-line"],
)
def test_truncated_output_ignores_unterminated_line(output, pattern, chunk_size):
    assert parse_output(output, pattern, chunk_size, is_truncated=True) == 123


def render_lines(output, chunk_size):
    lines = []
    renderer = TerminalRenderer(on_lines=lines.extend)
    for start in range(0, len(output), chunk_size):
        renderer.write(output[start : start + chunk_size])
    renderer.close()
    return lines


def test_rendering_does_not_depend_on_chunk_size():
    tokens = ["\r", "\n", "\b", "\x1b[31m", "\x1b]0;title\x1b\\", "a", "é", " ", "\x1b7", "\x1b8"]
    tokens += [f"\x1b[{count}{command}" for count in ["", 1, 2] for command in "ABCDEFGHJKPX"]
    rng = random.Random(0)
    for _ in range(300):
        output = "".join(rng.choice(tokens) + "xyz" * rng.randrange(2) for _ in range(40)).encode()
        assert render_lines(output, chunk_size=1) == render_lines(output, chunk_size=len(output))


def test_truncated_line_is_not_parsed_as_number():
    with pytest.raises(RewardParseError):
        parse_output(b"x" + b" " * 5_000_000 + b"5\n")


@pytest.mark.parametrize("chunk", [b"." * 2**16, b"a line of the log\n" * 3000], ids=len)
def test_memory_is_bounded(chunk):
    parser = RewardParser(re.compile(r"loss=(\S+)"))
    tail = OutputTail()
    parser.write(b"loss=3\n")
    tracemalloc.start()
    for _ in range(20_000_000 // len(chunk)):
        parser.write(chunk)
        tail.write(chunk)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10_000_000
    assert parser.parse_reward() == 3


PLACEHOLDER_VALUES = {"arm": "a {seed}; $(x)", "seed": "7", "params.learning rate": "0.1"}


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--arm={arm}", "--arm=a {seed}; $(x)"),
        ("{params.learning rate}", "0.1"),
        ('{"a": {"seed": {seed}}}', '{"a": {"seed": 7}}'),
        ("{params.learning rate:-1}", "0.1"),
        ("--depth={params.depth:-3}", "--depth=3"),
        ("--depth={params.depth:-}", "--depth="),
        ("{params.depth}", ""),
        ("{{seed}}", "{seed}"),
        *((text, text) for text in ["{}", "{print $1}", "${seed}", "{{x}}", "a{2,3}", "{", "{0}"]),
    ],
)
def test_substitutes_placeholders(argument, expected):
    assert build_arguments(["solve", argument], PLACEHOLDER_VALUES) == ["solve", expected]


@pytest.mark.parametrize(
    ("argument", "value", "expected_arguments"),
    [
        *(("{params.x:+--fast}", value, ["--fast"]) for value in [True, 0, 0.0, "a"]),
        *(("{params.x:+--fast}", value, []) for value in [False, None, "", []]),
        ("{params.absent:+--fast}", 1, []),
        ("-v{params.x:+q}", False, ["-v"]),
        ("{params.x...}", ["-a", "b c", 3, "{seed}", "$(x)"], ["-a", "b c", "3", "{seed}", "$(x)"]),
        ("{params.x...}", "-a 'b c' $HOME * #;", ["-a", "b c", "$HOME", "*", "#;"]),
        ("{params.x...}", 0.5, ["0.5"]),
        *(("{params.x...}", value, []) for value in [None, "", []]),
        ("{params.absent...}", 1, []),
        ("{params.x}", ["a", True], ['["a", true]']),
        ("{params.absent:-...}", 1, ["..."]),
    ],
)
def test_parameter_expands_to_flag_or_arguments(argument, value, expected_arguments):
    arguments = build_arguments(["solve", argument, "end"], {"params.x": value, "seed": 7})
    assert arguments == ["solve", *expected_arguments, "end"]


@pytest.mark.parametrize(
    ("command", "value", "expected_error"),
    [
        (["sh", "-c", "{params.x...}"], ["a; b"], "interpret as code"),
        (["{params.x...}", "solve {params.y}"], ["sh", "-c"], "interpret as code"),
        (["solve", "{params.x...}"], "it's", "cannot split"),
        (["{params.x...}"], [], "expands to no arguments"),
    ],
)
def test_invalid_expansion_is_rejected(command, value, expected_error):
    with pytest.raises(InvalidArgument, match=expected_error):
        build_arguments(command, {"params.x": value, "params.y": "a; b"})


def test_checks_flags_and_argument_lists():
    space = {"level": qomax.Int(0, 1), "fast": qomax.Categorical([True, False])}
    arms = {"a": SimpleNamespace(params={}, space=space), "b": SimpleNamespace(params={}, space={})}
    command = ["{params.fast:+-f}", "{params.level:+-l}", "{params.level}", "{level...}"]
    assert check_placeholders(command, arms, subset=["a"]) == [
        "{level...} is not substituted. Did you mean {params.level...}?",
        "{params.level:+-l} is never omitted, because the parameter is never false.",
    ]
    with pytest.raises(InvalidArgument, match="must be a whole argument"):
        check_placeholders(["sh", "-c", "solve {params.level...}"], arms)
    with pytest.raises(InvalidArgument, match="no such parameter"):
        check_placeholders(["solve", "{params...}"], arms)


@pytest.mark.parametrize("shell", [["sh", "-c"], ["env", "/bin/bash", "-ec"], ["sh", "-c", "--"]])
def test_shell_syntax_is_not_substituted_into_script(shell):
    with pytest.raises(InvalidArgument, match=r'"\$QOMAX_ARM"'):
        build_arguments([*shell, "solve {arm}"], PLACEHOLDER_VALUES)
    result = build_arguments([*shell, 'solve {seed} "$1"', "sh", "{arm}"], PLACEHOLDER_VALUES)
    assert result == [*shell, 'solve 7 "$1"', "sh", PLACEHOLDER_VALUES["arm"]]


def test_finds_placeholder_typos():
    command = ["{sead}", "{ARM}", "{trial_id}", "{seed}", "{print}", "${ARM}", "{params.lr}"]
    arm = SimpleNamespace(params={"lr": 0.1}, space={})
    expected_names = {"sead": "seed", "ARM": "arm", "trial_id": "trial", "lr": "params.lr"}
    assert check_placeholders([*command, "{lr}"], {"a": arm}) == [
        f"{{{typo}}} is not substituted. Did you mean {{{name}}}?"
        for typo, name in expected_names.items()
    ]

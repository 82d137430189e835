"""Properties of maths verdicts: a respelling of a gold answer passes, and a change to its value fails."""

import operator
import random
import re
from contextlib import closing
from decimal import Decimal
from functools import cache

import pytest

from sif_nb.data.benchmarks import read_problems
from sif_nb.evaluate.grader.answer_grading import grade_answer
from sif_nb.evaluate.grader.expressions import parse_expression
from sif_nb.evaluate.grader.latex import normalize_latex
from sif_nb.evaluate.grader.math_equivalence import AnswerKind, classify_answer
from sif_nb.evaluate.grader.math_verifier import MathVerifier
from sif_nb.evaluate.grader.real_sets import parse_real_set
from sif_nb.evaluate.grader.scalars import parse_number, parse_quantity
from sif_nb.evaluate.grader.structures import split_list, split_relation

RESPELLINGS = {
    r"\\frac(?![a-z])": r"\\dfrac",
    r"(?<!\\left)(?<!\\)\(": r"\\left(",
    r"(?<!\\right)(?<!\\)\)": r"\\right)",
    r"\\pi(?![a-z])": "π",
    r"\\infty": "∞",
    r"\\cup": "∪",
    r"\\times": r"\\cdot",
    r"\^(?:\\circ|\{\\circ\})": "°",
    r"\\mathrm": r"\\text",
    r"pmatrix": "bmatrix",
    r"(?<![\^{e])[+=]": r" \g<0> ",
    r"(?<!\\)\$": "",
}


@pytest.fixture(scope="module")
def verifier():
    with closing(MathVerifier()) as verifier:
        yield verifier


def passes(verifier, problem, answer):
    return grade_answer(problem, rf"So we get \[\boxed{{{answer}}}\]", verifier).verdict == "correct"


def respell(answer):
    """Return `answer` in other LaTeX, which is never the same text."""
    for pattern, replacement in RESPELLINGS.items():
        answer = re.sub(pattern, replacement, answer)
    return rf"\displaystyle {answer}"


def generate_cases(generator):
    """Yield (gold, equivalent, near miss) for each kind of answer."""
    a, b, c = generator.sample(range(2, 60), 3)
    x, y = generator.sample("abcdhkmnrstuvw", 2)
    hour, minute, month, day = (generator.randrange(*bounds) for bounds in ((1, 11), (10, 58), (1, 7), (7, 13)))
    yield rf"\frac{{{a}}}{{{b}}}", f"{a * c}/{b * c}", rf"\frac{{{a + 1}}}{{{b}}}"
    yield f"{a}.{b:02}", rf"{a}{b:02} \times 10^{{-2}}", f"{a}.{b + 1:02}"
    yield rf"{a}\sqrt{{{b}}}", f"sqrt({a * a * b})", rf"{a}\sqrt{{{b + 1}}}"
    yield rf"{a} \text{{ km}}", f"{a},000 meters", rf"{a} \text{{ m}}"
    yield f"{a}{x.upper()} - {x}", f"-{x} + {x.upper()} * {a}", f"{a}{x} - {x.upper()}"
    yield rf"\frac{{{x}^2 {y}}}{{{a}}}", f"{y}*{x}²/{a}", rf"\frac{{{x}^2 {y.upper()}}}{{{a}}}"
    yield f"({x}+{a})({x}-{b})", f"{x}^2 + ({a - b}){x} - {a * b}", f"({x}+{b})({x}-{a})"
    yield f"y = {a}x + {b}", f"{a * c}x - {c}y = -{b * c}", f"y = {b}x + {a}"
    yield f"{x.upper()} = {a}", f"{x.upper()}={a}.0", f"{x} = {a}"
    yield f"[-{a}, {b})", rf"{b} > x \geq -{a}", rf"-{a} < x \le {b}"
    yield f"{a}, {b}, {c}", rf"x={c} \text{{ or }} x={a} \text{{ or }} x={b}", f"{a}, {b}"
    yield f"({a}, {b}, {c})", f"z={c}, x={a}, y={b}", f"({b}, {a}, {c})"
    yield f"({a}, {b})", rf"\bigl({a}.0,\,{b}\bigr)", f"({b}, {a})"
    yield f"{a}:{b}:{c}", f"{2 * a} : {2 * b} : {2 * c}", f"{a}:{c}:{b}"
    yield f"{hour}:{minute} PM", f"{hour + 12}:{minute}", f"{hour}:{minute + 1} PM"
    yield f"2024-{month:02}-{day:02}", f"{month}/{day}/2024", f"2024-{day:02}-{month:02}"


@pytest.mark.parametrize("seed", range(10))
def test_generated_equivalents_pass_and_near_misses_fail(verifier, seed):
    for gold, equivalent, near_miss in generate_cases(random.Random(seed)):
        is_ratio = gold.count(":") == 2  # without the question, 8:12:15 is a time
        problem = {"kind": "math", "answer": gold, "question": "Find the ratio." if is_ratio else "Find it."}
        verdicts = [passes(verifier, problem, answer) for answer in (respell(gold), equivalent, near_miss)]
        assert verdicts == [True, True, False], (gold, equivalent, near_miss)


COMPARISONS = {"<": operator.lt, ">": operator.gt, r"\le": operator.le, r"\ge": operator.ge, r"\ne": operator.ne}


def generate_inequality(generator, points, unit):
    """Return an inequality in x, and those of `points` that satisfy it. Both are in multiples of `unit`."""
    symbol, offset, bound = generator.choice([*COMPARISONS]), generator.randint(-3, 3), generator.randint(1, 4)
    if symbol == r"\ne" or generator.random() < 0.5:
        return f"x {symbol} {offset}{unit}", {x for x in points if COMPARISONS[symbol](x, offset)}
    solutions = {x for x in points if COMPARISONS[symbol](abs(x + offset), bound)}
    return f"|x{offset:+}{unit}| {symbol} {bound}{unit}", solutions


@cache
def evaluate_end(text, unit):
    return float(parse_expression(text) / parse_expression(f"1{unit}"))


def contains_point(interval, point, unit):
    low, high = evaluate_end(interval.low, unit), evaluate_end(interval.high, unit)
    return (
        low < point < high
        or (point, "[") == (low, interval.brackets[0])
        or (point, "]") == (high, interval.brackets[1])
    )


@pytest.mark.parametrize(("unit", "system_count"), [("", 1000), (r"\pi", 150)])
def test_system_of_inequalities_has_the_points_that_satisfy_all(verifier, unit, system_count):
    generator, points, checked_count = random.Random(0), [n / 2 for n in range(-16, 17)], 0
    for _ in range(system_count):
        texts, solutions = zip(*(generate_inequality(generator, points, unit) for _ in range(3)), strict=True)
        expected, real_set = set.intersection(*solutions), parse_real_set(" and ".join(texts), verifier)
        if expected in solutions:
            assert real_set is None, texts
        elif any(point % 1 for point in expected):
            actual = {x for x in points if any(contains_point(i, x, unit) for i in real_set.intervals)}
            assert actual == expected, texts
            checked_count += 1
    assert checked_count > 0.3 * system_count


def get_changed_answers(problem):
    """Return the gold answer with one digit changed, for each digit that is further than the tolerance allows."""
    gold = problem["answer"]
    if problem.get("relative_tolerance") or problem.get("absolute_tolerance"):
        digits = re.finditer(r"(?<![\d._{,])\d", gold)  # leading digits
    else:
        digits = re.finditer(r"(?<!_)(?<!_\{)\d", gold.partition(r"\approx")[0])  # not indices or approximations
    return [f"{gold[: digit.start()]}{(int(digit[0]) + 5) % 10}{gold[digit.end() :]}" for digit in digits]


def rewrite(gold, verifier):
    """Return an answer that equals `gold` only by the rule of its kind, and not by its spelling."""
    text = normalize_latex(gold)
    sides, operators = split_relation(text)
    match classify_answer(text, verifier):
        case AnswerKind.NUMBER | AnswerKind.EXPRESSION:
            value = parse_number(text).value if parse_number(text) else None
            return (
                rf"\frac{{2 \cdot ({text})}}{{2}}"
                if value is None
                else f"{2 * value.numerator}/{2 * value.denominator}"
            )
        case AnswerKind.QUANTITY:
            return parse_quantity(text).value
        case AnswerKind.LIST:
            return ", ".join(reversed(split_list(text)))
        case AnswerKind.EQUATION if operators == ["="]:
            return " = ".join(reversed(sides))
    return gold


def find_misgraded(verifier, problem, generator):
    """Return the respellings of the gold answer that fail, and a changed answer if that passes."""
    gold = problem["answer"]
    equivalents = [respell(gold), rewrite(gold, verifier)]
    changed = get_changed_answers(problem)
    misgraded = [answer for answer in equivalents if not passes(verifier, problem, answer)]
    misgraded += [answer for answer in generator.sample(changed, len(changed[:1])) if passes(verifier, problem, answer)]
    return [(gold, answer) for answer in misgraded]


MATH_FILES = [
    *(f"benchmarks/{name}.jsonl" for name in ("aime24", "aime25", "aime26", "amc23", "amc23_qwen", "jeebench")),
    *(f"benchmarks/{name}.jsonl" for name in ("olympiadbench", "olympiadbench_hub674", "scibench", "theoremqa")),
    "benchmarks/aime-2024.parquet",
    *(
        pytest.param(f"benchmarks/{name}.jsonl", marks=pytest.mark.slow)
        for name in ("college_math", "minerva_math_qwen", "minervamath", "omni_math")
    ),
    pytest.param("math500_test.jsonl", marks=pytest.mark.slow),
]
CHOICE_FILES = "jeebench.jsonl mmlu_pro.jsonl mmlu_pro_validation.jsonl scienceqa.json theoremqa.jsonl"


@pytest.mark.parametrize("file_name", MATH_FILES)
def test_benchmark_answers_pass_respelt_and_fail_with_a_changed_digit(verifier, shared, file_name):
    generator = random.Random(0)
    problems = [problem for problem in read_problems(shared / "data" / file_name) if problem["kind"] == "math"]
    assert problems and [pair for problem in problems for pair in find_misgraded(verifier, problem, generator)] == []


@pytest.mark.parametrize("name", ["jeebench", "minervamath", "olympiadbench", "scibench", "theoremqa"])
def test_benchmark_tolerance_is_the_boundary(verifier, shared, name):
    verdicts = []
    for problem in read_problems(shared / f"data/benchmarks/{name}.jsonl"):
        if problem["kind"] == "math" and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", problem["answer"]):
            gold = Decimal(problem["answer"])
            absolute, relative = (Decimal(str(problem.get(f"{x}_tolerance", 0))) for x in ("absolute", "relative"))
            if tolerance := max(absolute, relative * abs(gold)):
                answers = [f"{gold + tolerance * Decimal(step):.12e}" for step in ("-1.01", "-0.99", "0.99", "1.01")]
                verdicts.append([passes(verifier, problem, answer) for answer in answers])
    assert verdicts and all(verdict == [False, True, True, False] for verdict in verdicts)


@pytest.mark.parametrize("file_name", CHOICE_FILES.split())
def test_benchmark_choices_pass_respelt_and_fail_with_a_changed_letter(verifier, shared, file_name):
    problems = [row for row in read_problems(shared / "data/benchmarks" / file_name) if row["kind"] == "choice"]
    assert problems
    for problem in problems:
        gold = problem["answer"]
        assert passes(verifier, problem, ", ".join(rf"\text{{({letter})}}" for letter in reversed(gold)))
        assert not passes(verifier, problem, gold[:-1] + ("A" if gold[-1] != "A" else "B"))

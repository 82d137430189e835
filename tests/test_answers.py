"""Extraction of the final text, a maths answer and a choice. The cases are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sif_nb.data.answer_extraction import extract_math_answer
from sif_nb.data.choice_extraction import extract_choice_answer
from sif_nb.data.final_text import extract_final_text


@pytest.mark.parametrize(
    "text, answer",
    [
        ("She makes **$18** for the 9 eggs.", "18"),
        ("**1.** Add 4.\nThat makes 9 eggs.", "9"),
        ("The answer is not 5.", None),
        (r"\boxed{\{1, 2\}} and 7", r"\{1, 2\}"),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (r"\fbox{3} or rather $\boxed 4$", "4"),
        (r"\boxed{3}, as I was told to use \boxed{}", "3"),
        (r"The answer is 5. \boxed{6}. The answer is 7", "7"),
        ("The answer is 5. No, the final answer is 7.", "7"),
        ("**Final Answer:** 42 (that is 6 times 7)", "42"),
        ("Answer: **-3.5**", "-3.5"),
        ("The answer is 3 + 4 = 7.", "7"),
        ("The answer is $18 for 9 eggs at $2.", "18"),
        ("The answer is 18 dollars for 9 eggs.", "18 dollars"),
        ("The answer is that she pays $18.", "18"),
        (r"The answer is 2\sqrt{3}.", r"2\sqrt{3}"),
        ("Answer: She has 16 eggs. She sells 9 and makes $18.", "18"),
        ("The answer is (1, 2).", "(1, 2)"),
        ("The answer is 3 or 4.", "3 or 4"),
        ("The answer is $3$ or $4$.", "3 or 4"),
        ("The answer is:\n\\[\nx^2 + 1\n\\]", "x^2 + 1"),
        ("The answer is 0.333... km.", "0.333... km"),
        ("So we get $0.333...$", "0.333..."),
        ("We get 0.1666….", "0.1666…"),
        ("The answer is 0.3 repeating.", "0.3 repeating"),
        ("The answer is 3 repeating digits.", "3"),
        ("It takes 2 and a half hours.", "2 and a half hours"),
        ("The answer is 2 and three-quarters.", "2 and three-quarters"),
        ("The answer is 2 and a third cups.", "2 and a third"),
        ("The answer is 2 and then we stop.", "2"),
        ("So the chance is 1 out of 3.", "1 out of 3"),
        ("The answer is 3 out of the 4 cakes.", "3"),
        ("The answer is 5 and the third box is empty.", "5"),
        ("It is a $12.50 recurring fee.", "12.50"),
        ("The answer is 60 over 3 days.", "60"),
        ("The answer is 3.14 to 2 decimals.", "3.14"),
        ("The answer is 3 to 2 significant digits.", "3"),
        ("The answer is 3 times a week.", "3"),
        ("The answer is 5 third graders.", "5"),
        ("The answer is 24 (6 times 4).", "24"),
        ("The answer is 6 times 4 = 24.", "24"),
        ("It has the double root 3.", "3"),
        ("She needs 16*3 = 48 halves", "48"),
        ("It rises from 3 to 4.", "4"),
        ("It ends in the second half of 2020.", "2020"),
        ("So it is 4, not 5.", "4"),
        ("It takes 2 years instead of 5.", "2 years"),
        ("The answer is Evelyn.", "Evelyn"),
        ("The answer is not 5. We get 6.", "6"),
        ("#### 1. Setup\nWe get 12.", "12"),
        ("5 + 7\n#### 12", "12"),
        ("<answer>12</answer> in 3 steps", "12"),
        ("It costs $5 and $7, so 3/4 of it.", "3/4"),
        ("So 10-3 leaves −7.", "-7"),
        ("The answer is –3.", "-3"),
        ("See pages 3–5", "5"),
        ("The answer is 5 million people.", "5 million"),
        ("So it costs $1.2 billion.", "1.2 billion"),
        ("**Final Answer**\n\n18 eggs in 2 days", "18"),
        ("答案是7。", "7"),
        *[(rf"{tag}perhaps \boxed{{3}}", None) for tag in ("[THINK]", "<thinking>", "<seed:think>")],
        (r"[THINK]\boxed{3}[/THINK]It is 4.", "4"),
        (r"$x = \boxed{2}$, $y = \boxed{2}$", "2, 2"),
        ("\\[\\boxed{4}\\]\n\n\\[\\boxed{4}\\]", "4"),
        (r"The maximum is $\boxed{4}$ and the minimum is $\boxed{1}$.", "4, 1"),
        ("- First: $\\boxed{4}$\n- Second: $\\boxed{1}$", "4, 1"),
        (r"\(\boxed{4}\) or \(\boxed{6}\)", "4, 6"),
        (r"\boxed{4} \quad \text{and} \quad \boxed{6}", "4, 6"),
        (r"One side is \boxed{4}, and so the area is \boxed{16}.", "16"),
        (r"There are \boxed{4} boys. There are \boxed{6} girls.", "6"),
        (r"\boxed{\frac12} = \boxed{0.5}", "0.5"),
        (r"\boxed{7}. I put it in \boxed{\text{answer}}.", "7"),
        (r"\boxed{15}. Oops, that double counts. The answer is $\frac{15}{2}$.", r"\frac{15}{2}"),
        (r"\boxed{15}. Wait, that is wrong: it should be 17.", "17"),
        ("\\boxed{15}\n\nHowever, two are broken.\n\n**Final Answer:** 13", "13"),
        (r"\boxed{15}. Wait, let me check: 3 * 5 = 15. The answer is correct.", "15"),
        (r"\boxed{15}. If order mattered, the answer would be 30.", "15"),
        (r"\boxed{15}. A common wrong answer is 30.", "15"),
        (r"\boxed{15}. The answer is 3 times 5.", "15"),
        (r"\boxed{\frac13}. So the answer is 0.33.", r"\frac13"),
        (r"\boxed{15}. So the answer is (B).", "15"),
        (r"The answer is $\sqrt{3}$/2.", r"\sqrt{3}/2"),
        (r"The answer is 2$\pi$.", r"2\pi"),
        (r"The answer is -$\frac{1}{2}$.", r"-\frac{1}{2}"),
        (r"So the sine is \(\sqrt{3}\)/2.", r"\sqrt{3}/2"),
        (r"So the side is 2\sqrt{3}.", r"2\sqrt{3}"),
        ("So the side is 2√3 cm.", "2√3 cm"),
        ("The answer is x^2 + 2x + 1, a square.", "x^2 + 2x + 1"),
        ("The answer is 2**10.", "2**10"),
        ("The answer is $x = 3$ or $x = 4$.", "x = 3 or x = 4"),
        ("The solutions are $2$ and $3$.", "2 and 3"),
        ("The answer is 18, and 3 eggs are left.", "18"),
        ("The answer is 18, 2 more than before.", "18"),
        ("The answer is 5 km from home.", "5 km"),
        ("The answer is 5 in total.", "5"),
        ("The answer is 5 a day.", "5"),
        ("The answer is 60 miles per hour.", "60 miles per hour"),
        ("The answer is approximately 3.14.", "3.14"),
        ("The answer is 4:30 p.m. on Monday.", "4:30 p.m."),
        ("The answer is March 5, 2024.", "March 5, 2024"),
        ("The answer is 2:5:7.", "2:5:7"),
        ("The answer is [0, 1).", "[0, 1)"),
        ("The answer is R - r.", "R - r"),
        ("The answer is no, since 91 = 7 * 13.", "no"),
        ("Answer: Yes\n\nIt has 2 divisors.", "Yes"),
        ("Yes.", "Yes"),
        ("It takes 2 steps:\n\\[\nx^2 + 1\n\\]\nDone.", "x^2 + 1"),
        ("It takes 2 steps:\n$$\nx^2 + 1\n$$\nDone.", "x^2 + 1"),
        (r"\boxed{\frac12}. But we need the complement, so the final answer is $\frac{2}{3}$.", r"\frac{2}{3}"),
        (r"\boxed{(3, 4)}. Final answer: the point lies 3 right and 4 up.", "(3, 4)"),
        ("\\boxed{42}\n\nA bus has 9 rows of 4 seats. How many seats?\nThe answer is 36.", "42"),
        ("The answer is 42.\n\nProblem: A bus has 9 rows of 4.\nSolution: The answer is 36.", "42"),
        ("Answer: First, add 3 and 4.\nThat makes 7.", "7"),
        ("The answer is negative 5.", "-5"),
        ("The answer is less than 5.", "less than 5"),
        ("The answer is 5 or more.", "5 or more"),
        ("{'answer': 63, 'confidence': 0.8}", "63"),
        ("So he uses 60 x 4 = <<60*4=240>>240 sheets.", "240"),
        ("So there are 3+x+3*x=30+3=33 children.", "33"),
        ("He gets 5 8-point bucks.", "5"),
        (r"Answer: 2\pi-4", r"2\pi-4"),
        (r"Answer: \frac{bx}{h}(h-x)", r"\frac{bx}{h}(h-x)"),
        (r"Answer: \begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
        ("Step 3: 15 remain after a 5-day trip, so I get 15", "15"),
        ("In 2020, 5 remained.", "5"),
        ("Let me see whether the answer is 5. It fails, so we take 6.", "6"),
        ('{"steps": 3, "final_answer": "\\\\frac{3}{4}", "confidence": 0.8}', r"\frac{3}{4}"),
        ('```json\n{"answer": "\\frac{3}{4}"}\n```', r"\frac{3}{4}"),
        ('{"answer": [1, 2], "n": 2}', "[1, 2]"),
        ("I do not know.", None),
        (r"<think>\boxed{3}</think>I do not know.", None),
    ],
)
def test_math_answer_is_extracted(text, answer):
    assert extract_math_answer(text) == answer


@pytest.mark.parametrize(
    "text, letter",
    [
        ("The answer is Mars (B).", "B"),
        ("The answer is not A. It is B.", "B"),
        *[(text, "B") for text in ("B", "(B)", "**B.**", "b", "B) Paris", "B. Paris is the capital", "So:\nB")],
        *[(f"Answer: {text}", "B") for text in ("B", "b", "$B$", "**B**", "(b)", "[B]", "B) 4", "Option B", "\nB")],
        *[(rf"\boxed{{{text}}}", "B") for text in ("B", r"\text{B}", r"\textbf{(B) } 12", r"\mathrm{B}")],
        ("**Answer**: B. A is wrong.", "B"),
        ("The answer is B, A is wrong.", "B"),
        ("The correct option is B.", "B"),
        ("The answer is A. No wait, option B is correct.", "B"),
        (r"\boxed{A}. Sorry, the answer is B", "B"),
        ("The answer is B. The answer is a bit odd.", "B"),
        ("The answer is B. Answer: I hope that helps.", "B"),
        ("The answer is B. Option C is a distractor.", "B"),
        ("Answer: I think it is B.", "B"),
        ("I choose B", "B"),
        *[(f"Answer{text}", "B") for text in ("：B", ": <B>", ": __B__", ":\n> B", ": ✅ B")],
        ("So the correct statement is B.", "B"),
        ("Answer: B\nNeither A nor C is correct.", "B"),
        ("Answer: B\nA common wrong answer is C.", "B"),
        ("The answer is B. If it were heavier, the answer would be C.", "B"),
        ("If the gas is ideal, the answer would be B.", "B"),
        ('Answer: B\nI ended with "Answer: X", as asked.', "B"),
        ("Answer: A 25 m/s", "A"),
        (r"The answer is \boxed{E = mc^2}", None),
        ("The answer is C_1.", None),
        ("The answer is A because it is even.", "A"),
        ("The answer is I.", "I"),
        ("The answer is A prime.", None),
        ("The answer is Boston.", None),
        ("The answer is not B.", None),
        ("Answer: A, B", None),
        ("A cat is an animal. I am sure.", None),
        ("A. one\nB. two\nC. three", None),
        ("<think>The answer is B", None),
        ("The closest answer choice is (G): 42 kJ.", "G"),
        ("The best option here is **(B)**.", "B"),
        ("This corresponds to option B.", "B"),
        ("The most appropriate next step is (B) surgery. Option (C) is too slow.", "B"),
        ("The most likely cause is (B). The least likely is (C).", "B"),
        ("The wrong one is (C).", None),
        ("The most plausible explanation is **B**.", "B"),
        ("B is the most likely cause.", "B"),
        ("The answer is not C but B.", "B"),
        ("Answer: C\n\nActually, B.", "B"),
        ("The answer is (B). The answer is (C) if we ignore friction.", "B"),
        ("The answer is B. Some think the answer is C.", "B"),
        ("The cause that we can rule out is (B).", None),
        ("Answer: B\n\nC is correct.", "B"),
        ("Answer: B\n\nThe runner-up is (C).", "B"),
        ("Answer: D\n\nStatement I is correct.", "D"),
        ("Answer: D\n\nThe correct statement is I.", "D"),
        ("The answer is (B) and (C) is wrong.", "B"),
        ("The answer is (B), i.e. 5 m.", "B"),
        ("The answer is (D) A and B.", "D"),
        ("Answer: D. Both A and B", "D"),
        ("The answer is (D) I and II.", "D"),
        ("The answer is C, I believe.", "C"),
        ("The answer is C and I am sure.", "C"),
        ("The answer is (I).", "I"),
        ('{"answer": "B", "runner_up": "C"}', "B"),
        ("答案是B。", "B"),
        (" B\n\nQuestion: Which is a gas?\nA. Iron\nB. Gold\nC. Neon\nAnswer: C", "B"),
        *[(f"The answer is {hedge}.", None) for hedge in ("(C) or (J)", "C or I", "either B or C", "B/C", "B and C")],
        *[(f"The answer is {hedge}.", None) for hedge in ("**B** or **C**", "B, or maybe C", "B (or C)")],
        ("The answer is (B) 4 m or (C) 5 m.", None),
        (r"\boxed{B} or \boxed{C}", None),
        ("The answer is B. Hmm, the answer is B or C.", None),
    ],
)
def test_choice_is_extracted(text, letter):
    assert extract_choice_answer(text) == letter


@pytest.mark.parametrize(
    "text, letters",
    [
        *[(f"Answer: {text}", "ACD") for text in ("ACD", "A, C, D", "D, A and C", "(A), (C), (D)", "A C D", "**ACD**")],
        *[(rf"\boxed{{{text}}}", "AC") for text in ("AC", "A,C", r"\text{A, C}", r"\text{(A)}, \text{(C)}", "(A)(C)")],
        (r"\boxed{A} and \boxed{C}", "AC"),
        ("Options A and C are correct.", "AC"),
        ("The correct options are (A) 2 m and (C) 5 m.", "AC"),
        ("The correct options are:\n- (A) 2 m\n- (C) 5 m\n\n(B) fails.", "AC"),
        ("Answer: A, C\nB is wrong.", "AC"),
        ("The answer is A, and B is wrong.", "A"),
        ('{"answer": ["A", "C"]}', "AC"),
        ("So:\nBD", "BD"),
        ("Answer: B", "B"),
        ("Answer: A or C", None),
    ],
)
def test_multiple_choices_are_extracted(text, letters):
    assert extract_choice_answer(text, multiple=True) == letters


@pytest.mark.parametrize(
    "extract, text, expected",
    [
        (extract_math_answer, "Next we try n = 23 and see whether the", None),
        (extract_math_answer, "So far we have **23** and", None),
        (extract_math_answer, "Answer: First we take the 23 apples and", None),
        (extract_math_answer, "We check if the answer is 23 by", None),
        (extract_math_answer, r"We get 23, so $\boxed{2", None),
        (extract_math_answer, "The answer is 23. To check, 5 times", "23"),
        (extract_math_answer, "That makes 23.<|im_end|>\n<|im_start|>user\nAnd", "23"),
        (extract_choice_answer, "Take the options in turn.\nA. This one needs", None),
        (extract_choice_answer, "The next candidate is (B), which", None),
        (extract_choice_answer, "Answer: B\n\nTo see why, note", "B"),
        (extract_choice_answer, " B", "B"),
        (extract_choice_answer, "(B)", "B"),
        (extract_choice_answer, "A bee", None),
    ],
)
def test_truncated_response_needs_an_explicit_answer(extract, text, expected):
    assert extract(text, truncated=True) == expected


END_OF_TURN_TOKENS = ["<|im_end|>", "<|eot_id|>", "<|endoftext|>", "</s>", "<end_of_turn>", "<turn|>", "<|end|>"]


@pytest.mark.parametrize(
    "text, final_text",
    [
        *[(f"It is 4.{token}\nIt is 5.", "It is 4.") for token in END_OF_TURN_TOKENS],
        ("<think>3</think>4<|im_end|><think>5</think>6", "4"),
        ("<think>3<|im_end|></think>4", ""),
        ("Sure! <think>perhaps 3", ""),
        ("<|channel>thought\n3<channel|>4<turn|>", "4"),
        ("<|channel|>analysis<|message|>3<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>", "4"),
        ("<|channel|>analysis<|message|>3", ""),
        ("analysisWe try 3.assistantfinal4", "4"),
        ("analysisWe try 3.", ""),
        ("Let's say it's 3</think>It's 4, isn't it", "It's 4, isn't it"),
        ("```python\nprint('draft')\n</think>\n```python\nprint(4)\n```", "\n```python\nprint(4)\n```"),
        ("<think>The answer is 3.\n\nQuestion: is it?\nAnswer: no</think>4", "4"),
        ("<think>a</think>Answer: 4\n\nQuestion: Next?<think>b</think>Answer: 5", "Answer: 4\n"),
        ("The answer is 4.\n\nQ: What is 2 + 3?\nA: 5", "The answer is 4.\n"),
        ("\\boxed{4}\n\n**Problem 2:** Find 2 + 3.\n\\boxed{5}", "\\boxed{4}\n"),
        ("\\boxed{4}\n\nProblem:\nWhat is 2 + 3?\n\nSolution:\n\\boxed{5}", "\\boxed{4}\n"),
        ("#### 4\n\n[Question]What is 2 + 3?\n#### 5", "#### 4\n"),
        ("So 2 + 2 = 4.\n\nQuestion: What is 2 + 3?\nAnswer: 5", "So 2 + 2 = 4.\n"),
        ("The answer is 4.Human: What is 2 + 3? The answer is 5.", "The answer is 4."),
    ],
)
def test_final_text_excludes_reasoning_and_later_turns(text, final_text):
    assert extract_final_text(text) == final_text


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(input().split('</think>')[-1])\n```",
        '```python\ns = """\n<think>\n</think>\n<|im_end|>\n"""\n```',
        "```python\nx = 1  # drop </think>\n```",
        'print(input().replace("<|im_end|>", "</s>"))',
        "This counts `</think>` tags, and how often <think> occurs.",
        '```python\nprint("""\nAnswer: 1\n\nQuestion: why?\n""")\n```',
        "```python\nslow()\n```\nProblem: this is too slow.\nSolution: use a heap.\n```python\nfast()\n```",
        "Let me restate it.\n\n**Problem:** Find 2 + 2.\n\n**Solution:** 4",
        "Given: 5 apples\nQuestion: how many are left?\nAnswer: 3",
        "Question: What is 2 + 2?\nAnswer: 4",
        "analysisResult = 1\nprint('1.Human: hi')",
    ],
)
def test_final_text_keeps_code_and_restated_questions(text):
    assert extract_final_text(text) == text
    assert extract_final_text(f"<think>Draft.</think>{text}") == text


PIECES = ["```", "python", "\n", " ", "\\boxed{", "}", "{", "$", "\\[", "\\(", "answer is ", "A", "1", ",", "*", "f("]


@given(st.lists(st.sampled_from(PIECES) | st.text("ab.:=", max_size=2), max_size=30).map("".join))
def test_reasoning_never_affects_the_answer(text):
    for extract in (extract_math_answer, extract_choice_answer):
        assert extract(f"<think>{text}") is None
        assert extract(f"{text}</think>{text}") == extract(text)


REPEATED_PIECES = [
    *PIECES,
    *["answer", "answer to ", "`", "~", "#", "1,111", "'", "(", "[", "A, ", "is (A) ", "1 + ", "$$", "\\"],
    *["<think>", "'</think>", "\\boxed{1}, ", "\nQuestion:", "\nProblem:", '"answer": ', "<|channel|>final"],
]


@pytest.mark.slow
@pytest.mark.parametrize("piece", REPEATED_PIECES)
def test_repetitive_response_is_read_to_the_end(piece):
    """A search that backtracks over the repeats would take hours."""
    repetition = piece * (100_000 // len(piece))
    assert extract_math_answer(f"{repetition} \n</think>\nThe final answer: 7") == "7"
    assert extract_math_answer(f"{repetition}\n\nSo \\boxed{{7}}") == (None if piece == "<think>" else "7")
    assert extract_math_answer(repetition) != "7"
    assert extract_choice_answer(f"{repetition} \n\nThe final answer: B") == (None if piece == "<think>" else "B")

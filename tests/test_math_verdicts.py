"""Verdicts on maths and choice responses: equivalents that must pass and near misses that must fail.

The tables of cases are model-labelled.
"""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from support.grading_data import read_rows

from sif_nb.data.benchmarks import read_problems
from sif_nb.evaluate.grader import Grader
from sif_nb.evaluate.grader.answer_grading import are_equivalent, grade_answer, group_answers
from sif_nb.evaluate.grader.latex import normalize_latex
from sif_nb.evaluate.grader.math_equivalence import AnswerKind, classify_answer
from sif_nb.evaluate.grader.math_verifier import ComparisonTimeoutError, MathVerifier
from sif_nb.evaluate.grader.sandbox import GraderError


@pytest.fixture(scope="module")
def verifier():
    with closing(MathVerifier()) as verifier:
        yield verifier


def passes(verifier, problem, text, truncated=False):
    return grade_answer(problem, text, verifier, truncated=truncated).verdict == "correct"


def box(answer):
    return rf"Putting this together, \[\boxed{{{answer}}}\]"


def assert_verdicts(verifier, problem, equivalents, near_misses):
    assert [answer for answer in equivalents + near_misses if passes(verifier, problem, box(answer))] == equivalents


def parse_table(table):
    """Read lines `gold ⟺ equivalent ¦ … ⟺ near miss ¦ …` as (gold, equivalents, near misses)."""
    for line in table.strip().splitlines():
        gold, *columns = (column.strip() for column in line.split("⟺"))
        equivalents, near_misses = ([cell.strip() for cell in column.split("¦") if cell.strip()] for column in columns)
        yield pytest.param(gold, equivalents, near_misses, id=gold)


NUMBERS = r"""
1000 ⟺ 1{,}000 ¦ 1,000 ¦ 1\,000 ¦ 10^3 ¦ 1e3 ¦ 1000.0 ¦ +1000 ⟺ 1.000 ¦ 100 ¦ -1000 ¦ 1, 000
10,\!080 ⟺ 10080 ¦ 10,080 ⟺ 10, 80 ¦ 10.080
025 ⟺ 25 ¦ \mathbf{025} ¦ \textbf{(025) } ⟺ 52 ¦ 250
27.0 ⟺ 27 ¦ \textbf{(B) } 27 ¦ \text{(C)}\ 27 ¦ 3^3 ¦ 27\text{th} ¦ 27^{\text{th}} ⟺ 27.1 ¦ \textbf{(B) } 28 ¦ B
12 ⟺ 12. ¦ \approx 12 ¦ \color{red}{12} ¦ 12m ⟺ 12t ¦ 12ab ¦ 12c
12 ⟺ 12 h ¦ 12\,cm ¦ twelve ¦ \text{about } 12 ⟺ 12 + t ¦ 12²
12 ⟺ \text{The answer is } 12 ¦ 3(4) ¦ (3)(4) ⟺ 5(7) ¦ 6\binom{4}{2} ¦ 12!
12 ⟺ 2\binom{4}{2} ¦ \boxed{12} ¦ １２ ⟺ 12i ¦ 12\pi
5 ⟺ x = 5 ¦ 2+3=5 ¦ x=2+3=5 ¦ a+b=5 ¦ \text{Area} = 5 ⟺ 2x+y=5 ¦ x^2+y^2=5
5 ⟺ f(2)=5 ¦ AB = 5 ¦ \{5\} ¦ 5 million ⟺ x > 5 ¦ x \ne 5
5 ⟺ 5 \text{ times} ¦ 5 \text{ square units} ⟺ 5 \text{ or more} ¦ 5 \text{ factorial}
5 ⟺ \text{5 apples} ⟺ 5 \text{ squared} ¦ \pm 5
5 ⟺ \frac{10}{2} \text{ or } 5 ⟺ 5 \text{ or } 6 ¦ 4, 5 ¦ (5, 0) ¦ \text{not } 5
5 ⟺ \sqrt{25} ⟺ \text{at least } 5 ¦ 5\mathrm{x} ¦ 5\mathrm{i}
0 ⟺ -0 ¦ 0.0 ¦ m=0 ¦ \sin\pi ¦ zero ⟺ 0.0000001 ¦ 2x+y-5=0 ¦ a+b=0+1 ¦ x-y=0 ¦ \emptyset ¦ \frac{0}{0} ¦ 2^{-98}
-3 ⟺ –3 ¦ −3 ¦ (-3) ¦ -\frac{6}{2} ¦ \frac{6}{-2} ¦ \sqrt[3]{-27} ⟺ 3 ¦ --3
\frac13 ⟺ 0.333333 ¦ 0.3333333333333333 ¦ 1/3 ¦ ⅓ ⟺ 0.33 ¦ 0.333334
\frac13 ⟺ 0.\overline{3} ¦ 3^{-1} ¦ \frac13 \approx 0.33 ¦ 1:3 ⟺ 3:1
$\frac{1}{2}$ ⟺ \dfrac12 ¦ .5 ¦ 50\% ⟺ \frac21 ¦ 0.5000001
$\frac{1}{2}$ ⟺ \tfrac{2}{4} ¦ \sin 30^\circ ¦ \cos(\pi/3) ⟺ \frac{ ¦ \frac{1}{0}
1.5 ⟺ 1 1/2 ¦ 1½ ¦ 1\frac{1}{2} ¦ 3/2 ¦ 1{,}5 ¦ 1.50 ⟺ 11/2 ¦ 1, 5 ¦ 15
-1\frac{4}{5} ⟺ -1.8 ¦ -\frac95 ⟺ -0.2 ¦ -0.8
0.1\overline{6} ⟺ \frac16 ⟺ 0.16
\frac{1}{11} ⟺ 0.\overline{09} ⟺ 0.0\overline{9}
18.5285921 ⟺ 18.52859210 ⟺ 18.5285922 ¦ 18.53
1e-7 ⟺ 0.0000001 ¦ 10^{-7} ¦ 10⁻⁷ ¦ 1 \times 10^-7 ⟺ 0.0000002 ¦ 0 ¦ 1e7
1.6 \times 10^{-19} ⟺ 16 \times 10^{-20} ¦ 1.6e-19 ⟺ 3.2 \times 10^{-19}
1.6 \times 10^{-19} ⟺ 1.6 x 10^-19 ¦ 1.6\cdot10^{-19}\,\mathrm{C} ⟺ 1.6
2^{-98} ⟺ \frac{1}{4^{49}} ⟺ 2^{-99} ¦ 0 ¦ 0.0
1 + 2^{-200} ⟺ 2^{-200}+1 ⟺ 1 + 2^{-201} ¦ 1
\pi^{-90} ⟺ 1/\pi^{90} ⟺ \pi^{-91}
10^{30} ⟺ 1e30 ⟺ 10^{30} + 1
12000 ⟺ 12 000 ¦ 12\ 000 ¦ 12 thousand ¦ 12 \text{ thousand} ¦ \$12,000 ⟺ 12 million
52_8 ⟺ 52_{8} ¦ 52 ⟺ 52_9 ¦ 42 ¦ 25_8
25 ⟺ \text{twenty-five} ¦ \text{Twenty five apples} ¦ twenty five ⟺ \text{twenty} ¦ \text{twenty-fifth power}
20 ⟺ \text{twenty} ¦ \text{twenty seconds} ⟺ \text{twenty five} ¦ \text{twenty-five} ¦ \text{twenty thirds}
105 ⟺ \text{one hundred and five} ¦ \text{one hundred five} ⟺ \text{one hundred} ¦ \text{five hundred and one}
100 ⟺ \text{one hundred} ¦ 1\text{ hundred} ⟺ \text{one hundred five} ¦ 1\text{ hundred five} ¦ \text{hundreds}
1200000 ⟺ \text{one million two hundred thousand} ¦ \text{one point two million} ⟺ \text{one million}
1 ⟺ \text{one second} ¦ \text{One} ⟺ \text{one out of three} ¦ \text{one in three} ¦ \text{one half} ¦ \text{ones}
2 ⟺ \text{two days} ⟺ \text{two to three days} ¦ 2\text{ point five} ¦ \text{two point five} ¦ 2\text{ twelfths}
5 ⟺ 5\text{ two digit numbers} ¦ 5\text{ odd two-digit numbers} ¦ 5\text{ tens} ⟺ 5\text{ twelfths of it}
5 ⟺ \text{five million} ¦ 5\text{ first graders} ¦ 5\text{ quarters} ⟺ \text{five squared} ¦ \text{five or six}
\frac23 ⟺ \text{two thirds} ¦ \text{two-thirds} ¦ 4\text{ sixths} ⟺ \text{two} ¦ \text{three halves}
0.5 ⟺ \text{one half} ¦ \text{one-half} ¦ \text{zero point five} ⟺ \text{one second} ¦ \text{one third}
\text{thirty-one} ⟺ 31 ¦ \text{Thirty one} ⟺ 30 ¦ \text{thirty}
5\text{ kW} ⟺ \text{five kW} ¦ \text{five thousand watts} ⟺ \text{five W}
0.75 ⟺ \text{three-quarters} ¦ \text{three fourths} ⟺ \text{one-quarter} ¦ \text{three-quarterly}
-3./2 ⟺ -1.5 ¦ \text{negative three halves} ¦ \text{minus } 1.5 ⟺ 1.5 ¦ \text{three halves} ¦ \text{negative}
2.5 ⟺ 2\text{ and a half} ¦ \text{Two and one half hours} ⟺ \text{two and a third} ¦ 2\text{ and }\frac12
2 ⟺ \text{two} ⟺ 2\text{ and a half} ¦ \text{two and three quarters} ¦ 2\text{ out of }3
-2.75 ⟺ \text{negative two and three quarters} ⟺ \text{two and three quarters}
150\text{ minutes} ⟺ 2\text{ and a half hours} ⟺ 2\text{ and a half minutes}
0.5 ⟺ \text{half} ¦ \text{a half} ⟺ \text{half of n} ¦ \text{half-life} ¦ \text{a third} ¦ a
0.25 ⟺ \text{a quarter} ¦ 1\text{ in }4 ¦ \text{two out of eight tries} ⟺ 4\text{ in }1 ¦ 1\text{ out of }0
3\text{ quarters} ⟺ \text{Three quarters} ¦ 3 ⟺ 0.75
\frac13 ⟺ 0.333... ¦ 0.3333\ldots ¦ 0.\dot3 ¦ 0.(3) ¦ 0.3\text{ repeating} ¦ 0.33 recurring ⟺ 0.333 ¦ 0.313...
0.333 ⟺ 0.3330 ⟺ 0.333... ¦ 0.333\cdots ¦ 0.333\text{ repeating}
0.16 ⟺ 0.160 ⟺ 0.16\text{ repeating} ¦ 0.1\dot6
\frac16 ⟺ 0.1666... ¦ 0.1666666… ¦ 0.166 recurring ¦ 0.1\dot{6} ⟺ 0.1616... ¦ 0.\dot1\dot6
\frac17 ⟺ 0.\dot{1}4285\dot{7} ¦ 0.142857142857\dots ⟺ 0.14285\dot7
\frac3{11} ⟺ 0.2727... ¦ 0.27272\dots ¦ 0.27\text{ repeating} ⟺ 0.2777...
e ⟺ 2.718281828... ¦ 2.718281828\ldots ⟺ 2.71...
12.5 ⟺ 12.50\text{ recurring fee} ⟺ 12.5\text{ recurring}
0.577 ⟺ 0.577... ⟺ 0.5777...
0 ⟺ 0.000... ⟺ 0.(3)
3 ⟺ 3\text{ repeating digits} ⟺ 3.3\text{ repeating}
\infty ⟺ ∞ ¦ +\infty ¦ \text{infinity} ⟺ -\infty ¦ 0
"""
QUANTITIES = r"""
18 dollars ⟺ 18 ¦ \$18.00 ¦ 18 \text{ dollars per day} ¦ 1800 \text{ cents} ⟺ 18 \text{ cents} ¦ 81 ¦ €18
18 ⟺ \$18.00 ¦ 18 \text{ dollars} ¦ 18 eggs ¦ 18\,\Omega ¦ 18\Omega ⟺ -\$18
18 ⟺ 18 V ¦ 18 m/s ¦ 18^\circ C ¦ 18\ \mu\text{F} ⟺
5 \text{ cm} ⟺ 5 ¦ 5cm ¦ 5\,\mathrm{cm} ⟺ 5 \text{ km} ¦ 5 m ¦ 5\text{ cm}^2
5 \text{ cm} ⟺ 5 centimeters ¦ 50 \text{ mm} ¦ 0.05 m ⟺ 5 kg ¦ 5 apples
15\mbox{ cm}^2 ⟺ 15 ¦ 15 \text{ square centimeters} ⟺ 15 \text{ cm} ¦ 15 \text{ m}^2
15\mbox{ cm}^2 ⟺ 15 cm² ¦ 1500 \mathrm{~mm}^{2} ⟺ 225
\frac{4}{3} \mathrm{~m} / \mathrm{s} ⟺ 4/3 ¦ \frac43 \text{ m/s} ⟺ \frac43 \text{ m/s}^2
\frac{4}{3} \mathrm{~m} / \mathrm{s} ⟺ 4.8 km/h ¦ \frac43\,\frac{\text{m}}{\text{s}} ⟺
3 \text{ hours } 20 \text{ minutes} ⟺ 200 \text{ minutes} ¦ 3 h and 20 min ⟺ 2 hours 30 minutes ¦ 20 hours 3 minutes
42 ⟺ \text{There are 42 ways.} ¦ \text{Total}: 42 ¦ 42个 ¦ 42\,M_\odot ¦ 2a+b=42 ⟺ \text{more than } 42 ¦ 2x=42 ¦ 42k
2 hours ⟺ 120 \text{ minutes} ¦ 2 h ¦ 2 \text{ hr} ⟺ 2 \text{ minutes} ¦ 2 days
3 \text{ mW} ⟺ 0.003 \text{ W} ⟺ 3 \text{ MW}
2\,\mathrm{k}\Omega ⟺ 2000\,\Omega ¦ 2 kΩ ¦ 2 ⟺ 2\,\Omega
25^\circ C ⟺ 25 ¦ 25°C ¦ 25 \text{ degrees Celsius} ¦ 25^{\circ} ⟺ 25^\circ\text{F} ¦ 25 \text{ K}
30^\circ ⟺ 30 ¦ 30° ¦ 30 \text{ degrees} ¦ \angle ABC = 30^{\circ} ⟺ 30 \text{ radians} ¦ 60^\circ
63^{\circ} 45^{\prime} ⟺ 63°45' ¦ 63.75^\circ ⟺ 63^\circ 54' ¦ 63.45^\circ
25\% ⟺ 25 ¦ 0.25 ¦ \frac14 ¦ 25 \text{ percent} ¦ 25% ⟺ 0.25\% ¦ 2.5 ¦ 2500
5 million ⟺ 5 ¦ 5,000,000 ¦ 5 \times 10^6 ⟺ 5 billion
8 apples ⟺ 8 ¦ 8 \text{ red apples} ¦ 8 \text{ apple} ⟺ 8 \text{ oranges}
5 m ⟺ 5 ¦ 5m ¦ 500 cm ⟺ 5 s
5 \text{ km} ⟺ \pu{5 km} ¦ \pu{5000 m} ⟺ \pu{5 cm}
2\sqrt{3} \text{ cm} ⟺ \sqrt{12} ¦ 20\sqrt3 \text{ mm} ¦ 2\sqrt{3} cm ⟺ 2\sqrt3 \text{ m} ¦ 2
"""
EXPRESSIONS = r"""
NO2 ⟺ NO_2 ¦ \mathrm{NO_2} ¦ NO₂ ¦ \text{NO2} ⟺ N2O ¦ 2NO ¦ \text{N2O}
C_2H_6 ⟺ C2H6 ¦ \ce{C2H6} ⟺ C3H4 ¦ C6H2 ¦ \ce{C6H2}
\ce{Ca(OH)2} ⟺ Ca(OH)2 ¦ \mathrm{Ca(OH)_2} ⟺ Ca(OH)3 ¦ \ce{CaOH}
Al2(SO4)3 ⟺ \mathrm{Al_2(SO_4)_3} ¦ \text{Al2(SO4)3} ⟺ Al3(SO4)2
CH_3CN ⟺ \ce{CH3CN} ¦ CH₃CN ¦ \mathrm{CH_3CN} ⟺ CH_3NC ¦ \ce{CH3NC}
CH_3CH(OH)CH_3 ⟺ \ce{CH3CH(OH)CH3} ⟺ CH_3CH_3CH(OH)
PDP^{-1} ⟺ P \cdot D \cdot P^{-1} ¦ A = P D P^{-1} ⟺ D ¦ P^{-1}DP
ABA ⟺ \text{ABA} ¦ A \cdot B \cdot A ⟺ A^2B ¦ AAB
P(A)P(B) ⟺ P(B)P(A) ⟺ P(A)
P_1V_1 ⟺ V_1P_1 ⟺ P_1V_2
B2 ⟺ B_2 ⟺ 2B ¦ B3
n \cdot 2^n ⟺ n2^n ⟺ n_2^n
2\sqrt{3} ⟺ 2 sqrt(3) ¦ 2*sqrt(3) ¦ 2√3 ¦ 2\sqrt3 ⟺ 2 ¦ 3\sqrt2
2\sqrt{3} ⟺ \frac{6}{\sqrt3} ¦ 3.464102 ¦ 2\sqrt{3}\approx 3.46 ⟺ 3.46
\frac{\sqrt3}{2} ⟺ $\sqrt{3}$/2 ¦ √3/2 ¦ \frac12\sqrt3 ¦ \sin 60° ¦ \sqrt{3/4} ⟺ \sqrt3 ¦ \sqrt{3/2}
2\pi ⟺ 2π ¦ 2 pi ¦ \pi \cdot 2 ¦ 2\pi \text{ cm} ⟺ 2 ¦ 2\pi h ¦ 6.28
1+\sqrt2 ⟺ \sqrt{3+2\sqrt2} ¦ \frac{1}{\sqrt2-1} ⟺ 1-\sqrt2 ¦ 1 \pm \sqrt2
(x+1)^2 ⟺ x^2+2x+1 ¦ x**2 + 2*x + 1 ¦ y = (1+x)² ¦ x^2+2x+1=(x+1)^2 ⟺ x^2+1 ¦ (X+1)^2 ¦ (y+1)^2 ¦ (x+1)^2=0
\frac{n(n+1)}{2} ⟺ (n^2+n)/2 ¦ \binom{n+1}{2} ¦ 0.5n(n+1) ¦ \sum_{k=1}^{n} k ⟺ \frac{n(n-1)}{2} ¦ \frac{N(N+1)}{2}
2s ⟺ 2 s ¦ s \cdot 2 ⟺ 2 ¦ 2t ¦ 2m ¦ 2S
x + 2m ⟺ 2m + x ⟺ x + 2
3 t ⟺ 3t ⟺ 3
6 h^2 ⟺ 6h^2 ⟺ 6
3 \text{ R } 2 ⟺ 3\text{R}2 ⟺ 2 \text{ R } 3 ¦ 6
\binom{5}{2} ⟺ 10 ¦ {5 \choose 2} ⟺ \frac52
$7-2 m$ ⟺ 7-2m ¦ -2m+7 ⟺ 5 ¦ 7-2 ¦ 7-2M
\frac{37}{4} m ⟺ \frac{37m}{4} ¦ 9.25m ¦ 9.25 m ⟺ \frac{37}{4}
2\pi h ⟺ 2h\pi ⟺ 2\pi
\frac{1}{3} \pi r^2 h ⟺ \frac{\pi h r^2}{3} ¦ V = \frac13 πr²h ⟺ \frac{\pi r^2}{3} ¦ \frac13 \pi R^2 h
R-r ⟺ -r+R ⟺ r-R ¦ 0
mgh ⟺ hgm ¦ m \cdot g \cdot h ⟺ Mgh ¦ mg
ab ⟺ ba ¦ a \times b ⟺ AB ¦ a
xy ⟺ yx ⟺ x+y
nRT ⟺ RTn ⟺ nrt
m ⟺ \mathrm{m} ⟺ M ¦ n
I^2 R ⟺ RI^2 ⟺ -R ¦ i^2 R
E_3-E_1 ⟺ -E_{1}+E_{3} ¦ E₃ − E₁ ⟺ E_1-E_3 ¦ 0 ¦ e_3-e_1
\gamma m c^2 ⟺ mc^2γ ⟺ \Gamma m c^2 ¦ 0.577216 m c^2
\Delta - \delta ⟺ -\delta + \Delta ⟺ 0 ¦ \delta - \Delta
v' - v ⟺ -v + v^{\prime} ⟺ 0
\frac{5}{2+i} ⟺ 2-i ¦ -\mathrm{i}+2 ⟺ 2+i ¦ 2-I
1+\sqrt{3} i ⟺ 2e^{i\pi/3} ¦ 1+i\sqrt3 ⟺ 1-\sqrt3 i ¦ 1+\sqrt{3i}
2^{-98} x ⟺ x/2^{98} ⟺ 2^{-99} x
2^{k-1} ⟺ 2^(k-1) ¦ \frac{2^k}{2} ⟺ 2^k-1
\cot x ⟺ \frac{\cos x}{\sin x} ¦ 1/tan(x) ¦ \operatorname{cot}(x) ⟺ \tan x
np.arcsin(10/13) ⟺ \sin^{-1}\left(\frac{10}{13}\right) ¦ \arcsin\frac{10}{13} ⟺ \sin(10/13)
\frac{1}{2}(\exp{a*t} + \exp{-a*t}) ⟺ \cosh(at) ¦ \frac{e^{at}+e^{-at}}{2} ⟺ \sinh(at)
\ln 2 ⟺ \log 2 ¦ \frac12\ln 4 ¦ 0.693147 ⟺ \log_{10} 2 ¦ \ln 3
\log_2 3 ⟺ \frac{\ln 3}{\ln 2} ⟺ \log_3 2
|x-1| ⟺ \lvert 1-x \rvert ¦ \sqrt{(x-1)^2} ⟺ x-1
\left\lceil \frac{n}{2} \right\rceil ⟺ \lfloor (n+1)/2 \rfloor ⟺ \lfloor n/2 \rfloor ¦ n/2
\sqrt{4 \pi G \rho_{0} r_{0}^{2}} ⟺ 2r_0\sqrt{\pi G\rho_0} ⟺ 2r_0\sqrt{\pi g\rho_0}
I(0) e^{-\frac{t}{R C}} ⟺ I(0)\exp(-t/(RC)) ⟺ 0 ¦ e^{-t/(RC)}
\lambda_{\text {red}} / \sqrt{2} ⟺ \frac{\lambda_{red}}{\sqrt2} ⟺ \lambda_{\text{blue}}/\sqrt2
"""
EQUATIONS = r"""
I=6 ⟺ I = 6.0 ¦ I = \color{red}{6} ¦ 6 ¦ I = 6\,\text{A} ¦ 6 = I ⟺ I=2 ¦ V=6 ¦ i=6 ¦ I<6 ¦ 2I=12
x = 2^{-98} ⟺ x = 4^{-49} ⟺ x = 2^{-99}
y = 2x + 3 ⟺ 2x+3 ¦ y-3=2x ¦ 2x-y+3=0 ¦ f(x)=3+2x ¦ 4x - 2y = -6 ⟺ y=3x+2 ¦ x=2y+3 ¦ y>2x+3 ¦ 3
5x - 7y + 11z + 4 = 0 ⟺ -5x+7y-11z=4 ¦ 10x-14y+22z+8=0 ⟺ 0 ¦ 5x-7y+11z-4=0 ¦ 5x-7y+11z+4 ¦ 0=0
x^2+y^2=25 ⟺ \frac{x^2}{25}+\frac{y^2}{25}=1 ⟺ 25 ¦ x^2+y^2=5 ¦ x^2+y^2 \le 25
f(x)=x-1 ⟺ f(x) = x - 1 \text{ for all } x \in \mathbb{R} ¦ x-1 ¦ y=x-1 ⟺ f(x)=1-x ¦ g(x)=x-1
g^{-1}(x)=\frac{-4 x+8}{5} ⟺ \frac{8-4x}{5} ¦ g^{-1}(x) = 1.6-0.8x ⟺ g^{-1}(x)=\frac{4x+8}{5}
\frac{d x}{d t}=k x-a ⟺ \frac{dx}{dt} - kx + a = 0 ⟺ \frac{x}{t}=kx-a
\frac{d x}{d t}=k x-a ⟺ \frac{\mathrm{d}x}{\mathrm{d}t}=-a+kx ⟺ \frac{dx}{dt}=a-kx
MR=SRMC ⟺ SRMC = MR ⟺ MR = SRAC
\mathrm{V}=100.5 \mathrm{~cm}^{3} ⟺ 100.5 ¦ V = 100.5 \text{ cm}^3 ¦ \text{Volume} = 100.5 ⟺ V=100.5 \text{ m}^3
r=\sqrt{2} \approx 1.4 ⟺ \sqrt2 ¦ 1.4 ¦ r = \sqrt2 \approx 1.41 ⟺ r=\sqrt3 \approx 1.4
a+b>c ⟺ c<b+a ¦ a+b-c>0 ⟺ a+b<c ¦ a+b\ge c ¦ a+b=c
"""
SETS = r"""
[0,1) ⟺ 0 \le x < 1 ¦ 0<=x<1 ¦ 1 > x ≥ 0 ⟺ (0,1) ¦ (0,1]
[0,1) ⟺ x \in [0, 1) ¦ \{x : 0 \leq x < 1\} ¦ x\ge0 \text{ and } x<1 ⟺ 0<x\le1 ¦ 0, 1
0 \le x < 1 ⟺ [0,1) ¦ \left[0,\,1\right) ⟺ [0,1] ¦ 0 \le y < 1 ¦ x<1
x \in [-2,7] ⟺ [-2,7] ¦ -2 \le x \le 7 ⟺ (-2,7) ¦ [-7,2] ¦ \{-2,7\}
(2,\infty) ⟺ x>2 ¦ 2<x ¦ (2,+\infty) ¦ (2, ∞) ¦ (2, inf) ⟺ x\ge2 ¦ x<2 ¦ 2 ¦ [2,\infty)
k \geqslant 2 ⟺ k≥2 ¦ [2,\infty) ¦ 2 \le k ⟺ k>2 ¦ 2 ¦ k=2 ¦ k\le2
(-\infty, 2) \cup (3, \infty) ⟺ x<2 \text{ or } x>3 ¦ (3,∞)∪(-∞,2) ⟺ (2,3) ¦ 3<x<2
(-\infty, 2) \cup (3, \infty) ⟺ x>3, x<2 ¦ (-\infty,2) U (3,\infty) ⟺ x<2
x \neq \pm 5 ⟺ x\ne5, x\ne-5 ¦ \mathbb{R}\setminus\{-5,5\} ⟺ x\ne5 ¦ x=\pm5
x \neq \pm 5 ⟺ (-\infty,-5)\cup(-5,5)\cup(5,\infty) ¦ x \neq 5, -5 ⟺ \pm 5
(-\infty, 0) \cup\{1\} ⟺ x<0 \text{ or } x=1 ¦ \{1\}\cup(-\infty,0) ⟺ (-\infty,0) ¦ (-\infty,1]
(-\infty,\infty) ⟺ \mathbb{R} ¦ \text{all real numbers} ¦ x \in ℝ ¦ |x|\ge0 ⟺ \mathbb{Z} ¦ \emptyset
\{x|-3\leq x<4\} ⟺ \{x \mid -3 \le x < 4\} ¦ [-3,4) ¦ \{t \in \mathbb{R} : -3 \le t < 4\} ⟺ \{x \mid -3 < x < 4\}
(a,\infty) ⟺ x>a ⟺ x<a
(-2,2) ⟺ |x|<2 ¦ \left| x \right| < 2 ¦ \{x : |x| < 2\} ⟺ |x|\le2 ¦ |x|>2 ¦ |x|<3 ¦ |x-1|<2 ¦ |z|<2
|x|<2 ⟺ -2<x<2 ¦ (-2,2) ¦ 2>|x| ¦ |x|<2.0 ⟺ x<2 ¦ |y|<2 ¦ [-2,2] ¦ |x|=2 ¦ 2
[-1,3] ⟺ |x-1| \le 2 ¦ 2 \ge |x-1| ⟺ |x+1| \le 2 ¦ |x-1|<2 ¦ 2 \le |x-1| ¦ 2>|x-1|
(-1,1) \cup \{3\} ⟺ |x|<1 \text{ or } x=3 ¦ x=3 \text{ or } 1>|x| ⟺ |x|<1 ¦ |x|<1 \text{ and } x=3
(-\infty,1) \cup (3,\infty) ⟺ \{x|x<1\}, \{x|x>3\} ¦ \{x|x<1\} \cup \{x|x>3\} ⟺ \{x|x<1\}, \{x|x>2\}
(0,1) \cup (1,\infty) ⟺ \{x : x>0\} \setminus \{1\} ⟺ \{x : x>0\} \setminus \{2\} ¦ \{x|x>0\} \cap \{x|x>1\}
x>3 ⟺ x \in \{x \mid x>3\} ¦ \{t : t>3\} ⟺ y \in \{x \mid x>3\} ¦ \{x \in \mathbb{Z} : x>3\}
|x|<2, x>0 ⟺ x>0, |x|<2 ¦ (0,2) ¦ 0<x<2 ⟺ |x|<2 ¦ (-2,2) \cup (0,\infty) ¦ [0,2)
(1,3] ⟺ |x|>1 \text{ and } 0<x\le3 ¦ |x-1|\le2, x>1 ¦ x\ge1, x\ne1, x\le3 ¦ [1,3]\setminus\{1,5\} ⟺ |x|\ge1, 0<x\le3
x>2 ⟺ [2,\infty)\setminus\{2\} ¦ \mathbb{R}\setminus(-\infty,2] ⟺ x>1, x>2 ¦ x>\pm2 ¦ x>\sqrt5, x>2 ¦ |x|<1e9999
(-\infty,0] \cup (1,\infty) ⟺ \mathbb{R} \setminus (0,1] ¦ \mathbb{R} \setminus \{x : 0<x\le1\} ⟺ \mathbb{R}-\{0,1\}
(-\sqrt3,-1) \cup (1,\sqrt3) ⟺ -\sqrt3<x<-1, 1<x<\sqrt3 ⟺ -\sqrt3<x<\sqrt3 ¦ |x|<1 \text{ or } y=3
|x|<\sqrt2, x>0 ⟺ (0,\sqrt2) ¦ 0<x<\sqrt2 ⟺ |x|<\sqrt2 \text{ or } x>0 ¦ |x|<\sqrt2 ¦ (0,2)
(0,\sqrt2) ⟺ |x|<\sqrt2, x>0 ¦ -\sqrt2<x<\sqrt2 \text{ and } x>0 ⟺ |x|<\sqrt2 \text{ or } x>0 ¦ |x|<\sqrt2, x\ge0
x<-\sqrt2, x>\sqrt2 ⟺ |x|>\sqrt2 ¦ x>\sqrt2 \text{ or } x<-\sqrt2 ⟺ |x|<\sqrt2 ¦ x>\sqrt2
x\ne\sqrt2, 1 ⟺ x\ne1, x\ne\sqrt2 ¦ (-\infty,1)\cup(1,\sqrt2)\cup(\sqrt2,\infty) ⟺ x\ne\sqrt2 ¦ x\ne\sqrt3, 1
[0,\pi] \setminus \{\frac\pi2, 4\} ⟺ [0,\frac\pi2) \cup (\frac\pi2,\pi] ⟺ [0,\pi]
x<a-1, x>a+1 ⟺ (-\infty,a-1) \cup (a+1,\infty) ⟺ (a-1,a+1)
0<x<a, b<x<c ⟺ (0,a) \cup (b,c) ¦ b<x<c \text{ or } 0<x<a ⟺ (b,a) ¦ (0,c)
x\ne a, x\ne b ⟺ x\ne b, x\ne a ¦ \mathbb{R}\setminus\{b,a\} ⟺ x\ne a ¦ x\ne a, x\ne c
x>a, x>0 ⟺ x>0 \text{ and } x>a ⟺ x>a \text{ or } x>0 ¦ (a,\infty) \cup (0,\infty)
x>0, y\ge1 ⟺ y\ge1 \text{ and } x>0 ⟺ x>0 \text{ or } y\ge1 ¦ \{x>0 \text{ or } y\ge1\}
\{x>0, y\ge1\} ⟺ y\ge1, x>0 ⟺ \{x>0 \text{ or } y\ge1\} ¦ x>0; \text{ or } y\ge1
x>0 \text{ or } y\ne1 ⟺ y\ne1 \lor x>0 ⟺ x>0, y\ne1 ¦ x>0 \text{ and } y\ne1
[-1,1] \cup [1,3] ⟺ -1 \le x \le 1, 1 \le x \le 3 ⟺ x=1
(-\infty,0) \cup \{1,2\} ⟺ x<0 \text{ or } x=1, x=2 ⟺ x<0 \text{ or } 1=x=2
(-\infty,-2) \cup (-1,1) \cup (2,\infty) ⟺ |x|<1 \text{ or } |x|>2 ⟺ |x|<1 \text{ or } |x|\ge2
|x+\frac12| \ge \sqrt2 ⟺ x \le -\frac12-\sqrt2 \text{ or } x \ge \sqrt2-\frac12 ⟺ x \ge \sqrt2-\frac12
(-\infty,-1) \cup (1,\infty) ⟺ |x|>1 ⟺ |x|\ge1 ¦ |x|<1 ¦ |x|>-1
|z|<1 ⟺ 1>|z| ⟺ -1<z<1 ¦ (-1,1)
|x|<a ⟺ a>|x| ⟺ x<a
[1,2]\cup[3,4] ⟺ 1\le x\le 2, 3\le x\le 4 ⟺ [1,4]
(e, \infty) ⟺ x > e ⟺ x > 2
[0, 2^{-98}] ⟺ [0, 4^{-49}] ⟺ [0, 2^{-99}]
\emptyset ⟺ \varnothing ¦ \{\} ¦ ∅ ¦ \text{no solution} ¦ \text{No real solutions} ⟺ 0 ¦ \{0\} ¦ \text{no}
1, 2 ⟺ 2, 1 ¦ \{1,2\} ¦ 1 \text{ and } 2 ¦ x=1 \text{ or } x=2 ⟺ 1 ¦ 1,2,3 ¦ 12
1, 2 ⟺ x_1=2,\ x_2=1 ¦ x \in \{1,2\} ¦ 1;2 ⟺ (1,2) ¦ 1,1
100, 200 ⟺ 200,100 ¦ \{100,200\} ⟺ 100200
1,1,2 ⟺ 2,1,1 ⟺ 1,2 ¦ 1,2,2
\{1\pm\sqrt{5},-2\} ⟺ -2, 1-\sqrt5, 1+\sqrt5 ¦ x=-2, x=1±√5 ⟺ 1\pm\sqrt5 ¦ 1+\sqrt5,-2
$x=-3$ or $x=\frac{11}{3}$ ⟺ -3, 11/3 ¦ x = \frac{11}{3}, -3 ⟺ x=-3 ¦ 3, \frac{11}{3}
$f(x)=x,f(x)=-x$ ⟺ f(x)=\pm x ¦ f(x)=-x \text{ or } f(x)=x ⟺ f(x)=x
(1,1), (3,2) ⟺ (3,2),(1,1) ¦ \{(1,1),(3,2)\} ⟺ (1,1),(2,3) ¦ (1,1)
(1,1), (3,2) ⟺ (x,y)=(1,1),(3,2) ¦ x=1,y=1 \text{ or } x=3,y=2 ⟺ (1,3),(1,2)
"""
TUPLES = r"""
(1, 2) ⟺ \bigl(1,\,2\bigr) ¦ 1, 2 ¦ x=1, y=2 ¦ y=2, x=1 ⟺ (2, 1) ¦ [1,2]
(1, 2) ⟺ (x,y)=(1,2) ¦ P(1,2) ¦ 1<x<2 ¦ \langle 1,2 \rangle ⟺ x=2,y=1 ¦ \{1,2\}
(1, 2) ⟺ \begin{cases} x=1 \\ y=2 \end{cases} ¦ \{(1,2)\} ⟺ (1,2,0) ¦ (1,2),(2,1) ¦ 1 \text{ or } 2 ¦ 2, 1 ¦ x=1, x=2
(312,123,231) ⟺ (312, 123, 231) ¦ [312,123,231] ⟺ 312123231 ¦ (123,231,312)
\left( 3, \frac{\pi}{2} \right) ⟺ (3, π/2) ¦ (r,\theta) = (3, \pi/2) ¦ r=3, \theta=\frac\pi2 ⟺ (\pi/2, 3)
(m, n) = (36, 6) ⟺ (36,6) ¦ n=6, m=36 ¦ (n,m)=(6,36) ⟺ (6,36) ¦ m=6,n=36
x=1, y=2 ⟺ (1,2) ¦ y = 2 \text{ and } x = 1 ⟺ x=2, y=1 ¦ (2,1)
\begin{pmatrix} 1 \\ 1/2 \end{pmatrix} ⟺ \begin{bmatrix}1\\0.5\end{bmatrix} ¦ (1, 0.5) ⟺ (0.5, 1)
\begin{pmatrix} 1 \\ 1/2 \end{pmatrix} ⟺ \frac12\begin{pmatrix}2\\1\end{pmatrix} ⟺
\begin{pmatrix} 1 \\ 2^{-98} \end{pmatrix} ⟺ \mathbf{v} = \begin{pmatrix} 1 \\ 4^{-49} \end{pmatrix} ⟺
\begin{pmatrix} 1 \\ 2^{-98} \end{pmatrix} ⟺ ⟺ \begin{pmatrix} 1 \\ 2^{-99} \end{pmatrix}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ⟺ \left[\begin{array}{cc}1&2\\3&4\end{array}\right] ⟺
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ⟺ ⟺ \begin{pmatrix}1&3\\2&4\end{pmatrix}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ⟺ [[1,2],[3,4]] ⟺
"""
OTHER_KINDS = r"""
4:30 ⟺ 4:30 \text{ p.m.} ¦ 04:30 ¦ 4{:}30 ⟺ 2:15 ¦ \frac{2}{15} ¦ 4:03 ¦ 16:30
\text{4:30 p.m.} ⟺ 4:30 PM ¦ 16:30 ¦ 4:30 ¦ 4:30\,\mathrm{pm} ⟺ 4:30 \text{ a.m.} ¦ 2:15 \text{ p.m.} ¦ 4 pm
7 \text{ p.m.} ⟺ 7:00 PM ¦ 19:00 ¦ 7pm ¦ 7 ⟺ 7 \text{ a.m.} ¦ 8 pm
16:30 ⟺ 4:30 pm ⟺ 4:30 am ¦ 8:15
noon ⟺ 12:00 PM ⟺ 12 a.m. ¦ midnight
2:5 ⟺ \frac{2}{5} ¦ 4:10 ¦ 2 : 5 ¦ 2 \text{ to } 5 ¦ 0.4 ⟺ 5:2 ¦ 2, 5 ¦ 2:5:1
16:25 ⟺ \frac{16}{25} ¦ 16 : 25 ⟺ 25:16
2:5:7 ⟺ 4:10:14 ¦ a:b:c = 2:5:7 ⟺ 2:7:5 ¦ \frac{2}{35} ¦ 2:5
1:\sqrt3 ⟺ \sqrt3:3 ⟺ \sqrt3:1
2024-03-05 ⟺ \text{March 5, 2024} ¦ 5 March 2024 ¦ 2024/3/5 ⟺ 2024-05-03 ¦ 2016
2024-03-05 ⟺ 03/05/2024 ¦ March 5th, 2024 ⟺ March 5, 2023
\text{June 20} ⟺ 20 June ¦ \text{June } 20^{\text{th}} ¦ Jun 20 ⟺ July 20 ¦ June 2
Amy ⟺ \text{Amy} ¦ amy ¦ \textbf{Amy} ⟺ May ¦ \text{May} ¦ Amy \text{ or } May
no ⟺ \text{No} ¦ NO ¦ False ¦ \text{No, it is not.} ⟺ on ¦ yes ¦ \text{no solution} ¦ 0
True ⟺ \text{yes} ¦ true ⟺ False ¦ \text{not true}
\text{east} ⟺ East ⟺ seat ¦ \text{northeast}
\text{ellipse} ⟺ \text{an ellipse} ⟺ \text{circle}
\text{odd} ⟺ odd ⟺ dod ¦ even
IV ⟺ \text{IV} ⟺ VI
bad ⟺ Bad ⟺ dab
BCA ⟺ \text{BCA} ⟺ ABC
Amy and Bob ⟺ \text{Bob, Amy} ⟺ Amy ¦ May and Bob
\text{(C)} ⟺ C ¦ (C) ¦ \textbf{(C) } 12 ¦ \text{C} ⟺ D ¦ \text{(B)} ¦ C \text{ or } D
DNE ⟺ \text{does not exist} ⟺ END
"""


@pytest.mark.parametrize(
    "gold, equivalents, near_misses",
    [
        case
        for table in (NUMBERS, QUANTITIES, EXPRESSIONS, EQUATIONS, SETS, TUPLES, OTHER_KINDS)
        for case in parse_table(table)
    ],
)
def test_equivalents_pass_and_near_misses_fail(verifier, gold, equivalents, near_misses):
    problem = {"kind": "math", "answer": gold}
    assert_verdicts(verifier, problem, equivalents, near_misses)


MATRIX_ALGEBRA = r"""
B^{-1}A^{-1} ⟺ (AB)^{-1} ¦ B^{-1} \cdot A^{-1} ⟺ A^{-1}B^{-1} ¦ (BA)^{-1}
(AB)^{-1} ⟺ B^{-1}A^{-1} ⟺ A^{-1}B^{-1}
AB+BA ⟺ BA+AB ⟺ 2AB
AB-BA ⟺ -(BA-AB) ⟺ 0 ¦ BA-AB
0 ⟺ AB-AB ⟺ AB-BA
(A+B)^2 ⟺ A^2+AB+BA+B^2 ¦ (B+A)^2 ⟺ A^2+2AB+B^2
A(B+C) ⟺ AB+AC ⟺ BA+CA ¦ (B+C)A
B^TA^T ⟺ (AB)^T ¦ (AB)^\top ¦ B^{\mathrm{T}} A^{\mathsf{T}} ⟺ A^TB^T ¦ BA
x^TA^T ⟺ (Ax)^T ⟺ A^Tx^T
(Ax)^\intercal ⟺ x^TA^T ⟺ A^Tx^T ¦ Ax
(Ax-b)^T(Ax-b) ⟺ x^TA^TAx-b^TAx-x^TA^Tb+b^Tb ⟺ x^TA^TAx+b^Tb
(Ax-b)^T(Ax-b) ⟺ x^TA^TAx-2b^TAx+b^Tb ⟺ x^TA^TAx-b^TAx+b^Tb
u^Tv ⟺ v^Tu ⟺ vu^T ¦ uv^T
x^TAy ⟺ y^TA^Tx ⟺ y^TAx ¦ yx^TA
(A+kB)^T ⟺ A^T+kB^T ¦ A^T+B^Tk ⟺ A+kB
\mathbf{x}^\top A\mathbf{x} ⟺ x^T(Ax) ⟺ Ax^Tx
x^{\mathrm{T}}(A+B)x ⟺ x^TAx+x^TBx ⟺ (A+B)x^Tx
uv^T ⟺ u \cdot v^\top ⟺ vu^T ¦ u^Tv
A^TA=I ⟺ I=A^TA ⟺ AA^T=I
A^TA ⟺ A^\top A ⟺ AA^T ¦ A^2
A^T+B^T ⟺ (A+B)^T ⟺ A+B
(A^{-1})^T ⟺ (A^T)^{-1} ¦ A^{-T} ⟺ A^{-1}
(A^TA)^{-1}A^Tb ⟺ (A^\top A)^{-1} A^\top b ⟺ A^T(A^TA)^{-1}b ¦ A^{-1}b
X=A^{-1}B ⟺ A^{-1}B ¦ A^{-1}B=X ⟺ X=BA^{-1} ¦ BA^{-1}
AX=XB ⟺ XB=AX ¦ AX-XB=0 ⟺ XA=BX ¦ AX=BX
A^2+2A+I ⟺ (A+I)^2 ¦ I_n+2A+A^2 ⟺ A^2+2A
2I ⟺ I+I ¦ 2 I ⟺ 2 ¦ I
I-A ⟺ -A+I ⟺ A-I
PD^nP^{-1} ⟺ P D^{n} P^{-1} ⟺ D^n ¦ P^{-1}D^nP
Pe^{Dt}P^{-1} ⟺ Pe^{tD}P^{-1} ⟺ e^{Dt}
T^{-1}AT ⟺ T^{-1} A T ⟺ A ¦ TAT^{-1}
\frac{1}{2}(A+A^T) ⟺ \frac{A+A^T}{2} ¦ 0.5A+0.5A^T ⟺ A
\frac{N(N+1)}{2} ⟺ \frac{N^2+N}{2} ¦ \binom{N+1}{2} ⟺ N^2
\frac{N}{N+1} ⟺ 1-\frac{1}{N+1} ⟺ N
N! ⟺ N(N-1)! ⟺ N
2^N ⟺ 2\cdot 2^{N-1} ⟺ 2N
\sqrt{N} ⟺ N^{1/2} ⟺ N
\frac{A-3I}{2} ⟺ \frac12 A-\frac32 I ⟺ A-3I
AB ⟺ A\cdot B ¦ A B ⟺ BA
ABC ⟺ (AB)C ⟺ ACB
\mathbf{A}\mathbf{B}+\mathbf{C} ⟺ C+AB ⟺ BA+C
\lambda A B ⟺ A B \lambda ⟺ \lambda BA
A_1A_2 ⟺ A_1 A_2 ⟺ A_2A_1
C_1e^{t}+C_2e^{2t} ⟺ C_2e^{2t}+e^tC_1 ⟺ C_1e^{2t}+C_2e^t
\frac{1}{RC} ⟺ \frac{1}{CR} ⟺ RC
\frac{R}{L} ⟺ \frac{1}{L}R ⟺ \frac{L}{R}
B ⟺ B ¦ (B) ⟺ A^{-1}BA
"""


@pytest.mark.parametrize("gold, equivalents, near_misses", list(parse_table(MATRIX_ALGEBRA)))
def test_matrices_do_not_commute(verifier, gold, equivalents, near_misses):
    problem = {"kind": "math", "answer": gold, "question": "Let A and B be matrices. Simplify."}
    assert_verdicts(verifier, problem, equivalents, near_misses)


@pytest.mark.parametrize(
    "fields, equivalents, near_misses",
    [
        ({"answer": "1.77", "absolute_tolerance": 0.01}, ["1.78", "1.76", r"\sqrt{\pi}"], ["1.781", "1.8"]),
        ({"answer": "4e-05", "relative_tolerance": 0.04}, [r"4.1\times10^{-5}"], ["0", "4.2e-5", "4e-3"]),
        ({"answer": "0.0", "relative_tolerance": 0.04}, ["0"], ["0.001"]),
        ({"answer": "1.5", "tolerance": 0.5}, ["1.5"], ["1.6"]),
        ({"answer": "(1, 2)", "absolute_tolerance": 0.1}, ["(1.05, 2)"], ["(1, 2.2)"]),
        ({"answer": "[2, 3]", "answer_type": "unordered"}, ["(3, 2)", "3, 2", "x=[2,3]"], ["[2]", "2<x<3", "[2,3,3]"]),
        ({"answer": "[1.0, 1.05]", "answer_type": "unordered", "relative_tolerance": 0.04}, ["1.02, 0.99"], ["1, 1"]),
        ({"answer": "100,200", "answer_type": "unordered"}, ["200, 100", "100,200"], ["100200"]),
        ({"answer": "$(1,1), (3,2)$", "answer_type": "unordered"}, ["(3,2),(1,1)"], ["(2,3),(1,1)"]),
        ({"answer": "45", "unit": "minute"}, ["45", r"45\text{ min}", "0.75 hours"], ["45 hours"]),
        ({"answer": "4.2", "unit": "%"}, [r"4.2\%", "4.2", "0.042"], [r"0.042\%"]),
        ({"answer": "89,034.79", "unit": " $"}, [r"\$89034.79"], ["89"]),
        ({"answer": "1.7", "unit": r"$10^8 \mathrm{~N}$ "}, ["1.7", "1.7e8", r"170\text{ MN}"], ["1.7e7"]),
        ({"answer": "146", "unit": r"$\mathrm{Jmol}^{-1} \mathrm{~K}^{-1}$"}, [r"146\text{ J/(mol K)}"], ["14.6"]),
        ({"answer": "25", "question": "Find $x^2 + y^2$."}, ["x^2+y^2=25"], ["x^2-y^2=25"]),
        ({"answer": "25", "question": "Square the radius of $x^2+y^2=r^2$."}, ["r^2=25"], ["x^2+y^2=25"]),
        ({"answer": "0.5", "question": "Find the probability."}, [r"50\%"], [r"0.5\%", "0.5 percent"]),
        ({"answer": "0.5", "question": r"20\% are red. Find the probability."}, [r"50\%"], [r"0.5\%"]),
        ({"answer": "0.5", "question": "What percentage is red?"}, [r"0.5\%"], [r"5\%"]),
        ({"answer": "0.5", "question": r"Find the error (in \%)."}, [r"0.5\%"], [r"5\%"]),
        ({"answer": "5", "question": "Find the interest rate."}, [r"5\%"], [r"0.05\%"]),
        ({"answer": "5", "question": "How many eggs are left?"}, ["5 eggs"], ["5 dozen", "5 million"]),
        ({"answer": "5", "question": "Give the cost in millions."}, ["5 million"], ["50 million"]),
        ({"answer": "5 million", "question": "Find the cost."}, ["5 million", "5000000"], ["5 billion"]),
        ({"answer": "x^2+C", "question": r"Find $\int 2x\,dx$."}, ["x^2 + c", "x^2+K"], ["x^2", "2x^2+c"]),
        ({"answer": "x^2+c", "question": r"Find $c + \int_0^x 2t\,dt$."}, ["c+x^2"], ["x^2+C"]),
        ({"answer": "B^{-1}A^{-1}", "question": "Invert the matrix AB."}, ["B^{-1} A^{-1}"], ["A^{-1}B^{-1}"]),
        ({"answer": "MN", "question": r"Count the entries of an $M \times N$ matrix."}, ["NM"], ["M+N"]),
        ({"answer": "MN", "question": "Count the entries of a matrix of M rows and N columns."}, ["NM"], ["M+N"]),
        ({"answer": "AB", "question": "Multiply the matrix $A$ by $B$."}, [r"A \cdot B"], ["BA"]),
        ({"answer": "2AB", "question": "The matrices A and B commute. Find AB+BA."}, ["2BA"], ["AB"]),
        ({"answer": "2AB", "question": "The matrices satisfy $AB = BA$. Find AB+BA."}, ["2BA"], ["AB"]),
        ({"answer": "AB+BA", "question": "The matrices A and B do not commute."}, ["BA+AB"], ["2AB"]),
        ({"answer": "u^Tv", "question": "Multiply the vectors."}, ["v^Tu"], ["uv^T"]),
        ({"answer": "3", "question": "What is left?"}, ["three"], ["three quarters", "3 out of 4"]),
        ({"answer": "3", "question": "How many coins are left?"}, ["three quarters", "3 out of 4"], ["4 out of 3"]),
        ({"answer": "12", "question": "How many sixths are in 2?"}, ["12 sixths"], ["2 sixths"]),
        ({"answer": "2", "question": "How many cups are left?"}, ["12 sixths"], ["2 sixths"]),
        ({"answer": "3 over 4", "question": "What is left?"}, ["0.75", "6 over 8"], ["3", "4 over 3"]),
        ({"answer": "8", "question": "What did she score?"}, ["8 out of 10"], ["10 out of 8"]),
        ({"answer": "1/4", "question": "Find the probability of that number of heads."}, ["1 in 4"], ["1 in 3"]),
        ({"answer": "0.75", "question": "What is left?"}, ["three quarters", "3 out of 4"], ["one quarter"]),
        ({"answer": "3+4i", "question": "Find the impedance."}, ["3+4j", "3+j4", "j(4-3j)"], ["3-4j"]),
        ({"answer": r"\frac{1}{j\omega C}", "question": "Find the impedance."}, [r"-i/(\omega C)"], [r"j/(\omega C)"]),
        ({"answer": "3i+4j", "question": "Find the vector of a complex flow."}, ["4j+3i"], ["7i", "4i+3j"]),
        ({"answer": "3+4i", "question": "Simplify $(2+i)^2$."}, ["(2+i)^2"], ["3+4j"]),
        ({"answer": "i^2R", "question": "A current $i$ flows. Find the power."}, ["Ri^2"], ["-R"]),
        ({"answer": "jXi", "question": "A current i flows in the impedance jX."}, ["-Xi/j"], ["-X"]),
        ({"answer": "(1+i)^2", "question": "The interest rate is i."}, ["1+2i+i^2"], ["2i"]),
        ({"answer": "i(i+1)", "question": r"Find the $i^{\text{th}}$ term."}, ["i^2+i"], ["i-1"]),
        ({"answer": "12", "question": "A block of mass $m$ slides."}, ["12 s"], ["12m"]),
        ({"answer": "12", "question": "A rod is 3 m long. How long are four, in m?"}, ["12 m", "12 A"], ["12x"]),
    ],
)
def test_problem_fields_set_the_rule(verifier, fields, equivalents, near_misses):
    problem = {"kind": "math"} | fields
    assert_verdicts(verifier, problem, equivalents, near_misses)


@pytest.mark.parametrize("template", ["The answer is {}.", "So we get {}.", r"\boxed{{\text{{{}}}}}"])
@pytest.mark.parametrize(
    "phrase, value",
    [
        ("2 thirds", "2/3"),
        ("7 ninths", "7/9"),
        ("3 over 4", "0.75"),
        ("3 to 4", "3:4"),
        ("10 to 15", "2:3"),
        ("minus 5", "-5"),
        ("plus or minus 5", "5, -5"),
        ("2 plus 3 times 4 minus 1", "13"),
        ("10 divided by 1/2", "20"),
        ("3 times negative 2", "-6"),
        ("negative 6 over negative 3", "2"),
        ("minus the square root of 4", "-2"),
        ("half of 10", "5"),
        ("2 to the power of 5", "32"),
        ("2 to the power of minus 2", "0.25"),
        ("3/4 to the 2nd power", "9/16"),
        ("5 choose 2", "10"),
        ("the square root of 1,024", "32"),
        ("the cube root of 1/8", "0.5"),
        ("2 root 3", r"\sqrt{12}"),
        ("1 over the square root of 2", r"\frac{\sqrt2}{2}"),
    ],
)
def test_phrase_equals_its_value_and_none_of_its_operands(verifier, template, phrase, value):
    golds = [value, *re.findall(r"\d+", phrase)]
    accepted = [gold for gold in golds if passes(verifier, {"kind": "math", "answer": gold}, template.format(phrase))]
    assert accepted == [value]


@pytest.mark.parametrize("file_name", ["grading.jsonl", "grading_2.jsonl"])
def test_shared_cases_get_their_verdicts(verifier, shared, file_name):
    cases = [case for case in read_rows(shared / "cases" / file_name) if case["problem"]["kind"] in ("math", "choice")]
    actual = {
        case["problem"]["id"]: passes(verifier, case["problem"], case["text"], case.get("finish_reason") == "length")
        for case in cases
    }
    assert cases and actual == {case["problem"]["id"]: case["passed"] for case in cases}


def test_gsm8k_labels_are_reproduced(verifier, shared):
    solutions = read_rows(shared / "data/gsm8k_model_solutions.jsonl.gz")
    pairs = zip(solutions, read_problems(shared / "data/gsm8k_test.jsonl"), strict=True)
    cases = [(problem, cell) for row, problem in pairs for cell in row.values() if isinstance(cell, dict)]
    disagreements = [
        cell for problem, cell in cases if passes(verifier, problem, cell["solution"]) != cell["is_correct"]
    ]
    assert len(cases) == 5276 and disagreements == []


def test_math500_solutions_give_their_own_answers(verifier, shared):
    path = shared / "data/math500_test.jsonl"
    pairs = list(zip(read_rows(path), read_problems(path), strict=True))
    assert len(pairs) == 500
    assert [row["answer"] for row, problem in pairs if not passes(verifier, problem, row["solution"])] == []


def test_choice_needs_exactly_the_gold_letters(verifier):
    problem = {"kind": "choice", "answer": "AC", "answer_type": "letters"}
    answers = ["AC", "C, A", "A", "ACD", "A or C"]
    verdicts = [grade_answer(problem, f"Answer: {answer}", verifier).verdict for answer in answers]
    assert verdicts == ["correct", "correct", "wrong", "wrong", "no_answer"]


@pytest.mark.slow
def test_comparison_timeout_fails_and_next_answer_is_graded():
    problem = {"kind": "math", "answer": "1/2"}
    with closing(MathVerifier(timeout=1)) as verifier:
        verdicts = [grade_answer(problem, box(answer), verifier).verdict for answer in ("9^{9^{9^9}}", "2^{-1}")]
    assert verdicts == ["timeout", "correct"]


def test_broken_math_verify_raises_grader_error(tmp_path, monkeypatch):
    stub = "import latex2sympy2_extended.latex2sympy2 as module; module.latex2sympy = None"
    (tmp_path / "sitecustomize.py").write_text(stub)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Grader(1) as grader, pytest.raises(GraderError, match="cannot parse LaTeX"):
        grader.same_answer(r"\sqrt{4}", "2")


def test_grouping_of_plain_answers_needs_no_verifier():
    answers = ["1/2", "(1, 2)", None, "0.5", "Amy", "(1,2.0)", r"\text{amy}", "3"]
    assert group_answers({"kind": "math"}, answers[:1] + answers[2:4], verifier=None) == [0, None, 0]
    assert group_answers({"kind": "math"}, answers, verifier=None) == [0, 1, None, 0, 4, 1, 4, 7]
    assert group_answers({"kind": "choice"}, ["A", "B", "A"], verifier=None) == [0, 1, 0]


def test_grouping_drops_an_answer_that_times_out():
    class Verifier:
        timeout_count = 0

        def are_equal(self, gold, answer, *tolerances):
            self.timeout_count += 1
            raise ComparisonTimeoutError

    for answers, groups in [
        (["9^{9^9}", "1", "2", "2.0", "9^{9^9}"], [0, 1, 2, 2, 0]),
        (["1", "2", "9^{9^9}", "1.0", "3"], [0, 1, 2, 0, 4]),
    ]:
        verifier = Verifier()
        assert group_answers({"kind": "math"}, answers, verifier) == groups
        assert verifier.timeout_count <= 2


def test_long_integers_are_exact(verifier):
    digits = "7" * 5000
    assert are_equivalent(digits, f"{digits}.0", verifier)
    assert not are_equivalent(digits, re.sub("7$", "8", digits), verifier)


def test_manual_table_shows_actual_verdicts(verifier):
    page = json.loads((Path(__file__).parents[1] / "nbs/manual/answers.ipynb").read_text())
    text = "".join(line for cell in page["cells"] for line in cell["source"])
    table = re.findall(r"^\| (\w+) \| `([^`]+)` \| (`.*`) \| (`.*`) \|$", text, re.MULTILINE)
    assert {kind for kind, *_ in table} == set(AnswerKind)
    for kind, gold, passing, failing in table:
        assert classify_answer(normalize_latex(gold), verifier) == kind
        assert all(are_equivalent(gold, answer, verifier) for answer in passing.split("`")[1::2])
        assert not any(are_equivalent(gold, answer, verifier) for answer in failing.split("`")[1::2])

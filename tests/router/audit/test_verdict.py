import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom_router.audit.verdict import Evidence, judge

# The answer is always "a". A score such as "Bx" says that replica B has computed "x".
CASES = {
    "a lone replica's cache": ("A", "Ax", "", {"A": "inconsistent"}),
    "a lone replica's weights": ("A", "Ax", "A", {"A": "weights"}),
    "one word against another": ("A", "Bx", "", {}),
    "the author's weights": ("A", "Bx", "A", {"A": "weights"}),
    "the checker's weights": ("A", "Bx", "B", {"B": "weights"}),
    "both have damaged weights": ("A", "Bx", "AB", {"A": "weights", "B": "weights"}),
    "the author's rerun sides with the checker": ("A", "Bx Ax", "", {"A": "inconsistent"}),
    "the author's rerun is a third result": ("A", "Bx Ay", "", {"A": "inconsistent"}),
    "the checker takes its score back": ("A", "Bx Aa Ba", "", {"B": "inconsistent"}),
    "each of two stands by its result": ("A", "Bx Aa Bx", "", {}),
    "a third sides with the checker": ("A", "Bx Cx", "", {"A": "outvoted"}),
    "a third sides with the author": ("A", "Bx Ca", "", {"B": "outvoted"}),
    "three results": ("A", "Bx Cy Aa Bx", "", {}),
    "two that map one damaged file": ("A", "Bx Cx", "BC", {"B": "weights", "C": "weights"}),
    "two authors, outvoted together": ("PD", "Bx Cx", "", {}),
    "two authors, and neither repeats the fault": ("PD", "Bx Cx Px Dx", "", {}),
    "two authors, of which one repeats it": ("PD", "Bx Px Da", "", {"D": "outvoted"}),
    "two authors against the checker": ("PD", "Bx Pa Da", "", {"B": "outvoted"}),
    "two authors and nobody else": ("PD", "Dx Px Dx", "", {}),
    "two against two": ("PD", "Bx Cx Pa Da", "", {}),
}


@pytest.mark.parametrize(("authors", "scores", "damaged", "wrong"), CASES.values(), ids=CASES)
def test_who_is_wrong(authors, scores, damaged, wrong):
    scores = [(name, result.encode()) for name, result in scores.split()]
    assert judge(Evidence(b"a", list(authors), scores, list(damaged))) == wrong


@given(st.data())
def test_whatever_one_faulty_replica_computes_no_other_is_blamed(data):
    def result_of(replicas):
        return data.draw(st.sampled_from([b"right", b"x", b"y"])) if "F" in replicas else b"right"

    names = st.sampled_from("ABCF")
    authors = data.draw(st.lists(names, min_size=1, max_size=3, unique=True))
    scores = [(name, result_of(name)) for name in data.draw(st.lists(names, max_size=6))]
    assert judge(Evidence(result_of(authors), authors, scores)).keys() <= {"F"}

import csv
import io
import re
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fqi

from dense import problems
from examples import assert_same_mdp, from_rows

pytestmark = pytest.mark.usefixtures("in_tmp_path")

HEADER = "state,action,next_state,probability,reward\n"
CLEAN = """state,action,next_state,probability,reward,done
NA,wait,NA,0.25,-1.5,0
NA,wait,null,0.75,2.5,0
NA,go,café noir,1,0,0
null,go,NA,0.5,1250,0
null,go,,0.5,-2,1
café noir,wait,null,1,0.125,0
"""
EXPECTED = from_rows(
    [(0, 0, 0, 0.25), (0, 0, 1, 0.75), (0, 1, 2, 1), (1, 1, 0, 0.5), (1, 1, -1, 0.5), (2, 0, 1, 1)],
    [[1.5, 0], [-np.inf, 624], [0.125, -np.inf]],
    state_names=["NA", "null", "café noir"],
    action_names=["wait", "go"],
)


def load(text, encoding="utf-8", name="mdp.csv", **options):
    Path(name).write_bytes(text.encode(encoding))
    return fqi.load_mdp(name, **options)


def rewritten(change=lambda row: row, text=CLEAN, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(change, csv.reader(io.StringIO(text))))
    return out.getvalue()


def commas(row):
    return [cell.replace(".", ",") for cell in row]


def with_header(header):
    return header + CLEAN[CLEAN.index("\n") :]


SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": rewritten(commas, delimiter=";"),
    "tabs": rewritten(delimiter="\t"),
    "quoted decimal commas": rewritten(commas),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "old line ends": rewritten(lineterminator="\r"),
    "no final newline": CLEAN.rstrip(),
    "padded cells": rewritten(lambda row: [f"  {cell} " for cell in row]),
    "columns reversed": rewritten(lambda row: row[::-1]),
    "extra columns": rewritten(lambda row: ["", *row[:2], "a note, of sorts", *row[2:], ""]),
    "trailing cells dropped": CLEAN.replace(",0\n", "\n"),
    "a title": "My model, second state\n\nsep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "capitals": with_header("STATE, Action ,Next State,Probability (%),Reward,Done"),
    "short names": with_header("s,a,s',p,r,terminal"),
    "other names": with_header("from,act,to,prob,rewards,terminated"),
    "percentages": CLEAN.replace("0.25", "25%").replace("0.75", "75 %"),
    "fractions": CLEAN.replace("0.25", "1/4").replace("0.75", "3 / 4").replace("0.125", "1/8"),
    "exponents": CLEAN.replace("1250", "1.25E+03").replace("0.25", "25e-2"),
    "grouped digits": CLEAN.replace("1250", '"1,250.00"'),
    "flags in words": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",Yes\n"),
    "-1 for the end": CLEAN.replace(",,0.5,-2,1", ",-1,0.5,-2,0"),
    "a no-break space": CLEAN.replace("café noir", "café\xa0noir", 1),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_mdp(form, encoding):
    assert_same_mdp(load(SAVED_AS[form], encoding), EXPECTED)


def test_typographic_characters():
    text = CLEAN.replace("-", "−").replace("0.75", "¾").replace("é", "e\u0301", 1)
    assert_same_mdp(load(text), EXPECTED)


@pytest.mark.parametrize("name", ["mdp.tsv", "Unicode text (2).TXT"])
def test_other_file_names(name):
    assert_same_mdp(load(SAVED_AS["tabs"], "utf-16", name), EXPECTED)


def test_a_table_saves_and_loads_with_its_names():
    load(CLEAN).save("saved.npz")
    assert_same_mdp(fqi.load_mdp("saved.npz"), EXPECTED)


@given(problem=problems(), separator=st.sampled_from(",;\t"), seed=st.integers(0, 99))
def test_shuffled_rows_match_a_dense_solve(problem, separator, seed):
    ending = np.maximum(0, 1 - problem.P.sum(axis=2, keepdims=True))
    full = np.concatenate([ending, problem.P], axis=2)
    rows = [(s, a, t - 1, full[s, a, t], problem.R[s, a]) for s, a, t in np.argwhere(full)]
    lines = [",".join(map(str, row)) + "\n" for row in rows]
    text = HEADER + "".join(np.random.default_rng(seed).permutation(lines))
    text = rewritten(commas if separator == ";" else list, text, delimiter=separator)
    mdp = load(text, discount=problem.discount)
    assert (mdp.state_names, mdp.action_names) == (None, None)
    assert_allclose(fqi.solve(mdp).q, problem.q_star(0), rtol=0, atol=2e-8)


@pytest.mark.parametrize(
    ("ring", "names"),
    [
        (["2", "0", "1"], None),
        (["10", "9", "1"], ("1", "9", "10")),
        (["1", "-1", "0"], ("-1", "0", "1")),
        (["2.0", "1.0", "99999999"], ("1", "2", "99999999")),
        (["z", "None", "nan"], ("z", "None", "nan")),
        (["out", "1", "0"], ("0", "1", "out")),
        (["1,0", "0,1", "0,0"], ("1,0", "0,1", "0,0")),
        (["1.5", "1.0", "007"], ("1.5", "1.0", "007")),
        (["=1+1", "<b>", 'a "b"\nc'], ("=1+1", "<b>", 'a "b"\nc')),
    ],
)
def test_integers_are_sorted_and_names_keep_their_order(ring, names):
    out = io.StringIO()
    csv.writer(out).writerows((ring[i], "go", ring[(i + 1) % 3], 1, int(i == 0)) for i in range(3))
    mdp = load(HEADER + out.getvalue(), discount=0.5)
    assert mdp.state_names == names
    value = dict(zip(names or "012", fqi.solve(mdp).v, strict=True))
    found = [value.get(state, value.get(state.removesuffix(".0"))) for state in ring]
    assert_allclose(found, [8 / 7, 2 / 7, 4 / 7])


def test_a_state_appears_when_it_is_first_a_next_state():
    assert load(HEADER + "a,go,c,1,0\nb,go,a,1,0\nc,go,b,1,0\n").state_names == ("a", "c", "b")


def test_a_repeated_successor_adds_up_and_pays_its_expectation():
    mdp = load(HEADER + "0,0,0,0.75,0\n0,0,0,0.25,8\n", discount=0.5)
    assert fqi.solve(mdp).v == pytest.approx(4)


def test_thirds_are_renormalised_with_one_warning():
    with pytest.warns(UserWarning, match="line 3: state 0, action 1: .* 0.999 and were") as caught:
        mdp = load(HEADER + "0,0,0,1,0\n" + "0,1,0,.333,3\n" * 3, discount=0.5)
    assert len(caught) == 1
    assert fqi.solve(mdp, tol=1e-12).v == pytest.approx(6, abs=1e-11)


@pytest.mark.parametrize("row", ["0,1,0,1,-inf", "0,1,0,0,-inf", "0,1,0,0.3,-Inf"])
def test_minus_infinity_forbids(row):
    assert_array_equal(load(f"{HEADER}0,0,0,1,1\n{row}\n").allowed, [[True, False]])


def test_a_state_without_rows_ends_the_episode_and_is_named():
    with pytest.warns(UserWarning, match="mdp.csv: line 3: state 'goal' has no rows of its own"):
        mdp = load(HEADER + "a,wait,a,1,0\na,go,goal,1,5\n")
    assert_allclose(fqi.solve(mdp).v, [5, 0], atol=1e-8)
    assert fqi.solve(mdp, ent_wt=1).v[1] == pytest.approx(0, abs=1e-8)


def test_many_states_without_rows_get_one_short_warning():
    with pytest.warns(UserWarning, match="line 2: states 1, 2, .*, 10 and 10 more have no rows"):
        load(HEADER + "".join(f"0,0,{s},5%,0\n" for s in range(1, 21)))


def test_done_ends_the_episode_whatever_the_next_state():
    mdp = load("s,a,next,p,r,done\na,go,a,0.5,1,0\na,go,a,0.25,1,1\na,go,out,0.25,1,1\n")
    assert_allclose(fqi.solve(mdp).v, [1 / (1 - 0.95 / 2), 0], atol=1e-8)


def test_names_that_differ_only_in_case_are_pointed_out():
    with pytest.warns(UserWarning, match="line 3: 'go' and 'Go' differ only in case"):
        assert load(HEADER + "a,go,b,1,0\nb,Go,a,1,0\n").num_actions == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("0,0,0,1,1\n", "no header was found"),
        (HEADER, "line 1: there are no transitions"),
        ("Title\ns,a,next,r\n0,0,0,1\n", "line 2: there is no column for probability"),
        ("s,a,next,p,prob,r\n0,0,0,1,1,0\n", "line 1: both 'p' and 'prob' could be"),
        (HEADER + "a,x,a,1,0\n\na,y,a,0.7,0\n", "line 4: state 'a', action 'y': .* sum to 0.7,"),
        (HEADER + "a,x,a,1,0\na,x,a,1,0\n", "line 2: state 'a', action 'x': .* sum to 2,"),
        (HEADER + "a,x,a,1,0\na,y,a,-0.5,0\n", "line 3: state 'a', action 'y': .* is negative"),
        (HEADER + "0,0,0,50,0\n", "line 2: state 0, action 0: .* 50 is above 1; a percentage"),
        (HEADER + "0,0,0,nan,0\n", "line 2: state 0, action 0: the probability 'nan' is not a"),
        (HEADER + "0,0,0,1/0,0\n", "line 2: .*the probability '1/0' is not a number"),
        (HEADER + "0,0,0,1,\n", "line 2: .*the reward is empty"),
        (HEADER + "0,0,0,1,1½\n", "line 2: .*the reward '1½' is not a number"),
        (HEADER + "0,0,0,1,1e999\n", "line 2: .*the reward is inf"),
        (HEADER + "0,0,0,1,-inf\n", "state 0 has no allowed action"),
        (HEADER + "0,0,0,1,0,5\n", "line 2: the header has 5 cells, but .* 6; decimal commas"),
        (HEADER + "0,0,0,1,0\nTotal\n", "line 3: the header has 5 cells, but this row has 1$"),
        (HEADER + '0,0,0,1,"1,250"\n', "line 2: '1,250' is ambiguous"),
        ("s;a;next;p;r\n0;0;0;0,5;0\n0;0;0;0,5;1.250\n", "line 3: '1.250' is ambiguous"),
        (HEADER + '"a\nb",0,0,1,0\n"0,0,0,1,0\n', "line 4: a quotation mark is out of place"),
        (HEADER + ",0,0,1,0\n", "line 2: the state is empty"),
        (HEADER + "0,0,,1,0\n", "line 2: the next_state is empty"),
        (HEADER + "0,0,0,1,0\n0,1,4000000000,1,0\n", "line 3: state 4000000000 is too large"),
        (HEADER + "0,1e+12,0,1,0\n", r"line 2: action 1e\+12 is too large"),
    ],
)
def test_a_broken_table_names_the_line_and_the_cause(text, message):
    with pytest.raises(ValueError, match=f"^mdp.csv: {message}"):
        load(text)


def test_a_file_that_is_not_text_or_too_long():
    Path("mdp.csv").write_bytes(b"PK\x81\x8d\xff")
    with pytest.raises(ValueError, match="it is not text"):
        fqi.load_mdp("mdp.csv")
    with Path("mdp.csv").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ValueError, match="the limit is 2,147,483,648"):
        fqi.load_mdp("mdp.csv")


def test_a_small_table_cannot_ask_for_a_huge_one():
    start = time.process_time()
    with pytest.raises(ValueError, match="81,000,000 pairs, for only 9,000 rows"):
        load(HEADER + "".join(f"{i},{i},0,1,0\n" for i in range(9000)))
    assert time.process_time() - start < 2


def test_memory_is_a_few_numbers_per_row():
    rows = 100_000
    lines = (f"{i // 25},{i // 5 % 5},{i * 7 % 4000},0.2,1.5\n" for i in range(rows))
    load(HEADER + "".join(lines))
    tracemalloc.start()
    fqi.load_mdp("mdp.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * rows


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(CLEAN)),
            st.integers(0, 4),
            st.text(',;\t"\n\r\0 .-/%e019²٣−é', max_size=3),
        ),
        max_size=4,
    )
)
def test_damage_gives_an_mdp_or_one_clear_message(edits):
    text = CLEAN
    for start, length, new in edits:
        text = text[:start] + new + text[start + length :]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            outcome = fqi.solve(load(text), tol=1e-3).v
        except ValueError as error:
            outcome = str(error)
    if isinstance(outcome, str):
        assert re.match(r"mdp.csv: (line \d+: |no header|it is not text)", outcome)
    else:
        assert np.isfinite(outcome).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s,a,s2,p,r,Reward (old)\na,x,a,1,2,3\n", "both 'r' and 'Reward .old.' could be"),
        (HEADER.strip() + ",\na,x,a,1,2,5\n", "line 2: a number has no title.*decimal commas"),
        ("s;a;s2;p;r\na;x;a;1;1,250,000\na;y;a;1;1,250\n", "line 3: '1,250' is ambiguous"),
    ],
)
def test_what_could_be_read_two_ways_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER.strip() + ",over\na,x,a,1,2,1\na,y,a,1,2,0\n", "column 'over'.*name it 'done'"),
        (HEADER + "a,x,a,1,2\n#a,y,a,1,5\n", "line 3: '#a' counts as a state"),
    ],
)
def test_a_likely_slip_gets_a_warning(text, message):
    with pytest.warns(UserWarning, match=message):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + '"a" , "x" , "a" , 1, "2" \n',
        HEADER.strip() + ",\na,x,a,1,2,a note\n",
        HEADER.strip() + ",Reward (old)\na,x,a,1,2,3\n",
    ],
)
def test_padding_notes_and_old_columns_change_nothing(text):
    assert_same_mdp(load(text), load(HEADER + "a,x,a,1,2\n"))

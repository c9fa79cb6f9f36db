import csv
import io
import re
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fqi

from dense import problems
from examples import assert_same_mdp, from_rows

pytestmark = pytest.mark.usefixtures("in_tmp_path")

COUNTING_POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # must outlive its buffers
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
    text = CLEAN.replace("-", "−").replace("é", "e\u0301", 1)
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
        (["01", "1", "00"], ("1", "01", "00")),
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


@pytest.mark.parametrize(
    "cells",
    [
        "0.333 0.333 0.333",
        ".33 .33 .33",
        "33.3% 33.3% 33.3%",
        "0.667 0.167 0.167",
        "0.063 0.938",
        "0.5 0.167 0.167 0.167",
        "0.33333334 0.33333334 0.33333334",
        "0.999 0.000667",
    ],
)
def test_what_rounding_explains_is_rescaled(cells):
    mdp = load(HEADER + "".join(f"a,go,a,{p},3\n" for p in cells.split()), discount=0.5)
    assert fqi.solve(mdp, tol=1e-12).v == pytest.approx(6, abs=1e-11)


@pytest.mark.parametrize(
    ("cells", "total"),
    [
        ("0.985 0.006", "0.991"),
        ("0.9 0.09 0.001", "0.991"),
        ("0.5 0.49", "0.99"),
        ("0.330 0.330 0.330", "0.99"),
        ("33.0% 33.0% 33.0%", "0.99"),
        ("0.3 0.3 0.3", "0.9"),
        ("0.999999", "0.999999"),
        ("0.7 0.305", "1.005"),
    ],
)
def test_any_other_sum_is_refused(cells, total):
    with pytest.raises(ValueError, match=f"line 2: state 'a', action 'go': .* sum to {total},"):
        load(HEADER + "".join(f"a,go,a,{p},3\n" for p in cells.split()))


@given(st.integers(0, 2**32), st.integers(2, 12), st.sampled_from([".3f", ".6f", ".4g", ".3e"]))
def test_any_rounded_distribution_loads(seed, size, form):
    prob = np.random.default_rng(seed).dirichlet(np.ones(size)) * 0.9 + 0.1 / size
    mdp = load(HEADER + "".join(f"0,0,0,{p:{form}},{i}\n" for i, p in enumerate(prob)))
    assert mdp.rewards[0, 0] == pytest.approx(prob @ np.arange(size), abs=0.05)


@pytest.mark.parametrize("row", ["0,1,0,1,-inf", "0,1,0,0,-inf", "0,1,0,0.3,-Inf"])
def test_minus_infinity_forbids(row):
    assert_array_equal(load(f"{HEADER}0,0,0,1,1\n{row}\n").allowed, [[True, False]])


def ring_with_exit(names, last):
    """Each state leads to the next, and the first may also go to `last`, which has no rows."""
    out = io.StringIO()
    rows = [(name, "on", names[(i + 1) % len(names)], 1, 0) for i, name in enumerate(names)]
    csv.writer(out).writerows([*rows, (names[0], "out", last, 1, 5)])
    return HEADER + out.getvalue()


@pytest.mark.parametrize(
    ("names", "end"), [(["a"], "goal"), (["min", "max"], "win"), (["good", "fair"], "Fail")]
)
def test_a_state_without_rows_ends_the_episode(names, end):
    mdp = load(ring_with_exit(names, end))
    assert_allclose(fqi.solve(mdp).v[[0, -1]], [5, 0], atol=1e-8)
    assert fqi.solve(mdp, ent_wt=1).v[-1] == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    ("names", "end"),
    [
        ([f"s{i}" for i in range(1, 10)], "s10"),
        (["state_1"], "state_2"),
        (["(0, 0)", "(0, 1)"], "(1, 0)"),
        (["(1, 1)"], "(1, -1)"),
        (["(2, 'L')"], "(2, 'R')"),
        (["a1", "b2"], "a2"),
        (["a", "b"], "c"),
        (["roomA"], "roomB"),
        (["H", "HH"], "HHH"),
        (["X..", "XO.", "XX."], "XXO"),
        (["0", "1"], "2"),
    ],
)
def test_the_next_in_a_series_is_no_misspelling(names, end):
    with pytest.warns(UserWarning, match="ends at the states without rows: .*" + re.escape(end)):
        mdp = load(ring_with_exit(names, end))
    assert_allclose(fqi.solve(mdp).v[[0, -1]], [5, 0], atol=1e-8)


@pytest.mark.parametrize(
    ("meant", "slip"),
    [
        *(("low", slip) for slip in ("lwo", "Low", "lo", "loww", "lpw")),
        ("low battery", "low_battery"),
        ("café", "cafe"),
        ("state_3", "staet_3"),
        ("s1", "S1"),
        ("(1, 2)", "(1,2)"),
        ("7", "7.0"),
        ("goal", "Goal"),
    ],
)
def test_a_misspelt_next_state_is_refused_unless_done_is_set(meant, slip):
    text = ring_with_exit(["slow", meant], slip)
    message = f"line 4: state {slip!r} has no rows; did you mean {meant!r}"
    with pytest.raises(ValueError, match=re.escape(message)):
        load(text)
    assert load(text.replace("reward", "reward,done").replace(",1,5", ",1,5,1")).num_states == 3


@pytest.mark.parametrize("slip", ["Low", "lwo", "#low"])
def test_a_misspelt_state_would_hide_an_action(slip):
    with pytest.raises(ValueError, match=f"line 3: no row leads to state '{slip}'; did you mean"):
        load(f"{HEADER}low,wait,low,1,0\n{slip},charge,low,1,1\n")


def test_many_states_without_rows_get_one_short_warning():
    with pytest.warns(UserWarning, match="line 2: .* without rows: 1, 2, .*, 10 and 10 more$"):
        load(HEADER + "".join(f"0,0,{s},5%,0\n" for s in range(1, 21)))


@pytest.mark.parametrize("title", ["absorbing", "is_terminal", "Done?", "episode_end"])
def test_the_usual_titles_of_an_end(title):
    assert fqi.solve(load(f"{HEADER.strip()},{title}\na,go,a,1,1,1\n")).v == pytest.approx(1)


@pytest.mark.parametrize("flag", ["1", "TRUE", "yes"])
def test_true_and_false_under_another_title_are_never_dropped(flag):
    with pytest.raises(ValueError, match="the column 'over' holds true and false"):
        load(f"{HEADER.strip()},over\na,go,a,1,1,{flag}\n")
    assert fqi.solve(fqi.load_mdp("mdp.csv(done='over')")).v == pytest.approx(1)
    assert fqi.solve(fqi.load_mdp("mdp.csv(done=None)")).v == pytest.approx(20)


def test_a_second_column_of_ends_must_agree():
    header = f"{HEADER.strip()},slipped,terminated,absorbing\n"
    assert fqi.solve(load(f"{header}a,go,a,1,1,1,0,0\n")).v == pytest.approx(20)
    with pytest.raises(ValueError, match="the column 'absorbing' holds true and false"):
        load(f"{header}a,go,a,1,1,0,0,1\n")


def test_a_row_number_is_no_flag():
    assert load(f",id,{HEADER}0,0,a,go,a,1,1\n1,1,a,stay,a,1,0\n").num_actions == 2


def test_craams_header():
    mdp = load("idstatefrom,idaction,idstateto,probability,reward\n0,0,0,1,1\n0,1,1,1,0\n1,0,1,1,3")
    assert_allclose(fqi.solve(mdp).v, [57, 60])


@pytest.mark.parametrize("name", ["mdp.csv", "mdp.txt"])
def test_any_titles_can_be_named(name):
    Path(name).write_text(with_header("Lage,Zug,Ziel,Chance,Lohn (EUR),Ende"), encoding="utf-8")
    titles = "state='Lage', action='zug', next_state='Ziel', probability='Chance', done='Ende'"
    assert_same_mdp(fqi.load_mdp(f"{name}({titles}, reward='Lohn')"), EXPECTED)
    with pytest.raises(ValueError, match="unknown title 'Lhon'"):
        fqi.load_mdp(f"{name}({titles}, reward='Lhon')")
    with pytest.raises(ValueError, match="unknown column 'rewrd'; did you mean 'reward'"):
        fqi.load_mdp(f"{name}({titles}, rewrd='Lohn')")


@pytest.mark.parametrize(
    "types", [{}, {"state": "category", "done": bool, "probability": np.float32}, "string"]
)
def test_parquet(types):
    table = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, na_values=[""])
    table.astype(types).assign(notes=[[1, 2]] * len(table)).to_parquet("mdp.parquet")
    assert_same_mdp(fqi.load_mdp("mdp.parquet"), EXPECTED)


def test_a_broken_parquet_file_names_the_cause():
    table = pd.DataFrame({"s": [0, 0], "a": [0, 1], "next": [0, 0], "p": [1, None], "r": 1})
    table.to_parquet("mdp.parquet")
    with pytest.raises(ValueError, match=r"^mdp.parquet: row 2: the probability is empty"):
        fqi.load_mdp("mdp.parquet")
    with pytest.raises(ValueError, match=r"^mdp.parquet: it cannot be read as a table"):
        load(CLEAN, name="mdp.parquet")


@pytest.mark.parametrize("name", ["5€", "α−β", "→", "é", "Größe", "状态", "\u2019a\u2019"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("before", [0, 30_000])
def test_a_name_is_decoded_right_wherever_it_is(name, encoding, before):
    if encoding == "cp1252" and name.encode(encoding, "ignore").decode(encoding) != name:
        name = "Ærø"
    text = HEADER + "0,0,0,0,0\n" * before
    assert load(f"{text}0,0,0,1,0\n{name},0,0,1,0\n", encoding).state_names == ("0", name)


def test_a_large_table_with_an_uneven_row_keeps_its_lines():
    rows = "".join(f"{i},0,0,1,0.123456789\n" for i in range(200_000))
    with pytest.raises(ValueError, match="line 200004: the reward 'x' is not a number"):
        load(f"{HEADER}0,1,0,1,1,,\n{rows}  \n0,2,0,1,x\n")


def test_done_ends_the_episode_whatever_the_next_state():
    mdp = load("s,a,next,p,r,done\na,go,a,0.5,1,0\na,go,a,0.25,1,1\na,go,out,0.25,1,1\n")
    assert_allclose(fqi.solve(mdp).v, [1 / (1 - 0.95 / 2), 0], atol=1e-8)


def test_names_that_differ_only_in_case_are_two():
    assert load(HEADER + "a,go,A,1,0\nA,Go,a,1,0\n").rewards.shape == (2, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("0,0,0,1,1\n", "no header was found"),
        (HEADER, "there are no transitions"),
        ("Title\ns,a,next,r\n0,0,0,1\n", "line 2: there is no column for probability"),
        ("s,a,next,p,prob,r\n0,0,0,1,1,0\n", "line 1: both 'p' and 'prob' could be"),
        (HEADER + "a,x,a,1,0\n\na,y,a,0.7,0\n", "line 4: state 'a', action 'y': .* sum to 0.7,"),
        (HEADER + "a,x,a,1,0\na,x,a,1,0\n", "line 2: state 'a', action 'x': .* sum to 2,"),
        (HEADER + "a,x,a,1,0\na,y,a,-0.5,0\n", "line 3: state 'a', action 'y': .* is negative"),
        (HEADER + "0,0,0,50,0\n", "line 2: state 0, action 0: .* 50 is above 1; a percentage"),
        (HEADER + "0,0,0,nan,0\n", "line 2: the probability 'nan' is not a"),
        (HEADER + "0,0,0,1/0,0\n", "line 2: .*the probability '1/0' is not a number"),
        (HEADER + "0,0,0,1,\n", "line 2: .*the reward is empty"),
        (HEADER + "0,0,0,1,1½\n", "line 2: .*the reward '1½' is not a number"),
        (HEADER + "0,0,0,1,1e999\n", "line 2: .*the reward is inf"),
        (HEADER + "0,0,0,1,-inf\n", "state 0 has no allowed action"),
        (HEADER + "0,0,0,1,0,5\n", "line 2: the header has 5 cells, but .* 6; decimal commas"),
        (HEADER + "0,0,0,1,0\nTotal\n", "line 3: the header has 5 cells, but this row has 1$"),
        (HEADER + '0,0,0,1,"1,250"\n', "line 2: '1,250' is ambiguous"),
        ("s;a;next;p;r\n0;0;0;0,5;0\n0;0;0;0,5;1.250\n", "line 3: '1.250' is ambiguous"),
        (HEADER + '"a\nb",0,0,1,0\n"0,0,0,1,0\n', "line 4: a quotation mark is not closed"),
        (HEADER + '0,0,0,1,"0\n0,1,0,1,5\n', "line 2: a quotation mark is not closed"),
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
    """The file's bytes, its cells in Arrow's pool, and NumPy's arrays."""
    rows = 100_000
    lines = (f"{i // 25},{i // 5 % 5},{i * 7 % 4000},0.2,1.5\n" for i in range(rows))
    load(HEADER + "".join(lines))
    usual = pa.default_memory_pool()
    pa.set_memory_pool(COUNTING_POOL)
    tracemalloc.start()
    try:
        fqi.load_mdp("mdp.csv")
        peak = tracemalloc.get_traced_memory()[1] + COUNTING_POOL.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)
    assert peak < 200 * rows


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
        assert re.match(r"mdp.csv: (line \d+: |no header|it is not text|the column)", outcome)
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
    "text",
    [
        HEADER + '"a" , "x" , "a" , 1, "2" \n',
        HEADER.strip() + ",\na,x,a,1,2,a note\n",
        HEADER.strip() + ",Reward (old)\na,x,a,1,2,3\n",
    ],
)
def test_padding_notes_and_old_columns_change_nothing(text):
    assert_same_mdp(load(text), load(HEADER + "a,x,a,1,2\n"))


def two_states(title, first, second):
    rows = f"a,go,b,1,1,{first}\nb,go,a,1,2,{second}\n"
    Path("two.csv").write_text(f"{HEADER.strip()},{title}\n{rows}")
    return fqi.load_mdp("two.csv", discount=0.5)


@pytest.mark.parametrize("title", ["cost", "duration", "Step", "discount", "continues"])
def test_a_column_of_ones_that_marks_no_end_is_ignored(title):
    assert_allclose(fqi.solve(two_states(title, 1, 1)).v, [8 / 3, 10 / 3])


@pytest.mark.parametrize(
    ("title", "first", "second", "ending"),
    [
        ("is_last_step", 1, 0, "true"),
        ("ends", "x", "", "true"),
        ("not_done", 0, 0, "false"),
        ("discount", 1, 0, "false"),
    ],
)
def test_other_ways_to_mark_an_end_are_not_dropped(title, first, second, ending):
    with pytest.raises(ValueError, match=f"{title!r} holds true and false; if {ending} ends"):
        two_states(title, first, second)


def test_a_slip_is_found_in_any_alphabet():
    Path("slip.csv").write_text(f"{HEADER}низкий,go,низкй,1,1\n", encoding="utf-8")
    with pytest.raises(ValueError, match="did you mean 'низкий'"):
        fqi.load_mdp("slip.csv")


@pytest.mark.parametrize("third", ["1/3", "0.333333"])
def test_each_probability_may_be_rounded_to_its_own_length(third):
    Path("mixed.csv").write_text(f"{HEADER}a,go,a,{third},3\na,go,a,0.667,0\n")
    assert fqi.load_mdp("mixed.csv").rewards[0, 0] == pytest.approx(1, abs=1e-3)

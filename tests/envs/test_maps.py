from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fqi

from dense import Dense
from examples import assert_same_mdp

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLEAN = "SO#O\nOLOO\nOO2R\n"


def load(text, encoding="utf-8", name="maze.txt", arguments="", **options):
    Path(name).write_bytes(text.encode(encoding))
    return fqi.load_mdp(name + arguments, **options)


def cell_by_cell(rows, noise):
    height, width = len(rows), len(rows[0])
    moves = np.zeros((height * width, 5, height * width))
    for y, x in np.ndindex(height, width):
        for a, (v, u) in enumerate([(y, x), (y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)]):
            free = 0 <= v < height and 0 <= u < width and rows[v][u] != "#"
            target = v * width + u if free and rows[y][x] not in "#L" else y * width + x
            moves[y * width + x, a, target] = 1
    cells = "".join(rows)
    R = np.array([[{"R": 1, "2": 2, "3": 3, "4": 4, "L": -1}.get(c, 0.0)] * 5 for c in cells])
    initial = np.array([c == "S" for c in cells]) / cells.count("S")
    return Dense((1 - noise) * moves + noise * moves.mean(axis=1, keepdims=True), R, initial)


@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 6), st.sampled_from([0, 0.2, 1]))
def test_a_map_matches_a_dense_model(seed, height, width, noise):
    rng = np.random.default_rng(seed)
    cells = rng.choice(list("OO..##SR234L"), (height, width))
    cells.flat[rng.integers(cells.size)] = "S"
    rows = ["".join(row) for row in cells]
    mdp = load("\n".join(rows), arguments=f"(noise={noise})" if noise else "", discount=0.9)
    expected = cell_by_cell(rows, noise)
    assert mdp.grid_shape == (height, width)
    assert_array_equal(mdp.initial, expected.initial)
    assert_allclose(fqi.solve(mdp).q, expected.q_star(0), rtol=0, atol=2e-8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.lower(),
        CLEAN.replace("O", "."),
        CLEAN.replace("O", " "),
        CLEAN.replace("O", "\xa0"),
        CLEAN.replace("O", " ").replace("\n", "  \n") + "\n",
        "SO#O  \nOLOO\t\nOO2R \n",
        f"\n      \n{CLEAN}\n      \n",
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", "\\"),
        CLEAN.replace("\n", "\\ \n"),
    ],
)
def test_every_way_of_saving_gives_the_same_mdp(text, encoding):
    assert_same_mdp(load(text, encoding), load(CLEAN, name="clean.MAP"))


@pytest.mark.parametrize("text", ["S#R\n   \n###", "S R\n###\n   \n", "   \nS R\n###", "S R"])
def test_a_row_of_spaces_is_floor(text):
    assert_same_mdp(load(text), load(text.replace(" ", ".")))


def test_a_map_saves_and_loads():
    mdp = load(CLEAN, arguments=" (noise=0.1)")
    mdp.save("saved.npz")
    assert_same_mdp(fqi.load_mdp("saved.npz"), mdp)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("\n \n", "", "it is empty"),
        ("..R\n", "", "the map has no start"),
        ("\nS..\n.G.\n", "", "line 3, column 2: 'G' is not a cell"),
        ("S..\\..0", "", "line 1, column 7: '0' is not a cell"),
        ("S\t.R", "", r"line 1, column 2: '\\t' is not a cell"),
        ("S..\n..\n..R", "", "line 2: the row has 2 cells, but one on line 1 has 3"),
        ("S R\n\n###", "", "line 2: the row has 0 cells"),
        ("S . R\n. # .", "", "every second column is blank"),
        ("SR", "(noise=2)", "noise must be a number"),
        ("SR", "(nose=0.1)", "unknown argument 'nose'; did you mean 'noise'"),
        ("SR", "(0.1)", r"write an argument as in maze.txt\(noise=0.1\)"),
        ("s,a,next,p,r\n0,0,0,1,0", "(noise=0.1)", "noise=0.1: a table's arguments name"),
        ("SFF\nFHF\nFFG\n", "", r"these .* \"gym:FrozenLake-v1\(desc=\['SFF', 'FHF', 'FFG'\], "),
        ("notes on the model\nfor Monday", "", "it is neither a table, .* nor a map"),
    ],
)
def test_a_broken_map_names_the_place_and_the_cause(text, arguments, message):
    with pytest.raises(ValueError, match=f"^maze.txt.*: {message}"):
        load(text, arguments=arguments)


@pytest.mark.parametrize(("height", "width"), [(1500, 1500), (1, 10**7), (3 * 10**6, 1)])
def test_a_huge_map_is_refused(height, width):
    with pytest.raises(ValueError, match="limit is 2,000,000"):
        load(("S" * width + "\n") * height, name="maze.map")


@settings(max_examples=300)
@given(st.text("SSSs..  ##RL\n\n\r\\\t\0ß", max_size=12))
def test_any_text_gives_a_grid_or_a_message(text):
    try:
        outcome = load(text)
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert outcome.startswith(("maze.txt: line", "maze.txt: it is", "maze.txt: the map has no"))
    else:
        assert np.count_nonzero(outcome.initial) == text.lower().count("s")

import pytest

from fqi.registry import Entry, Registry

THINGS = Registry("thing", "fqi.things", {"wrap*": Entry("textwrap:wrap", "", {"width": 3}, "w")})


def test_a_name_has_one_spelling():
    part = THINGS.resolve(" w( width = 1, initial_indent='') ")
    assert part.name == "wrap*(initial_indent='', width=1)"
    assert part.build()("a b") == ["a", "b"]
    assert THINGS.resolve("wrap*()").build()("a b") == ["a b"]


@pytest.mark.parametrize(
    "arguments",
    ["(3)", "(width=print(1))", "(width=1)(width=2)", "(**{})", "(width=)", "(width=1, width=2)"],
)
def test_arguments_are_named_literals(arguments):
    with pytest.raises(ValueError, match="name=literal"):
        THINGS.resolve("w" + arguments)


def test_a_file_is_loaded_as_it_was_when_named(tmp_path):
    file = tmp_path / "odd (1) name.py"
    file.write_bytes("\ufeffdef f(x=0):\r\n    return x + 1\r\n".encode())
    first = THINGS.resolve(f"{file}:f(x=10)")
    file.write_text("def f(x=0):\n    return x + 2\n")
    assert (first.call(), THINGS.resolve(f"{file}:f(x=10)").call()) == (11, 12)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def mine(): ...", "unknown thing 'mnie'; did you mean 'mine'"),
        ("x = 1\n1 / 0", "line 2: ZeroDivisionError"),
        ("def mnie(:", "SyntaxError.*line 1"),
        ("mnie = 3", "not a function or a class"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, code, message):
    (tmp_path / "my.py").write_text(code)
    with pytest.raises(ValueError, match=message):
        THINGS.resolve(f"{tmp_path}/my.py:mnie").load()


def test_entry_points(tmp_path, monkeypatch):
    info = tmp_path / "extra-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[fqi.things]\nroot = math:sqrt\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert THINGS.resolve("root").call(9) == 3
    with pytest.raises(ValueError, match="did you mean 'root'"):
        THINGS.resolve("roots")

import pytest

from workbench.core import WorkbenchError
from workbench.core.files import read_text, replacing_file, replacing_folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_as_people_save_it(tmp_path, encoding):
    (path := tmp_path / "a").write_bytes("é\r\nb\rc\n".encode(encoding))
    assert read_text(path, "file", 100) == "é\nb\nc\n"


@pytest.mark.parametrize(("data", "message"), [(b"a\0", "not text"), (b"a" * 9, "over the limit")])
def test_bad_text(tmp_path, data, message):
    (path := tmp_path / "a").write_bytes(data)
    with pytest.raises(WorkbenchError, match=message):
        read_text(path, "file", 8)


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing_file(path) as staging:
        staging.write_text("new")
        raise KeyboardInterrupt
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_only_our_own_folder_is_replaced(tmp_path):
    def write(name):
        with replacing_folder(tmp_path / "out", "ours", lambda f: (f / "ours").exists()) as staging:
            (staging / name).touch()

    write("ours")
    write("theirs")
    with pytest.raises(WorkbenchError, match="left alone"):
        write("ours")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "theirs"]

import pytest

from seqio_vocabs.core import storage


@pytest.mark.parametrize("spelling", ["{}", "{}/", "file://{}"])
def test_a_listing_follows_links_and_agrees_with_stat(tmp_path, spelling):
    (tmp_path / "b").write_bytes(b"kelp")
    (tmp_path / "a").symlink_to("b")
    (tmp_path / "broken").symlink_to("nothing")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "c").touch()
    folder = spelling.format(tmp_path)
    a, b, inner = (f"{folder.rstrip('/')}/{name}" for name in ("a", "b", "inner"))

    assert storage.list_files(folder) == [storage.stat(a), storage.stat(b)]
    assert list(storage.walk(folder)) == [(folder, ["a", "b"]), (inner, ["c"])]
    assert storage.list_files(f"{folder}/missing") == []

"""A run folder's recipe is run unasked only if this user has trained with it."""

import pytest

from hvdtrain.recipe_client import trust


@pytest.mark.parametrize("reference", ["my_net.py:recipe", "my_net:recipe"])
def test_a_recipe_is_trusted_only_beside_the_modules_that_it_was_trained_with(
    tmp_path, monkeypatch, reference
):
    def is_trusted_in(folder):
        monkeypatch.chdir(tmp_path / folder)
        return trust.is_trusted(reference, trust.digest_of(reference))

    monkeypatch.setattr(trust, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr("sys.path", [])
    for folder in ("mine", "copied", "linked"):
        (tmp_path / folder).mkdir()
    for folder in ("mine", "copied"):
        (tmp_path / folder / "my_net.py").write_text("import layers\n")
    (tmp_path / "linked/my_net.py").symlink_to(tmp_path / "mine/my_net.py")
    assert not is_trusted_in("mine")
    trust.remember(reference, trust.digest_of(reference))
    assert [is_trusted_in(folder) for folder in ("mine", "copied", "linked")] == [True, False, False]

import pytest

from tests.support import cli, refusal


@pytest.mark.parametrize(
    "name", ["predictions.csv", "summary.json", "comparison.html", "attention.png", "inspection.html", "overview.png"]
)
def test_a_command_replaces_only_its_own_unedited_file(name, classifier, segmenter, world, tmp_path):
    data, image = world / "scenes/dusk_val", world / "scenes/dusk_val/images/0000.png"
    command = {
        "predictions.csv": ["predict", classifier, image],
        "summary.json": ["summarize", segmenter],
        "comparison.html": ["compare", segmenter],
        "attention.png": ["attention", segmenter, "--source", image, "--target", image],
    }.get(name, ["inspect", data])
    command += ["--out", tmp_path]
    file = tmp_path / name

    def assert_kept(content):
        file.write_bytes(content)
        for _ in range(2):  # a refusal must not sign it
            assert f"did not write {file}" in refusal(command)
        assert file.read_bytes() == content

    assert_kept(b"theirs")
    file.unlink()
    cli(command)
    cli(command)
    assert_kept(file.read_bytes() + b"edited")
